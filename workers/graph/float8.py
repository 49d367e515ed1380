"""Write float8 tensors as the uint8 of their bits, with standard nodes that encode and decode them."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto

from ops.library.onnx import unsupported
from workers.graph.bfloat16 import mentions
from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import Model, attributes, dtype_name, subgraphs
from workers.graph.rewriting import Rewriter

FLOAT8 = (TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2, TensorProto.FLOAT8E5M2FNUZ)
FLOAT8_NAMES = tuple(map(dtype_name, FLOAT8))
MOVERS = {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Shape", "Size", "Slice", "Split", "Squeeze"}
MOVERS |= {"Tile", "Transpose", "Unsqueeze"}
SIGN = 0x80


def without_float8(model: Model) -> Model:
    if model.refused or not mentions(model, *FLOAT8):
        return model
    g = Rewriter(model)
    formats = {name: str(x.dtype) for name, x in g.values.items() if x.dtype in FLOAT8_NAMES}
    # A port of float8 is refused later, by its dtype.
    if not formats.keys().isdisjoint([*model.inputs, *model.outputs]):
        return model
    for name in formats:
        x = g.values[name]
        x.dtype, x.value = "uint8", None if x.value is None else x.value.view("uint8")

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        source, result = (formats.get(side[0]) if side else None for side in (node.input, node.output))
        if formats.keys().isdisjoint([*node.input, *node.output]) or (node.op_type in MOVERS and not node.domain):
            return [node]
        if node.op_type == "Constant" and g.values[node.output[0]].value is not None:
            return []
        if node.domain or subgraphs(node) or node.op_type not in ("Cast", "DequantizeLinear", "QuantizeLinear"):
            raise unsupported(f"{node.op_type} on float8")
        return g.apply(lambda *operands, **_: _converted(deepcopy(node), source, result, *operands), node)

    converted = g.rewrite(step)
    return replace(converted, tensors={name: each for name, each in model.tensors.items() if name not in formats})


def _converted(
    node: onnx.NodeProto, source: str | None, result: str | None, g: Rewriter, x: Value, *parameters: Value | None
) -> Value:
    attrs, values = attributes(node), _decoded(g, x, source) if source else g.cast(x, "float32")
    if parameters:
        scale, *zero_point = filter(None, parameters)
        if any(each.value is None or _table(source or result or "")[each.value].any() for each in zero_point):
            raise unsupported("a float8 zero point other than 0")
        steps = _spread(g, g.cast(scale, "float32"), x, **attrs)
        values = values / steps if result else values * steps
    if result:
        return _encoded(g, values, result, bool(attrs.get("saturate", 1)))
    return g.cast(values, g.values[node.output[0]].dtype)


def _spread(g: GraphBuilder, scale: Value, x: Value, *, axis: int = 1, block_size: int = 0, **_: Any) -> Value:
    if block_size:
        return g.Gather(scale, np.arange(x.dim(axis)) // block_size, axis=axis)
    return g.Reshape(scale, [] if scale.shape in ((), (1,)) else [-1] + [1] * (x.rank - 1 - axis % x.rank))


def _table(dtype: str) -> np.ndarray:
    """The value of each byte."""
    return np.arange(256, dtype="uint8").view(dtype).astype("float32")


def _decoded(g: GraphBuilder, x: Value, dtype: str) -> Value:
    return g.Gather(_table(dtype), g.cast(x, "int32"))


def _encoded(g: GraphBuilder, x: Value, dtype: str, saturates: bool) -> Value:
    """The nearest value's byte, with ties to even."""
    info, table = ml_dtypes.finfo(dtype), _table(dtype)
    largest, nan, too_large = (int(np.float32(n).astype(dtype).view("uint8")) for n in (info.max, np.nan, np.inf))
    is_nan = g.IsNaN(x)
    size = g.Where(is_nan, 0, g.Min(g.Abs(x), 2 * float(info.max)))
    # Next to a power of 2 the logarithm may give either octave, and both lead to the same byte.
    octave = g.Floor(g.Log(g.Max(size / float(info.tiny), 1)) * (1 / np.log(2)))
    per_step = np.ldexp(1 / table[1], -np.arange(info.maxexp - info.minexp + 2)).astype("float32")
    byte = octave * 2**info.nmant + g.Round(size * g.Gather(per_step, g.cast(octave, "int32")))
    byte = g.Where(g.Greater(byte, largest), largest if saturates else too_large, byte)
    if nan == SIGN:
        # These formats have no negative zero: its byte is their NaN.
        is_negative = g.And(g.Less(x, 0), g.And(g.Greater(byte, 0), g.Less(byte, SIGN)))
    else:
        is_negative = g.Or(g.Less(x, 0), g.Less(1 / x, 0))
    return g.cast(g.Where(is_nan, nan, g.Where(is_negative, byte + SIGN, byte)), "uint8")
