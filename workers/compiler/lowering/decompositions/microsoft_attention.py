"""ONNX Runtime's fused attention."""

import math
from collections.abc import Sequence

import numpy as np

from opforge.graph import Tensor
from ops.library.onnx import unsupported
from workers.compiler.lowering.decompositions import blocks
from workers.compiler.lowering.decompositions.blocks import dims, like, plus, size
from workers.compiler.lowering.nodes import Lowering
from workers.registry import registry

MASK_FILTER_VALUE = -10000.0


# `rotary_embedding_dim` means nothing without `do_rotary`.
@registry.maps("onnx", "com.microsoft.Attention", ignores=["rotary_embedding_dim"])
def attention(
    g: Lowering,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    output_count: int,
) -> list[Tensor]:
    if do_rotary:
        raise unsupported('"do_rotary"')
    if past_present_share_buffer:
        raise unsupported('"past_present_share_buffer"')
    projected = plus(g, g.op("MatMul", x, weights), bias)
    parts = blocks.split(g, projected, qkv_hidden_sizes or [size(weights, 1) // 3] * 3, 2)
    query, key, value = (_by_head(g, part, num_heads) for part in parts)
    if past:
        key, value = _after(g, blocks.unstack(g, past), [key, value])
    penalty = _penalty(g, query, key, mask, mask_filter_value, unidirectional)
    y = _attend(g, query, key, value, scale, attention_bias, penalty)
    return [y, blocks.stack(g, [key, value])] if output_count > 1 else [y]


@registry.maps("onnx", "com.microsoft.MultiHeadAttention")
def multi_head_attention(
    g: Lowering,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *shared_cache: Tensor | None,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = MASK_FILTER_VALUE,
) -> list[Tensor]:
    if any(shared_cache):
        raise unsupported("a cache that the past and the present share")
    if key is None or value is None or any(len(dims(each)) != 3 for each in (query, key, value)):
        raise unsupported("a query, key or value that is packed, or already split into heads,")
    parts = (query, key, value)
    biases = blocks.split(g, bias, [size(part, 2) for part in parts]) if bias else [None] * 3
    query, key, value = (_by_head(g, plus(g, *pair), num_heads) for pair in zip(parts, biases, strict=True))
    if past_key and past_value:
        key, value = _after(g, [past_key, past_value], [key, value])
    if unidirectional and parts[0].shape[1] not in (1, parts[1].shape[1]):
        raise unsupported('"unidirectional" with a query and a key of different lengths')
    penalty = _penalty(g, query, key, mask, mask_filter_value, unidirectional)
    return [_attend(g, query, key, value, scale, attention_bias, penalty), key, value]


def _by_head(g: Lowering, x: Tensor, heads: int) -> Tensor:
    return g.op("Transpose", g.op("Reshape", x, [0, 0, heads, size(x, 2) // heads]), perm=[0, 2, 1, 3])


def _after(g: Lowering, pasts: Sequence[Tensor], presents: Sequence[Tensor]) -> list[Tensor]:
    return [g.op("Concat", *pair, axis=2) for pair in zip(pasts, presents, strict=True)]


def _attend(g: Lowering, query: Tensor, key: Tensor, value: Tensor, scale: float, *biases: Tensor | None) -> Tensor:
    scores = g.op("MatMul", query, g.op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = plus(g, blocks.scaled(g, scores, scale or 1 / math.sqrt(size(query, 3))), *biases)
    mixed = g.op("MatMul", g.op("Softmax", scores), value)
    return g.op("Reshape", g.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, size(value, 1) * size(value, 3)])


def _penalty(
    g: Lowering, query: Tensor, key: Tensor, mask: Tensor | None, filter_value: float, unidirectional: int
) -> Tensor | None:
    """What the masks add to the scores."""
    zero, penalty = like(query, 0), None
    if mask is not None:
        penalty = g.op("Where", _visible(g, mask, key), zero, like(query, filter_value))
    if unidirectional:
        past_length = g.op("Sub", blocks.extent(g, key, 2), blocks.extent(g, query, 2))
        own_places = g.op("Unsqueeze", g.op("Add", blocks.places(g, query, 2), past_length), [1])
        is_not_later = g.op("LessOrEqual", blocks.places(g, key, 2), own_places)
        penalty = g.op("Where", is_not_later, penalty or zero, np.finfo(query.dtype).min)
    return penalty


def _visible(g: Lowering, mask: Tensor, key: Tensor) -> Tensor:
    """A mask has a number for each key, or each sequence's end, or the ends and then the starts."""
    shape, batch = dims(mask), dims(key)[0]
    if len(shape) in (2, 3):
        return g.op("Unsqueeze", g.op("Greater", mask, like(mask, 0)), [1, 2] if len(shape) == 2 else [1])
    if len(shape) != 1 or (batch and shape[0] not in (None, batch, 2 * batch)):
        raise unsupported(f"a mask of the shape {list(shape)}")
    # The zeros are the starts of a mask that has none.
    bounds = g.op("Concat", mask, g.op("Mul", mask, like(mask, 0)), axis=0)
    rows = g.op("Reshape", bounds, g.op("Concat", [-1], g.op("Shape", key, end=1), [1, 1, 1], axis=0))
    ends, starts = (g.op("Gather", rows, np.int64(row)) for row in range(2))
    keys = blocks.cast(g, blocks.places(g, key, 2), mask.dtype)
    return g.op("And", g.op("Less", keys, ends), g.op("GreaterOrEqual", keys, starts))
