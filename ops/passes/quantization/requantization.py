"""Requantisation: what leads from integers to a quantiser by constant scales and shifts is a multiply-add for each.

That rounds differently, which shows only at a tie between two steps. Where scales make ties common, as 2/255 does for
`erf(x) + 1`, the graph's own arithmetic stays.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from opforge.graph import Tensor
from ops.ir.expressions import Access, Expr, expr, literal, operation, rewritten
from ops.ir.indices import Index
from ops.ir.module import Module
from ops.library.onnx.quantization import MAX_STEPS
from ops.passes.scale_folding import MAX_VALUES, is_ordinary

# Beside this number a float32 has no fractions.
WHOLE = 1.5 * 2.0**23
# Terms of more steps than this could cancel, and leave their rounding errors as whole steps.
MAX_TERM_STEPS = 2.0**18
# A value that is read twice has its terms twice, so their count can double with each node.
MAX_TERMS = 16
SCALINGS: dict[str, np.ufunc] = {"multiply": np.multiply, "divide": np.divide}
ARITHMETIC = SCALINGS | {"add": np.add, "subtract": np.subtract, "maximum": np.maximum, "minimum": np.minimum}
# Of all pairs of bytes. It is under 1 in 256, so a function of one byte is exact, in a table or not, and however fused.
MAX_CHANGED_SHARE = 2.0**-10


class _NotLinear(Exception):
    pass


class _TooManyValues(Exception):
    pass


@dataclass(frozen=True)
class _Constant:
    """A scalar, or values that are read at an address."""

    values: np.ndarray
    address: Index | None = None

    @property
    def largest(self) -> float:
        return float(np.abs(self.values).max(initial=0))

    def combined(self, function: np.ufunc, other: _Constant) -> _Constant:
        if self.address and other.address and (self.address, self.values.size) != (other.address, other.values.size):
            raise _NotLinear
        with np.errstate(all="ignore"):
            values = function(self.values, other.values)
        if not is_ordinary(values):
            raise _NotLinear
        return _Constant(values, self.address or other.address)

    def as_expr(self) -> Expr:
        if self.address is None:
            return literal(np.float32(self.values).item(), "float32")
        return expr(
            "load", "float32", data=Access(Tensor.constant("folded", self.values.astype("float32")), self.address)
        )


# The factor of each whole number, and under None the shift.
Linear = list[tuple[Expr | None, _Constant]]
ONE = _Constant(np.array(1.0))


def fold_requantization(module: Module) -> None:
    for function in module.functions():
        function.nests = [
            replace(nest, value=rewritten(nest.value, _simplified, addresses=True)) for nest in function.nests
        ]


def _float(op: str, *operands: Expr | float) -> Expr:
    return operation(op, "float32", *operands)


def _limits(quantizer: Expr) -> tuple[int, int]:
    """In steps from its zero point."""
    limits = np.iinfo(quantizer.dtype)
    return int(limits.min) - quantizer.args[1].data, int(limits.max) - quantizer.args[1].data


def _is_fixed_quantizer(node: Expr) -> bool:
    return node.op == "quantize" and node.args[0].dtype == "float32" and node.args[1].op == "constant"


def _simplified(node: Expr) -> Expr | None:
    if _is_fixed_quantizer(node):
        try:
            steps, most = _steps(node.args[0], ONE, _limits(node))
        except _NotLinear:
            return None
        if _changed_share(node, steps) > MAX_CHANGED_SHARE:
            return None
        return expr(
            "quantize", node.dtype, steps if most <= MAX_STEPS else _float("minimum", steps, MAX_STEPS), node.args[1]
        )
    narrow, zero_point = _centred(node)
    if narrow and _is_fixed_quantizer(narrow) and narrow.args[1].data == zero_point:
        # Dequantised in the same kernel, it need never be an integer. NaN gives the least value here too.
        steps, (low, high) = narrow.args[0], (literal(float(each), "float32") for each in _limits(narrow))
        steps = steps.args[0] if steps.op == "minimum" and steps.args[1] is literal(MAX_STEPS, "float32") else steps
        held = _float("where", expr("greater", "bool", steps, low), steps, low)
        held = _float("where", expr("less", "bool", held, high), held, high)
        return _float("subtract", _float("add", held, WHOLE), WHOLE)
    return None


@np.errstate(all="ignore")
def _changed_share(quantizer: Expr, steps: Expr) -> float:
    """Of the results that `steps` would round otherwise. It is 0 unless they follow from one or two bytes alone."""
    axes: dict[Expr, np.ndarray] = {}

    def values(node: Expr, is_fused: bool) -> np.ndarray:
        if whole := _whole_number(node) or (node if node in axes else None):
            if whole not in axes:
                if len(axes) == 2:
                    raise _TooManyValues
                axes[whole] = _every_byte(whole).reshape(-1, *[1] * len(axes))
            return axes[whole]
        if node.op == "multiply_add":
            a, b, c = (values(each, is_fused) for each in node.args)
            return (a.astype("float64" if is_fused else "float32") * b + c).astype("float32")
        if node.op in ARITHMETIC:
            return np.asarray(ARITHMETIC[node.op](*(values(each, is_fused) for each in node.args)))
        if (constant := _constant(node).values).size != 1:
            raise _TooManyValues
        return constant.astype("float32")

    def rounded(node: Expr, is_fused: bool = False) -> np.ndarray:
        return np.asarray(np.rint(values(node, is_fused)).clip(*_limits(quantizer)))

    try:
        wanted = rounded(quantizer.args[0])
        # Only some CPUs round a multiply-add once.
        return float(np.mean((rounded(steps) != wanted) | (rounded(steps, is_fused=True) != wanted)))
    except _TooManyValues:
        return 0


def _whole_number(node: Expr) -> Expr | None:
    """The node as a term's base, if it is an integer's value or a quantiser's steps that were never stored."""
    is_rounded = node.op == "subtract" and node.args[1] is literal(WHOLE, "float32")
    if (
        is_rounded
        and (total := node.args[0]).op == "add"
        and total.args[1] is node.args[1]
        and total.args[0].op == "where"
    ):
        return _float("rint", total.args[0])
    # A zero point stays out of the shift, so that ties fall alike whether or not the integers were stored.
    return node if node.op == "cast" and node.args[0].dtype.is_integer else None


def _every_byte(whole: Expr) -> np.ndarray:
    if whole.op == "rint":
        # Without the two selections that `_simplified` makes, it has no known range.
        _, held, high = whole.args[0].args
        if held.op != "where" or (held.args[2].op, high.op) != ("constant", "constant"):
            raise _TooManyValues
        least, most = held.args[2].data, high.data
    else:
        narrow, zero_point = _centred(whole)
        limits = np.iinfo((narrow or whole.args[0]).dtype)
        least, most = int(limits.min) - zero_point, int(limits.max) - zero_point
    if most - least > 255:
        raise _TooManyValues
    return np.arange(least, most + 1, dtype="float32")


def _centred(node: Expr) -> tuple[Expr | None, int]:
    """The `q` and the `zero_point` of `float32(int32(q) - zero_point)`."""
    if (node.op, node.dtype) != ("cast", "float32"):
        return None, 0
    (wide,), zero_point = node.args, 0
    if wide.op == "subtract":
        wide, zero = wide.args
        zero = zero.args[0] if zero.op == "cast" else zero
        if zero.op != "constant":
            return None, 0
        zero_point = zero.data
    is_narrow = (
        (wide.op, wide.dtype) == ("cast", "int32") and wide.args[0].dtype.is_integer and wide.args[0].dtype.bits < 32
    )
    return (wide.args[0], zero_point) if is_narrow else (None, 0)


def _steps(node: Expr, factor: _Constant, limits: tuple[int, int]) -> tuple[Expr, float]:
    """The node times a positive scalar, and the most that is. A ReLU or a clip that the limits imply is left out."""
    other = node.args[-1] if node.args else node
    if other.op == "constant" and node.op in ("maximum", "minimum"):
        bound = float(factor.combined(np.multiply, _constant(other)).values)
        inner, most = _steps(node.args[0], factor, limits)
        is_implied = bound < limits[0] + 0.5 if node.op == "maximum" else bound > limits[1] - 0.5
        return (inner, most) if is_implied else (_float(node.op, inner, bound), max(most, bound))
    if other.op == "constant" and node.op in SCALINGS and other.data > 0:
        return _steps(node.args[0], factor.combined(SCALINGS[node.op], _constant(other)), limits)
    terms, shift = _linear(node, factor), _Constant(np.array(0.0))
    if len(terms) > 1 and any(each.largest * (256 if base else 1) > MAX_TERM_STEPS for base, each in terms):
        raise _NotLinear
    for constant in (constant for base, constant in terms if base is None):
        shift = shift.combined(np.add, constant)
    total = shift.as_expr() if shift.values.any() else None
    for base, constant in terms:
        if base is not None:
            scale = constant.as_expr()
            total = _float("multiply_add", base, scale, total) if total else _float("multiply", base, scale)
    most = sum(constant.largest * _largest(base) for base, constant in terms)
    return total or shift.as_expr(), most


def _largest(base: Expr | None) -> float:
    if base is None:
        return 1
    is_wide = base.op == "cast" and not _centred(base)[0]
    return 2.0 ** (base.args[0].dtype.bits if is_wide else 16)


def _constant(node: Expr) -> _Constant:
    if node.op == "constant":
        return _Constant(np.array(node.data, "float64"))
    if node.op != "load" or node.data.buffer.value is None or node.data.buffer.size > MAX_VALUES:
        raise _NotLinear
    return _Constant(node.data.buffer.value.astype("float64").ravel(), node.data.address)


def _linear(node: Expr, factor: _Constant) -> Linear:
    """The terms of the node times the factor."""
    if whole := _whole_number(node):
        return [(whole, factor)]
    if node.op in ("add", "subtract"):
        second = factor if node.op == "add" else replace(factor, values=-factor.values)
        terms = _linear(node.args[0], factor) + _linear(node.args[1], second)
        if len(terms) > MAX_TERMS:
            raise _NotLinear
        return terms
    if node.op in SCALINGS:
        varying, fixed = (
            node.args[::-1] if node.op == "multiply" and node.args[0].op in ("constant", "load") else node.args
        )
        return _linear(varying, factor.combined(SCALINGS[node.op], _constant(fixed)))
    return [(None, factor.combined(np.multiply, _constant(node)))]
