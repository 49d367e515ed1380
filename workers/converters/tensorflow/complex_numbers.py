"""Complex tensors exist only while converting, as pairs of real ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

from ops.definitions.onnx import unsupported
from workers.converters.emitter import Emitter, Value

Mover = TypeVar("Mover", bound=Callable[..., Value])


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise unsupported("this node type on complex numbers")

    # Where a mapping takes it for a real tensor.
    __array__ = __getattr__ = __add__ = __sub__ = __mul__ = __truediv__ = _refuse


def partwise(mapping: Mover) -> Mover:
    """For a mapping that only moves the elements of its first input."""

    @wraps(mapping)
    def moved(g: Emitter, x: Value | Complex, *operands: Any, **attrs: Any) -> Value | Complex:
        if isinstance(x, Complex):
            return Complex(mapping(g, x.real, *operands, **attrs), mapping(g, x.imag, *operands, **attrs))
        return mapping(g, x, *operands, **attrs)

    return cast(Mover, moved)
