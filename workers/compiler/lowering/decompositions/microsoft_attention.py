"""ONNX Runtime's fused attention."""

import math
from collections.abc import Sequence

import numpy as np

from opforge.graph import Tensor
from ops.library.onnx import unsupported
from workers.compiler.lowering.decompositions.blocks import (
    cast,
    dims,
    extent,
    like,
    places,
    plus,
    scaled,
    size,
    split,
    stack,
    unstack,
)
from workers.compiler.lowering.nodes import Walk
from workers.registry import registry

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
    parts = split(walk, projected, qkv_hidden_sizes or [size(weights, 1) // 3] * 3, 2)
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
    if key is None or value is None or any(len(dims(each)) != 3 for each in (query, key, value)):
        raise unsupported("a query, key or value that is packed, or already split into heads,")
    parts = (query, key, value)
    biases = split(walk, bias, [size(part, 2) for part in parts]) if bias else [None] * 3
    query, key, value = (_by_head(walk, plus(walk, *pair), num_heads) for pair in zip(parts, biases, strict=True))
    if past_key and past_value:
        key, value = _after(walk, [past_key, past_value], [key, value])
    if unidirectional and parts[0].shape[1] not in (1, parts[1].shape[1]):
        raise unsupported('"unidirectional" with a query and a key of different lengths')
    penalty = _penalty(walk, query, key, mask, mask_filter_value, unidirectional)
    return [_attend(walk, query, key, value, scale, attention_bias, penalty), key, value]


def _by_head(walk: Walk, x: Tensor, heads: int) -> Tensor:
    return walk.op("Transpose", walk.op("Reshape", x, [0, 0, heads, size(x, 2) // heads]), perm=[0, 2, 1, 3])


def _after(walk: Walk, pasts: Sequence[Tensor], presents: Sequence[Tensor]) -> list[Tensor]:
    return [walk.op("Concat", *pair, axis=2) for pair in zip(pasts, presents, strict=True)]


def _attend(walk: Walk, query: Tensor, key: Tensor, value: Tensor, scale: float, *biases: Tensor | None) -> Tensor:
    scores = walk.op("MatMul", query, walk.op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = plus(walk, scaled(walk, scores, scale or 1 / math.sqrt(size(query, 3))), *biases)
    mixed = walk.op("MatMul", walk.op("Softmax", scores), value)
    return walk.op("Reshape", walk.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, size(value, 1) * size(value, 3)])


def _penalty(
    walk: Walk, query: Tensor, key: Tensor, mask: Tensor | None, filter_value: float, unidirectional: int
) -> Tensor | None:
    """What the masks add to the scores."""
    zero, penalty = like(query, 0), None
    if mask is not None:
        penalty = walk.op("Where", _visible(walk, mask, key), zero, like(query, filter_value))
    if unidirectional:
        past_length = walk.op("Sub", extent(walk, key, 2), extent(walk, query, 2))
        own_places = walk.op("Unsqueeze", walk.op("Add", places(walk, query, 2), past_length), [1])
        is_not_later = walk.op("LessOrEqual", places(walk, key, 2), own_places)
        penalty = walk.op("Where", is_not_later, penalty or zero, np.finfo(query.dtype).min)
    return penalty


def _visible(walk: Walk, mask: Tensor, key: Tensor) -> Tensor:
    """A mask has a number for each key, or each sequence's end, or the ends and then the starts."""
    shape, batch = dims(mask), dims(key)[0]
    if len(shape) in (2, 3):
        return walk.op("Unsqueeze", walk.op("Greater", mask, like(mask, 0)), [1, 2] if len(shape) == 2 else [1])
    if len(shape) != 1 or (batch and shape[0] not in (None, batch, 2 * batch)):
        raise unsupported(f"a mask of the shape {list(shape)}")
    # The zeros are the starts of a mask that has none.
    bounds = walk.op("Concat", mask, walk.op("Mul", mask, like(mask, 0)), axis=0)
    rows = walk.op("Reshape", bounds, walk.op("Concat", [-1], walk.op("Shape", key, end=1), [1, 1, 1], axis=0))
    ends, starts = (walk.op("Gather", rows, np.int64(row)) for row in range(2))
    keys = cast(walk, places(walk, key, 2), mask.dtype)
    return walk.op("And", walk.op("Less", keys, ends), walk.op("GreaterOrEqual", keys, starts))
