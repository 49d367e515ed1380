"""Integer ops that OpenVINO computes in float32, or lets saturate, in the ops that it computes exactly.

Those are sums, differences, products, comparisons, bitwise ops and CumSum, all of which wrap around at 32 bits.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from workers.exporters.openvino_forms.fences import IN_FLOAT32, Fences
from workers.exporters.openvino_forms.ranges import MAX_IN_FLOAT32, Range, Ranges, is_integer
from workers.exporters.openvino_forms.uses import Uses
from workers.exporters.openvino_forms.widths import Checks, lacks, refuse_wide_integers
from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import Model, attributes
from workers.graph.rewriting import Rewriter

Form = Callable[..., Value]

NARROW_DTYPES = {"int8", "int16", "uint8", "uint16"}
OVERFLOWING = {"Abs", "Add", "BitShift", "Div", "Einsum", "Mul", "Neg", "Sub"}
MAX_UNROLLED_FACTORS = 8
MAX_PRODUCTS_IN_MEMORY = 2**24


def with_exact_integers(model: Model) -> Model:
    g = Rewriter(model)
    ranges = Ranges(g, Uses(model))
    checks, fences = Checks(g, ranges), Fences(g, ranges)

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.domain or not any(node.output[:1]) or any(x and x.dtype is None for x in g.operands(node)):
            return [checks.reading_checked_inputs(node)]
        result = ranges.learn(node)
        refuse_wide_integers(g, node, ranges, result)
        if _overflows(g, node, result):
            wrapped = g.apply(partial(_wrapping_around, op_type=node.op_type), node)
            return [new for each in wrapped for new in step(each)]
        form = _form_for(g, node, ranges, result)
        before, twin = fences.around(node, checks.reading_checked_inputs(node))
        return before + checks.with_checked_result(node, result, g.apply(form, twin) if form else [twin])

    return g.rewrite(step, before=checks.nodes)


def _overflows(g: Rewriter, node: onnx.NodeProto, result: Range) -> bool:
    """OpenVINO's results of 8 bits saturate, and those of 16 bits keep all 32 until an output."""
    dtype = g.values[node.output[0]].dtype
    return node.op_type in OVERFLOWING and dtype in NARROW_DTYPES and not result.fits(dtype)


def _form_for(g: Rewriter, node: onnx.NodeProto, ranges: Ranges, result: Range) -> Form | None:
    operands, output = g.operands(node), g.values[node.output[0]]
    if not any(node.input[:1]) or not is_integer(operands[0].dtype):
        return None
    if node.op_type in ("Cast", "CastLike") and output.dtype in NARROW_DTYPES and not result.fits(output.dtype):
        # OpenVINO's casts to 8 bits wrap around.
        return (lambda g, x, *_, **__: _wrapped(g, x, str(output.dtype))) if "16" in str(output.dtype) else None
    if output.value is not None and all(ranges[each].low >= 0 for each in operands if each):
        return None  # OpenVINO folds it, in 64 bits.
    if node.op_type == "BitShift":
        return _shift
    if node.op_type == "Pow" and _is_whole(operands[1]):
        return _power
    if node.op_type == "Pad" and any(node.input[2:3]) and ranges[operands[2]].magnitude > MAX_IN_FLOAT32:
        return _pad
    if node.op_type in ("Clip", "Max", "Min") and result.magnitude > MAX_IN_FLOAT32:
        limits = [ranges[each].magnitude for each in operands if each and each.value is not None]
        if node.op_type == "Clip" or max(limits, default=0) > MAX_IN_FLOAT32:
            return _clip if node.op_type == "Clip" else partial(_select, op_type=node.op_type)
    if node.op_type not in IN_FLOAT32:
        return None
    count = 2 if node.op_type in ("Div", "Mod") else 1
    if max(result.magnitude, *(ranges[each].magnitude for each in operands[:count])) <= MAX_IN_FLOAT32:
        return _small_quotient if node.op_type == "Div" else None
    if form := _exact_form(node, operands):
        return form
    is_rescaled = node.op_type.endswith("Integer") and output.name not in ranges.uses.exact
    if not result.is_modest and not is_rescaled:
        raise lacks(f"computes {node.op_type} of integers in float32, and this one's can be too large for that")
    return None


def _is_whole(x: Value) -> bool:
    return is_integer(x.dtype) or (x.value is not None and bool((x.value % 1 == 0).all()))


def _exact_form(node: onnx.NodeProto, operands: Sequence[Value]) -> Form | None:
    x = operands[0]
    if node.op_type in ANY_SHAPE:
        return ANY_SHAPE[node.op_type]
    if node.op_type == "MatMul" and x.shape and operands[1].shape:
        sizes = [size for size in (*x.shape, *operands[1].shape[:-2], operands[1].shape[-1]) if size is not None]
        return _matrix_product if math.prod(sizes) <= MAX_PRODUCTS_IN_MEMORY else None
    axes = operands[1].value if any(node.input[1:2]) else np.zeros(0, "int64")
    if node.op_type not in REDUCTIONS or x.shape is None or axes is None:
        return None
    listed = sorted(axis % x.rank for axis in axes.ravel().tolist())
    if not listed and not attributes(node).get("noop_with_empty_axes"):
        listed = list(range(x.rank))
    if node.op_type == "ReduceProd" and sum(x.shape[axis] or math.inf for axis in listed) > MAX_UNROLLED_FACTORS:
        return None

    def form(g: GraphBuilder, x: Value, *_: Value, keepdims: int = 1, **__: Any) -> Value:
        kept = REDUCTIONS[node.op_type](g, x, listed)
        return kept if keepdims or not listed else g.Squeeze(kept, listed)

    return form


def _wrapping_around(g: GraphBuilder, *operands: Value, op_type: str, **attrs: Any) -> Value:
    wide = [g.cast(each, "int32") for each in operands]
    result = _shift(g, *wide, **attrs) if op_type == "BitShift" else g.op(op_type, *wide, **attrs)
    return _wrapped(g, result, str(operands[0].dtype))


def _wrapped(g: GraphBuilder, x: Value, dtype: str) -> Value:
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = g.cast(x, "int32")
    return g.cast(g.BitwiseAnd(x - least, most - least) + least if least else g.BitwiseAnd(x, most), dtype)


def _small_quotient(g: GraphBuilder, x: Value, y: Value) -> Value:
    """Where OpenVINO fuses a division into the node before it, it rounds the quotient to the nearest."""
    return (x - g.Mod(x, y, fmod=1)) / y


def _divide(g: GraphBuilder, x: Value, y: Value, *, rounds_down: bool) -> tuple[Value, Value]:
    """The quotient and the remainder. The first division leaves a rest that float32 holds, or that is about `y`."""
    dtype, x, y = x.dtype, g.cast(x, "int32"), g.cast(y, "int32")
    quotient = x / y
    quotient += (x - quotient * y) / y
    rest, sign = x - quotient * y, g.Sign(y if rounds_down else x)
    step = g.cast(g.Equal(g.Sign(rest) * sign, -1), "int32") * sign * g.Sign(y)
    return g.cast(quotient - step, dtype), g.cast(rest + step * y, dtype)


def _shift(g: GraphBuilder, x: Value, bits: Value, *, direction: str) -> Value:
    """A shift by less than 0, or by all the bits, leaves only the sign."""
    dtype, x, bits = x.dtype, g.cast(x, "int32"), g.cast(bits, "int32")
    bits = g.Where(g.Less(bits, 0), 32, g.Min(bits, 32))
    if direction == "LEFT":
        return g.cast(x * g.Gather((2 ** np.arange(33)).astype("int32"), bits), dtype)
    shifted, _ = _divide(g, x, g.Gather(2 ** np.arange(33, dtype="int32").clip(0, 30), bits), rounds_down=True)
    return g.cast(g.Where(g.Less(bits, 31), shifted, g.Min(g.Sign(x), 0)), dtype)


def _power(g: GraphBuilder, x: Value, exponent: Value) -> Value:
    """By squaring. Past an exponent of 31, only 0 and ±1 do not overflow."""
    exponent = g.cast(exponent, "int32")
    size = g.Abs(exponent)
    row = g.Where(g.Less(size, 32), size, 30 + g.BitwiseAnd(size, 1))
    # Arithmetic selects the factors, since a Where would be fused with them, in float32 again.
    result, square = g.cast(g.Or(g.GreaterOrEqual(exponent, 0), g.Equal(g.Abs(x), 1)), x.dtype), x
    for bit in range(5):
        is_set = g.Gather(g.constant([number >> bit & 1 for number in range(32)], x.dtype), row)
        result, square = result * (is_set * square + (1 - is_set)), square * square
    return result


def _select(g: GraphBuilder, *operands: Value, op_type: str) -> Value:
    """OpenVINO makes a clamp, in float32, of a minimum and a maximum with constants."""
    return reduce(lambda a, b: g.Where(g.op("Greater" if op_type == "Max" else "Less", a, b), a, b), operands)


def _clip(g: GraphBuilder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = _select(g, x, low, op_type="Max") if low else x
    return _select(g, x, high, op_type="Min") if high else x


def _pad(g: GraphBuilder, x: Value, pads: Value, fill: Value, axes: Value | None = None, **attrs: Any) -> Value:
    fill = g.Reshape(fill, [])
    return g.Pad(x - fill, pads, None, axes, **attrs) + fill


def _sum(g: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        # The zero is for an axis that is empty.
        padded = x if x.dims[axis] else g.Pad(x, [int(at == axis) for at in range(2 * x.rank)])
        x = g.Gather(g.CumSum(padded, axis), [-1], axis=axis)
    return x


def _mean(g: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    count = reduce(g.Mul, (g.Gather(g.Shape(x), axis) for axis in axes), g.constant(1, "int64"))
    return _divide(g, _sum(g, x, axes), count, rounds_down=False)[0]


def _product(g: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        x = reduce(g.Mul, [g.Gather(x, [at], axis=axis) for at in range(x.dim(axis))])
    return x


def _extreme(g: GraphBuilder, x: Value, axes: Sequence[int], *, op_type: str, loser: int) -> Value:
    """The high 24 bits decide first, and then the low 8."""
    if not axes:
        return x
    high = g.BitwiseAnd(g.cast(x, "int32"), -256)
    best = g.op(op_type, high, axes)
    low = g.op(op_type, g.Where(g.Equal(high, best), g.cast(x, "int32") - high, loser), axes)
    return g.cast(g.BitwiseOr(best, low), x.dtype)


def _matrix_product(g: GraphBuilder, a: Value, b: Value) -> Value:
    if b.rank == 1:
        products, axis = a * b, -1
    else:
        products, axis = g.Unsqueeze(a, [-1]) * (b if a.rank == 1 else g.Unsqueeze(b, [-3])), -2
    return g.Squeeze(_sum(g, products, [axis % products.rank]), [axis])


ANY_SHAPE: dict[str, Form] = {
    "Div": lambda g, x, y: _divide(g, x, y, rounds_down=False)[0],
    "Mod": lambda g, x, y, fmod=0: _divide(g, x, y, rounds_down=not fmod)[1],
    "Relu": lambda g, x: g.Max(x, 0),
}
# Each keeps the axes.
REDUCTIONS: dict[str, Form] = {
    "ReduceL1": lambda g, x, axes: _sum(g, g.Abs(x), axes),
    "ReduceMax": partial(_extreme, op_type="ReduceMax", loser=0),
    "ReduceMean": _mean,
    "ReduceMin": partial(_extreme, op_type="ReduceMin", loser=255),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda g, x, axes: _sum(g, x * x, axes),
}
