"""Attention, spelled out: MatMul, Mul, a mask by Where or Add, Softmax and MatMul."""

import math

from ops.library.onnx import unsupported
from workers.converters.pytorch.mappings.activations import IN_TRAINING
from workers.converters.pytorch.mappings.joining import repeat_each
from workers.converters.pytorch.mappings.reductions import any_
from workers.converters.pytorch.operands import Number, along, positions, quotient, size_of, swapped, tensor, widened
from workers.converters.pytorch.operators import maps
from workers.graph.builder import GraphBuilder, Value


@maps("scaled_dot_product_attention", casts=True)
def attention(
    g: GraphBuilder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Number | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise unsupported(f"dropout {IN_TRAINING}")
    query, key, value = (g.cast(x, widened(x.dtype)) for x in (query, key, value))
    if enable_gqa:
        key, value = (_for_each_head(g, x, query) for x in (key, value))
    if scale is None:
        scale = g.Reciprocal(g.Sqrt(tensor(g, size_of(g, query, -1), "float64")))
    scores = g.MatMul(query, swapped(g, key)) * tensor(g, scale, query.dtype)
    if is_causal:
        if attn_mask:
            raise unsupported("a mask beside is_causal")
        rows, columns = (positions(g, size_of(g, x, -2)) for x in (query, key))
        return g.MatMul(
            g.Softmax(g.Where(g.GreaterOrEqual(along(g, rows, 0, 2), columns), scores, -math.inf), axis=-1), value
        )
    if not attn_mask:
        return g.MatMul(g.Softmax(scores, axis=-1), value)
    if attn_mask.dtype == "bool":
        scores, allowed = g.Where(attn_mask, scores, -math.inf), attn_mask
    else:
        bias = g.cast(attn_mask, scores.dtype)
        scores, allowed = scores + bias, g.Not(g.Equal(bias, -math.inf))
    return _zero_unless_any(g, allowed, g.MatMul(g.Softmax(scores, axis=-1), value))


def _for_each_head(g: GraphBuilder, x: Value, query: Value) -> Value:
    group = quotient(size_of(g, query, -3), size_of(g, x, -3))
    return x if group == 1 else repeat_each(g, x, group, -3)


def _zero_unless_any(g: GraphBuilder, allowed: Value, y: Value) -> Value:
    """A row that is wholly masked gives zeros. It is told from the mask, so a NaN in the data stays one."""
    has_any = any_(g, allowed, -1, True)
    return y if has_any.value is not None and has_any.value.all() else g.Where(has_any, y, 0)


@maps("_safe_softmax", widens=True)
def safe_softmax(g: GraphBuilder, x: Value, dim: int, dtype: str | None = None) -> Value:
    return g.Where(any_(g, g.Not(g.Equal(x, -math.inf)), dim, True), g.Softmax(x, axis=dim), 0)
