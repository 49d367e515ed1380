"""Complex tensors exist only while converting, as pairs of real ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, NoReturn, cast

from opforge.plugin import Function
from ops.library.onnx import unsupported
from workers.graph.builder import GraphBuilder, Value

PART_DTYPES = {"complex64": "float32", "complex128": "float64"}


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise unsupported("this node type on complex numbers")

    # Where a mapping takes it for a real tensor.
    __array__ = __getattr__ = __add__ = __sub__ = __mul__ = __truediv__ = _refuse


def partwise(mapping: Function) -> Function:
    """For a mapping that only moves or adds elements, and so treats the two parts alike."""

    @wraps(mapping)
    def on_parts(g: GraphBuilder, *operands: Any, **attrs: Any) -> Any:
        if not any(isinstance(each, Complex) for each in operands):
            return mapping(g, *operands, **attrs)
        real, imag = (
            mapping(g, *(getattr(each, part) if isinstance(each, Complex) else each for each in operands), **attrs)
            for part in ("real", "imag")
        )
        return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)

    return cast(Function, on_parts)


def power_of(x: Complex) -> Value:
    return x.real * x.real + x.imag * x.imag


def conjugate(g: GraphBuilder, x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


def product(multiply: Callable[[Any, Any], Value], x: Any, y: Any) -> Complex:
    """Either side may be a complex array."""
    real = multiply(x.real, y.real) - multiply(x.imag, y.imag)
    return Complex(real, multiply(x.real, y.imag) + multiply(x.imag, y.real))


def _divide(g: GraphBuilder, x: Complex, y: Complex) -> Complex:
    """Scaled first, so that the divisor's power neither overflows nor vanishes."""
    scale = g.Max(g.Abs(y.real), g.Abs(y.imag))
    unit = Complex(y.real / scale, -y.imag / scale)
    scaled, divisor = product(g.Mul, x, unit), power_of(unit) * scale
    return Complex(scaled.real / divisor, scaled.imag / divisor)


def _exp(g: GraphBuilder, x: Complex) -> Complex:
    size = g.Exp(x.real)
    return Complex(size * g.Cos(x.imag), size * g.Sin(x.imag))


# By the name of ONNX's op for real numbers.
ARITHMETIC: dict[str, Callable[..., Complex]] = {
    "Add": partwise(lambda g, x, y: x + y),
    "Div": _divide,
    "Exp": _exp,
    "Mul": lambda g, x, y: product(g.Mul, x, y),
    "Neg": partwise(lambda g, x: -x),
    "Sub": partwise(lambda g, x, y: x - y),
}
