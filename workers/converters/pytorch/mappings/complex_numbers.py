"""Complex tensors, which exist only while converting, as pairs of real ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ops.library.onnx import unsupported
from workers.converters.pytorch.mappings.joining import pad
from workers.converters.pytorch.operands import (
    Ints,
    broadcast,
    filled,
    sizes_of,
    tensor,
)
from workers.converters.pytorch.operators import COMPLEX_OPERATORS, Operator, always, maps
from workers.converters.tensorflow.complex_numbers import ARITHMETIC, PART_DTYPES, Complex, conjugate, power_of
from workers.converters.tensorflow.elementwise import atan2
from workers.graph.builder import GraphBuilder, Value
from workers.graph.types import TensorType


def to_complex(g: GraphBuilder, x: Any, dtype: str | None) -> Complex:
    dtype = PART_DTYPES.get(str(dtype), dtype)
    if isinstance(x, Value):
        return Complex(g.cast(x, dtype), filled(g, sizes_of(g, x), 0, dtype))
    return Complex(tensor(g, x.real, dtype), tensor(g, x.imag, dtype))


def on_parts(x: Complex, function: Callable[[Value], Value]) -> Complex:
    return Complex(function(x.real), function(x.imag))


def _arithmetic(op_type: str, g: GraphBuilder, *operands: Any, result: TensorType) -> Complex:
    if len(operands) > 2:
        raise unsupported("an alpha on complex numbers")
    return ARITHMETIC[op_type](g, *(to_complex(g, each, result.dtype) for each in operands))


def _cast(g: GraphBuilder, x: Any, *storage: Any, copy: bool = False, result: TensorType) -> Any:
    if result.dtype == "bool":
        return g.Or(g.cast(x.real, "bool"), g.cast(x.imag, "bool"))
    return to_complex(g, x, result.dtype) if result.dtype in PART_DTYPES else x.real


def _pad(g: GraphBuilder, x: Complex, amounts: Ints, value: complex = 0) -> Complex:
    return Complex(pad(g, x.real, amounts, value=value.real), pad(g, x.imag, amounts, value=value.imag))


FORMS: dict[str, Callable[..., Any]] = {
    **{
        f"{name.lower()}.Tensor {name.lower()}.Scalar": partial(_arithmetic, name)
        for name in ("Add", "Sub", "Mul", "Div")
    },
    **{name.lower(): partial(_arithmetic, name) for name in ("Exp", "Neg")},
    "abs": lambda g, x: g.Sqrt(power_of(x)),
    "angle": lambda g, x: atan2(g, x.imag, x.real),
    "constant_pad_nd": _pad,
    "real": lambda g, x: x.real,
    "conj _conj conj_physical": conjugate,
    "_to_copy to.dtype to.device to.dtype_layout to.other type_as": _cast,
}
COMPLEX_OPERATORS.update({f"aten.{name}": Operator(form) for names, form in FORMS.items() for name in names.split()})
maps("imag", view=always, takes_complex=True)(lambda g, x: x.imag)
maps("complex", takes_complex=True)(lambda g, real, imag: Complex(*broadcast(g, [real, imag])))
maps("polar", takes_complex=True)(lambda g, size, angle: Complex(size * g.Cos(angle), size * g.Sin(angle)))


@maps("view_as_real", view=always, takes_complex=True)
def as_real(g: GraphBuilder, x: Complex) -> Value:
    return g.Concat(g.Unsqueeze(x.real, [-1]), g.Unsqueeze(x.imag, [-1]), axis=-1)


@maps("view_as_complex", view=always, takes_complex=True)
def as_complex(g: GraphBuilder, x: Value) -> Complex:
    return Complex(g.Gather(x, 0, axis=-1), g.Gather(x, 1, axis=-1))
