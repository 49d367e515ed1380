"""The ops that PaddleSlim leaves in a quantised model. Their integers are floats, and a scale is the largest size."""

from ops.library.onnx import unsupported
from workers.converters.common.fake_quantization import rounded, scaled, whole
from workers.converters.paddle.mappings.unary import round_away_from_zero
from workers.converters.paddle.operands import along, is_constant
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value


def _top(bit_length: int) -> int:
    return int(2 ** (bit_length - 1) - 1)


def _spread(g: GraphBuilder, scale: Value, x: Value, axis: int) -> Value:
    return g.cast(along(g, scale, axis, x.rank) if axis >= 0 else g.Reshape(scale, []), x.dtype)


def _steps(g: GraphBuilder, x: Value, scale: Value, low: int, top: int, round_type: int) -> Value:
    inverse = 1 / g.Where(g.LessOrEqual(scale, 1e-30), scale + 1e-6, scale)
    if round_type == 0:
        return rounded(g, x * (inverse * top), low, top)
    return whole(g, round_away_from_zero(g, g.Min(g.Max(x, -scale), scale) * (inverse * top)), low, top)


def _rounded(g: GraphBuilder, x: Value, scale: Value, bit_length: int, round_type: int) -> Value:
    top = _top(bit_length)
    return scaled(g, _steps(g, x, scale, -top - 1, top, round_type), scale / top)


def _check_calibrated(is_test: bool) -> None:
    if not is_test:
        raise unsupported("a scale that is still being calibrated (export the model for inference)")


def _linear_top(zero_point: Value | None, bit_length: int, qmin: int | None, qmax: int | None) -> int:
    top = _top(bit_length)
    if zero_point is not None and not is_constant(zero_point, 0):
        raise unsupported("a zero point other than 0")
    if qmax not in (None, top) or qmin not in (None, -top - 1):
        raise unsupported(f"the range {qmin} to {qmax} with {bit_length} bits")
    return top


@maps("quantize_linear", inputs="X Scale ZeroPoint InAccum InState", outputs="Y", ignores=["moving_rate"])
def quantise(
    g: GraphBuilder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    in_accum: Value | None = None,
    in_state: Value | None = None,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmin: int | None = None,
    qmax: int | None = None,
    round_type: int = 0,
    is_test: bool = True,
    only_observer: bool = False,
) -> Value:
    _check_calibrated(is_test)
    top = _linear_top(zero_point, bit_length, qmin, qmax)
    return x if only_observer else _steps(g, x, _spread(g, scale, x, quant_axis), -top - 1, top, round_type)


@maps(
    "dequantize_linear", inputs="X Scale ZeroPoint InAccum InState", outputs="Y", ignores=["moving_rate", "round_type"]
)
def dequantise(
    g: GraphBuilder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    in_accum: Value | None = None,
    in_state: Value | None = None,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmin: int | None = None,
    qmax: int | None = None,
    only_observer: bool = False,
) -> Value:
    top, x = _linear_top(zero_point, bit_length, qmin, qmax), g.cast(x, scale.dtype)
    return x if only_observer else scaled(g, x, _spread(g, scale, x, quant_axis) / top)


@maps("fake_quantize_dequantize_moving_average_abs_max", inputs="X InScale InAccum InState", ignores=["moving_rate"])
def rounded_to_scale(
    g: GraphBuilder,
    x: Value,
    scale: Value,
    in_accum: Value | None = None,
    in_state: Value | None = None,
    *,
    bit_length: int = 8,
    round_type: int = 1,
    is_test: bool = False,
) -> Value:
    _check_calibrated(is_test)
    return _rounded(g, x, _spread(g, scale, x, -1), bit_length, round_type)


@maps("fake_quantize_dequantize_abs_max")
def rounded_to_largest(g: GraphBuilder, x: Value, *, bit_length: int = 8, round_type: int = 1) -> Value:
    return _rounded(g, x, g.ReduceMax(g.Abs(x)), bit_length, round_type)


@maps("fake_channel_wise_quantize_dequantize_abs_max")
def rounded_by_channel(
    g: GraphBuilder, x: Value, *, bit_length: int = 8, round_type: int = 1, quant_axis: int = 0
) -> Value:
    others = [axis for axis in range(x.rank) if axis != quant_axis]
    return _rounded(g, x, g.ReduceMax(g.Abs(x), others, noop_with_empty_axes=1), bit_length, round_type)


@maps("moving_average_abs_max_scale", inputs="X InAccum InState", ignores=["moving_rate"])
def observed(g: GraphBuilder, x: Value, in_accum: Value | None = None, in_state: Value | None = None) -> Value:
    return x
