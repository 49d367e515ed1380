"""ONNX Runtime's fused attention."""

import math
from collections.abc import Sequence

import numpy as np

from opforge.graph import Tensor
from ops.definitions.onnx import unsupported
from workers.converters.onnx.expansions.blocks import like, plus, reshape, scaled, split, stack, unstack
from workers.converters.onnx.walk import Walk
from workers.converters.registry import registry

MASK_FILTER_VALUE = -10000.0


# `rotary_embedding_dim` means nothing without `do_rotary`.
@registry.maps("onnx", "com.microsoft.Attention", ignores=["rotary_embedding_dim"])
def attention(
    walk: Walk,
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
    projected = plus(walk, walk.op("MatMul", x, weights), bias)
    parts = split(walk, projected, qkv_hidden_sizes or [weights.shape[1] // 3] * 3, 2)
    query, key, value = (_by_head(walk, part, num_heads) for part in parts)
    if past:
        key, value = _after(walk, unstack(walk, past), [key, value])
    penalty = _penalty(walk, query, key, mask, mask_filter_value, unidirectional)
    y = _attend(walk, query, key, value, scale, attention_bias, penalty)
    return [y, stack(walk, [key, value])] if output_count > 1 else [y]


@registry.maps("onnx", "com.microsoft.MultiHeadAttention")
def multi_head_attention(
    walk: Walk,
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
    if key is None or value is None or any(len(each.shape) != 3 for each in (query, key, value)):
        raise unsupported("a query, key or value that is packed, or already split into heads,")
    parts = (query, key, value)
    biases = split(walk, bias, [part.shape[2] for part in parts]) if bias else [None] * 3
    query, key, value = (_by_head(walk, plus(walk, *pair), num_heads) for pair in zip(parts, biases, strict=True))
    if past_key and past_value:
        key, value = _after(walk, [past_key, past_value], [key, value])
    if unidirectional and parts[0].shape[1] not in (1, parts[1].shape[1]):
        raise unsupported('"unidirectional" with a query and a key of different lengths')
    penalty = _penalty(walk, query, key, mask, mask_filter_value, unidirectional)
    return [_attend(walk, query, key, value, scale, attention_bias, penalty), key, value]


def _by_head(walk: Walk, x: Tensor, heads: int) -> Tensor:
    batch, length, width = x.shape
    return walk.op("Transpose", reshape(walk, x, batch, length, heads, width // heads), perm=[0, 2, 1, 3])


def _after(walk: Walk, pasts: Sequence[Tensor], presents: Sequence[Tensor]) -> list[Tensor]:
    return [walk.op("Concat", *pair, axis=2) for pair in zip(pasts, presents, strict=True)]


def _attend(walk: Walk, query: Tensor, key: Tensor, value: Tensor, scale: float, *biases: Tensor | None) -> Tensor:
    batch, heads, length, depth = query.shape
    scores = walk.op("MatMul", query, walk.op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = plus(walk, scaled(walk, scores, scale or 1 / math.sqrt(depth)), *biases)
    mixed = walk.op("MatMul", walk.op("Softmax", scores), value)
    return reshape(walk, walk.op("Transpose", mixed, perm=[0, 2, 1, 3]), batch, length, heads * value.shape[3])


def _penalty(
    walk: Walk, query: Tensor, key: Tensor, mask: Tensor | None, filter_value: float, unidirectional: int
) -> Tensor | None:
    """What the masks add to the scores."""
    (batch, _, length, _), total = query.shape, key.shape[2]
    zero, penalty = like(query, 0), None
    if mask is not None:
        penalty = walk.op("Where", _visible(walk, mask, batch, total), zero, like(query, filter_value))
    if unidirectional:
        is_not_later = np.tri(length, total, total - length, dtype=bool)
        penalty = walk.op("Where", is_not_later, penalty or zero, np.finfo(query.dtype).min)
    return penalty


def _visible(walk: Walk, mask: Tensor, batch: int, total: int) -> Tensor:
    """A mask has a number for each key, or each sequence's end, or the ends and then the starts."""
    if len(mask.shape) in (2, 3):
        return reshape(walk, walk.op("Greater", mask, like(mask, 0)), mask.shape[0], 1, -1, mask.shape[-1])
    if mask.shape not in ((batch,), (2 * batch,)):
        raise unsupported(f"a mask of the shape {list(mask.shape)}")
    places = np.arange(total, dtype=mask.dtype)
    ends, *starts = unstack(walk, reshape(walk, mask, -1, batch, 1, 1, 1))
    visible = walk.op("Less", places, ends)
    return walk.op("And", visible, walk.op("GreaterOrEqual", places, *starts)) if starts else visible
