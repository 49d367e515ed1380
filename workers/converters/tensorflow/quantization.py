"""The rounding that quantisation-aware training leaves in a graph, and weights that are stored as integers."""

import numpy as np

from opforge.errors import invalid
from opforge.specs import ConvertOptions, Preprocess
from ops.library.onnx import unsupported
from workers.converters.common.fake_quantization import rounded, scaled, whole
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.nodes import Graph, producers_of
from workers.converters.tensorflow.operands import along, axis_of, ints
from workers.graph.builder import GraphBuilder, Value

# The starts of the node types that pass quantised integers on.
MOVERS = ("Bitcast", "Concat", "Expand", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Strided", "Transpose")


def _round_up_ties(g: GraphBuilder, x: Value) -> Value:
    return g.Floor(x + 0.5)


def _per_channel(g: GraphBuilder, x: Value, axis: int, *ranges: Value) -> list[Value]:
    """To these ops the axis -1 means none."""
    return [each if axis == -1 else along(g, each, axis, x.rank) for each in ranges]


@maps("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(
    g: GraphBuilder, x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    """The range is moved so that 0 is one of its steps. An empty range gives zeros."""
    first, last = int(narrow_range), 2**num_bits - 1
    width = g.Where(g.Equal(high, low), 1, high - low)
    step = (high - low) / (last - first)
    zero = _round_up_ties(g, g.Clip(first - low / (width / (last - first)), first, last))
    start, end = (first - zero) * step, (last - zero) * step
    steps = _round_up_ties(g, (g.Min(g.Max(x, start), end) - start) * ((last - first) / width))
    return scaled(g, whole(g, steps + first if first else steps, 0, last), step, zero)


@maps("FakeQuantWithMinMaxArgs")
def fake_quantize_fixed(
    g: GraphBuilder, x: Value, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    low, high = g.constant(min, x.dtype), g.constant(max, x.dtype)
    return fake_quantize(g, x, low, high, num_bits=num_bits, narrow_range=narrow_range)


@maps("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    g: GraphBuilder,
    x: Value,
    low: Value,
    high: Value,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    if round_mode not in ("HALF_TO_EVEN", "HALF_UP"):
        raise unsupported(f'the round_mode "{round_mode}"')
    if range_given:
        low, high = _per_channel(g, x, axis, low, high)
    else:
        others = [each for each in range(x.rank) if axis == -1 or each != axis_of(axis, x.rank)]
        low, high = (g.op(op_type, x, others) if others else x for op_type in ("ReduceMin", "ReduceMax"))
    first, last = (
        (narrow_range - 2 ** (num_bits - 1), 2 ** (num_bits - 1) - 1) if signed_input else (0, 2**num_bits - 1)
    )
    # The step is the coarser of those that the two ends need.
    step = g.Max(high / last, low / first if first else 0, np.finfo(str(x.dtype)).tiny)
    if range_given and round_mode == "HALF_TO_EVEN":
        return scaled(g, rounded(g, x / step, first, last), step)
    steps = g.Clip(x / step, first, last) if range_given else x / step
    steps = g.Round(steps) if round_mode == "HALF_TO_EVEN" else _round_up_ties(g, steps)
    return scaled(g, whole(g, steps, first, last) if range_given else steps, step)


@maps("QuantizeAndDequantizeV3")
def quantize_and_dequantize_v3(
    g: GraphBuilder,
    x: Value,
    low: Value,
    high: Value,
    bits: Value,
    *,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    return quantize_and_dequantize(
        g,
        x,
        low,
        high,
        signed_input=signed_input,
        num_bits=ints(bits, "num_bits")[0],
        range_given=range_given,
        narrow_range=narrow_range,
        axis=axis,
    )


@maps("Dequantize")
def dequantize(
    g: GraphBuilder,
    x: Value,
    low: Value,
    high: Value,
    *,
    mode: str = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: str = "float32",
) -> Value:
    if dtype != "float32" or mode not in ("MIN_COMBINED", "MIN_FIRST", "SCALED"):
        raise unsupported(f'the mode "{mode}" to {dtype}')
    limits, steps = np.iinfo(str(x.dtype)), g.cast(x, "float32")
    low, high = _per_channel(g, x, axis, low, high)
    if mode == "SCALED":
        step = g.Max(low / (limits.min + narrow_range), high / limits.max) if limits.min else high / limits.max
        return scaled(g, steps, step)
    step = (high - low) / (limits.max - limits.min)
    if mode == "MIN_FIRST":
        offset = g.Sign(low) * _round_up_ties(g, g.Abs(low / step))
        if step.value is not None and step.value.all():
            return scaled(g, steps, step, limits.min - offset)
        low = g.Where(g.Equal(step, 0), low, offset * step)
    return (steps - limits.min) * step + low


def check_quantized_inputs(model: Graph, options: ConvertOptions) -> None:
    """Such an input's range is other tensors, and has no whole zero point, so the input keeps its integers."""
    asked = {model.resolve(entry.name): (at, entry) for at, entry in enumerate(options.inputs)}
    producers = producers_of(model.nodes)
    for node in (node for node in model.nodes if node.type == "Dequantize"):
        name = node.inputs[0]
        while name not in asked and name in producers and producers[name].type.startswith(MOVERS):
            name = producers[name].inputs[0]
        if name in asked:
            at, entry = asked[name]
            steps = entry.preprocess or Preprocess()
            if (
                steps.mean
                or steps.std
                or steps.is_of_frames
                or (steps.dtype or entry.dtype) not in (None, node.attrs.get("T"))
            ):
                problem = f'"{entry.name}" is quantised; keep its dtype, or cut at "{node.name}", which has real values'
                raise invalid("bad_dtype", f"options.inputs[{at}]", problem)
