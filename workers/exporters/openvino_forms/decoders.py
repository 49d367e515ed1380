"""ONNX Runtime's attention over a cache and its rotary embedding in standard ops, as OpenVINO cannot save its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from ops.library.onnx import unsupported
from ops.opsets import DEFAULT_OPSET
from workers.graph.block_quantization import MICROSOFT
from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import Model, every_node
from workers.graph.rewriting import Rewriter

# Attributes that change nothing at these values.
NEUTRAL = {"causal": 1, "k_quant_type": "NONE", "v_quant_type": "NONE", "qk_output": 0, "sliding_window_cache": 0}
NEUTRAL |= {"is_packed_batching": 0, "kv_cache_bit_width": 0, "smooth_softmax": 0}


def _require_neutral(attrs: dict[str, Any]) -> None:
    for name in (name for name, value in attrs.items() if NEUTRAL.get(name) != value):
        raise unsupported(f'for OpenVINO, the attribute "{name}"')


def _size(g: GraphBuilder, x: Value, axis: int) -> Value:
    return g.Gather(g.Shape(x), np.int64(axis))


def _places(g: GraphBuilder, count: Value) -> Value:
    return g.Range(np.int64(0), count, np.int64(1))


def _by_head(g: GraphBuilder, x: Value, heads: int, depth: int = -1) -> Value:
    return g.Transpose(g.Reshape(x, [0, 0, heads, depth]), perm=[0, 2, 1, 3])


def _joined(g: GraphBuilder, x: Value) -> Value:
    return g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])


def _turned(
    g: GraphBuilder, x: Value, positions: Value, tables: tuple[Value, Value], half: int, interleaved: int
) -> Value:
    cos, sin = (g.Unsqueeze(g.Gather(g.Slice(table, [0], [half], [1]), positions), [1]) for table in tables)
    spans = [(0, 2 * half, 2), (1, 2 * half, 2)] if interleaved else [(0, half, 1), (half, 2 * half, 1)]
    real, imaginary = (g.Slice(x, [start], [end], [3], [step]) for start, end, step in spans)
    parts = [g.Unsqueeze(y, [3 + interleaved]) for y in (real * cos - imaginary * sin, real * sin + imaginary * cos)]
    turned = g.Reshape(g.Concat(*parts, axis=3 + interleaved), [0, 0, 0, 2 * half])
    return (
        turned
        if (x.shape or ())[3:] == (2 * half,)
        else g.Concat(turned, g.Slice(x, [2 * half], [2**31 - 1], [3]), axis=3)
    )


def _rotary_embedding(
    g: GraphBuilder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    **others: Any,
) -> Value:
    _require_neutral(others)
    half = rotary_embedding_dim // 2 or cos.known("cos_cache").shape[1]
    heads = x if x.rank == 4 else _by_head(g, x, num_heads) if rotary_embedding_dim else _by_head(g, x, -1, 2 * half)
    if positions.rank < 2:
        positions = g.Unsqueeze(positions + _places(g, _size(g, heads, 2)), [0])
    y = _turned(g, heads, positions, (cos, sin), half, interleaved)
    return y if heads is x else _joined(g, y)


def _group_query_attention(
    g: GraphBuilder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    *more: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    **others: Any,
) -> list[Value]:
    _require_neutral(others)
    if any(more):
        raise unsupported("for OpenVINO, an input after the rotary tables")
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key and value:
        q, k, v = (_by_head(g, x, heads) for x, heads in zip((query, key, value), counts, strict=True))
    else:
        q, k, v = g.ops("Split", 3, _by_head(g, query, sum(counts)), counts, axis=1)
    tokens, totals = _size(g, q, 2), g.Reshape(g.cast(seqlens_k, "int64"), [-1, 1]) + 1
    positions = (starts := g.Max(totals - tokens, 0)) + _places(g, tokens)
    if do_rotary and cos and sin:
        half = cos.known("cos_cache").shape[1]
        q, k = (_turned(g, x, positions, (cos, sin), half, rotary_interleaved) for x in (q, k))

    def updated(past: Value, new: Value) -> Value:
        """Each row is one of the past, a new one, or one of zeros behind those."""
        before, rows = _size(g, past, 2), g.Pad(g.Concat(past, new, axis=2), [0, 1], None, [2])
        keys = _places(g, g.Max(g.Reshape(g.cast(total_sequence_length, "int64"), []), before))
        sources = g.Where(g.Less(keys, starts), keys, before + g.Min(keys - starts, tokens))
        return g.Transpose(
            g.GatherND(g.Transpose(rows, perm=[0, 2, 1, 3]), g.Unsqueeze(sources, [2]), batch_dims=1), perm=[0, 2, 1, 3]
        )

    k, v = (updated(past_key, k), updated(past_value, v)) if past_key and past_value else (k, v)
    shared = np.arange(num_heads) // (num_heads // kv_num_heads)
    scores = g.MatMul(q, g.Transpose(g.Gather(k, shared, axis=1), perm=[0, 1, 3, 2]))
    scores = scores * scale if scale else scores / g.Sqrt(g.cast(_size(g, q, 3), query.dtype))
    scores = g.Tanh(scores / softcap) * softcap if softcap > 0 else scores
    back = g.Unsqueeze(g.Min(positions, totals - 1), [1, 3]) - _places(g, _size(g, k, 2))
    sees = g.GreaterOrEqual(back, 0)
    sees = g.And(sees, g.Less(back, local_window_size)) if local_window_size > 0 else sees
    y = g.MatMul(g.Softmax(g.Where(sees, scores, -np.inf), axis=3), g.Gather(v, shared, axis=1))
    return [_joined(g, y), k, v]


RULES: dict[str, Callable[..., Any]] = {
    "GroupQueryAttention": _group_query_attention,
    "RotaryEmbedding": _rotary_embedding,
}


def without_decoder_ops(model: Model) -> Model:
    nodes = [node for node in every_node(model.nodes) if node.domain == MICROSOFT]
    if not nodes:
        return model
    g, tables = Rewriter(model), {node.input[0] for node in nodes if node.op_type == "GatherBlockQuantized"}

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        # It takes a table only as a constant, and one that is tied comes through a Reshape.
        if tables.intersection(node.output) and g.settle(node, DEFAULT_OPSET):
            return []
        rule = RULES.get(node.op_type) if node.domain == MICROSOFT else None
        return g.typed(g.apply(rule, node) if rule else [node], DEFAULT_OPSET)

    return g.rewrite(step)
