"""ONNX's random ops. Each run has a key, and so has each pass of a loop within it."""

import math
from collections.abc import Sequence
from typing import Any

import onnx

from opforge.errors import InputError
from opforge.graph import SEED, Call, Tensor
from ops.ir.dimensions import Dim, most
from ops.library.calls import check_size
from ops.library.random import DRAW, NEXT_KEY
from workers.compiler.lowering.decompositions.blocks import cast, reshape
from workers.compiler.lowering.nodes import Lowering
from workers.graph.folding import RANDOM, infer
from workers.graph.random_streams import stream_of
from workers.registry import registry

# The second word of the counter that gives a pass its key.
PASS_STREAM = 2**32 - 1
LEAST_FRACTION = 2.0**-25


def _drawn(g: Lowering, node: onnx.NodeProto, sizes: Sequence[Dim], is_normal: bool = False) -> Tensor:
    """float32. A value depends on its place in row-major order."""
    key, *counters = g.ops("Split", 2, SEED, [2, 2])
    for number in g.pass_numbers:
        counters.append(g.Concat(g.Reshape(cast(g, number, "uint32"), [1]), [PASS_STREAM], axis=0))
    for counter in counters:
        g.calls.append(Call(g.node_name, NEXT_KEY, (key, counter), {}, (key := g.tensor((2,), "uint32"),)))
    check_size(flat := g.tensor((math.prod(sizes),), "float32"), "its random numbers", g.limits)
    attrs = {"size": flat.size, "stream": stream_of(node, next(g.draws[node.output[0]])), "is_normal": is_normal}
    g.calls.append(Call(g.node_name, DRAW, (key,), attrs, (flat,)))
    return reshape(g, flat, *sizes)


@registry.maps("onnx", *sorted(RANDOM))
def random(g: Lowering, x: Tensor | None = None, *, node: onnx.NodeProto, opset: int, **attrs: Any) -> Tensor:
    (result,) = infer(node, [x] * len(node.input), opset)
    sizes = x.shape if x else attrs["shape"]
    if min(map(most, sizes), default=0) < 0:
        raise InputError("bad_attr", f'"shape" is {sizes}; no size may be negative')
    if node.op_type == "Multinomial":
        assert x is not None
        values = _choices(g, node, x, attrs.get("sample_size", 1))
    elif node.op_type == "Bernoulli":
        assert x is not None
        values = g.Less(_drawn(g, node, sizes), cast(g, x, "float32"))
    elif "Normal" in node.op_type:
        values = g.Add(g.Mul(_drawn(g, node, sizes, is_normal=True), attrs.get("scale", 1.0)), attrs.get("mean", 0.0))
    else:
        low, high = attrs.get("low", 0.0), attrs.get("high", 1.0)
        values = g.Add(g.Mul(_drawn(g, node, sizes), high - low), low)
    return cast(g, values, str(result.dtype))


def _choices(g: Lowering, node: onnx.NodeProto, logits: Tensor, count: int) -> Tensor:
    """The greatest logit, once each has Gumbel's noise. A running sum of probabilities would have far more ties."""
    rows, classes = logits.shape
    fractions = g.Max(_drawn(g, node, [rows, count, classes]), LEAST_FRACTION)
    scores = g.Sub(g.Unsqueeze(cast(g, logits, "float32"), [1]), g.Log(g.Neg(g.Log(fractions))))
    return g.ArgMax(scores, axis=2, keepdims=0)
