"""ONNX Runtime's ops for decoders: attention over a KV cache, and rotary embeddings."""

import math
from typing import Any

import numpy as np
from tvm import te

from opforge.errors import InputError
from opforge.graph import Tensor
from opforge.plugin import DTYPES, Definition
from ops.ir.dimensions import Dim, at_most, clamped, equal, is_static
from ops.ir.sizes import SizeTensor
from ops.library.attention import ATTENTION, CACHE_UPDATE, ROTARY, Modifier
from ops.library.computes import Indices, PrimExpr, compute, primitive, shape_of
from ops.library.onnx import unsupported
from workers.compiler.lowering.decompositions import blocks
from workers.compiler.lowering.decompositions.blocks import cast, in_shape, like, reshape
from workers.compiler.lowering.decompositions.microsoft import simplified_layer_normalization
from workers.compiler.lowering.nodes import Lowering
from workers.registry import registry


def _call(g: Lowering, definition: Definition, *inputs: Tensor | None, **attrs: Any) -> Tensor:
    return g.add_call(definition, inputs, attrs, [g.new_name()])[0]


def _by_head(g: Lowering, x: Tensor, heads: int, role: str) -> Tensor:
    if len(x.shape) != 3 or heads < 1 or int(x.shape[2]) % heads:
        raise InputError("bad_shape", f'"{role}" has the shape {list(x.shape)}, which does not hold {heads} heads')
    return g.op("Transpose", reshape(g, x, *x.shape[:2], heads, x.shape[2] // heads), perm=[0, 2, 1, 3])


def _turned(
    g: Lowering, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, width: int, interleaved: int
) -> Tensor:
    if len(cos.shape) != 2 or cos.shape != sin.shape or width % 2 or not width <= min(x.shape[3], 2 * cos.shape[1]):
        problem = (
            f"tables of the shapes {list(cos.shape)} and {list(sin.shape)} cannot turn {width} of a head's {x.shape[3]}"
        )
        raise InputError("bad_shape", problem)
    return _call(g, ROTARY, x, positions, cos, sin, width=width, interleaved=bool(interleaved))


# The kernel that ONNX Runtime has for the CPU does not use `scale`.
@registry.maps("onnx", "com.microsoft.RotaryEmbedding", ignores=["scale"])
def rotary_embedding(
    g: Lowering,
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
) -> Tensor:
    if is_packed_batching:
        raise unsupported('"is_packed_batching"')
    heads = x
    if len(x.shape) != 4:
        heads = _by_head(g, x, num_heads if rotary_embedding_dim else x.shape[-1] // (2 * cos.shape[-1]), "input")
    if len(position_ids.shape) < 2:
        positions = g.op(
            "Add",
            in_shape(g, reshape(g, position_ids, position_ids.size), "position_ids", 1),
            blocks.places(g, heads, 2),
        )
    else:
        positions = in_shape(g, position_ids, "position_ids", heads.shape[0], heads.shape[2])
    y = _turned(g, heads, positions, cos, sin, rotary_embedding_dim or heads.shape[3], interleaved)
    return y if heads is x else reshape(g, g.op("Transpose", y, perm=[0, 2, 1, 3]), *x.shape)


def _token_places(
    last: te.Tensor, *, tokens: Dim, past: Dim, longest: Dim, window: int, is_causal: bool
) -> list[te.Tensor]:
    """From each sequence's last position: where its new tokens start, their positions, and the keys that they see."""

    def total(i: Indices) -> PrimExpr:
        return primitive("checked_index", last(i[0]).astype("int64"), longest) + 1

    (count,) = shape_of(last)
    starts = compute([count], lambda i: primitive("checked_index", te.max(total(i) - tokens, 0), past + 1), stored=True)
    rows = (count, 1, tokens, 1)
    ends = compute(rows, lambda i: te.min(starts(i[0]) + i[2] + 1, total(i)) if is_causal else total(i))
    return [
        starts,
        compute((count, tokens), lambda i: starts(i[0]) + i[1]),
        ends,
        compute(rows, lambda i: ends(*i) - window),
    ]


TOKEN_PLACES = Definition("token_places", _token_places, dtypes=DTYPES)


def _lengths(g: Lowering, total_sequence_length: Tensor, cache: Tensor | None, tokens: Dim) -> tuple[Dim, Dim]:
    """Of the longest sequence and of the new cache. One of a fixed size may have room to spare, and no other has."""
    sizes, past = g.numbers.as_sizes(total_sequence_length), cache.shape[2] if cache else 0
    (total,) = (sizes.elements if isinstance(sizes, SizeTensor) else np.asarray(sizes.value)).ravel().tolist()
    room = past if is_static(past) and cache in g.state else past + tokens
    if not all(
        map(g.require, [at_most(tokens, total), at_most(total, room) if is_static(past) else equal(total, room)])
    ):
        problem = f'"total_sequence_length" is {total}, with {past} tokens in the past and {tokens} new ones'
        raise InputError("bad_shape", problem)
    return (clamped(total, 0, room), clamped(total, past, room)) if is_static(past) else (room, room)


@registry.maps("onnx", "com.microsoft.GroupQueryAttention", ignores=["kv_cache_bit_width"])
def group_query_attention(
    g: Lowering,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    if k_scale or v_scale or k_quant_type != "NONE" or v_quant_type != "NONE":
        raise unsupported("a quantised cache")
    if query_seqlens or sliding_window_cache:
        raise unsupported('"query_seqlens"' if query_seqlens else '"sliding_window_cache"')
    if not local_window_size or kv_num_heads < 1 or num_heads % kv_num_heads:
        raise unsupported(f"a window of {local_window_size} with {num_heads} heads on {kv_num_heads}")
    if key and value:
        parts = zip(
            (query, key, value), (num_heads, kv_num_heads, kv_num_heads), ("query", "key", "value"), strict=True
        )
        q, k, v = (_by_head(g, *each) for each in parts)
    else:
        packed = _by_head(g, query, num_heads + 2 * kv_num_heads, "query")
        q, k, v = blocks.split(g, packed, [num_heads, kv_num_heads, kv_num_heads], 1)
    (count, _, tokens, depth), past = q.shape, past_key.shape[2] if past_key else 0
    k, v = (in_shape(g, x, role, count, kv_num_heads, tokens, depth) for x, role in ((k, "key"), (v, "value")))
    (longest, length), last = (
        _lengths(g, total_sequence_length, past_key, tokens),
        reshape(g, seqlens_k, seqlens_k.size),
    )
    sizes = {"tokens": tokens, "past": past, "longest": longest, "window": local_window_size, "is_causal": bool(causal)}
    names = [g.new_name() for _ in range(4)]
    starts, positions, ends, firsts = g.add_call(TOKEN_PLACES, [in_shape(g, last, "seqlens_k", count)], sizes, names)

    if q_norm_weight and k_norm_weight:
        q = simplified_layer_normalization(g, q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = simplified_layer_normalization(g, k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cos is None or sin is None:
            raise unsupported('"do_rotary" without its tables')
        if given := in_shape(g, position_ids, "position_ids", count, tokens):
            # A first prompt counts on from the first of them.
            counted = g.op("Add", g.op("Slice", g.op("Reshape", given, [-1]), [0], [1]), blocks.places(g, given, 1))
            is_first = g.op("Equal", cast(g, total_sequence_length, "int64"), blocks.extent(g, given, 1))
            positions = g.op("Where", is_first, counted, given)
        q, k = (_turned(g, x, positions, cos, sin, 2 * cos.shape[-1], rotary_interleaved) for x in (q, k))
    if past_key and past_value:
        pasts = (in_shape(g, x, "past_key", count, kv_num_heads, past, depth) for x in (past_key, past_value))
        k, v = (
            _call(g, CACHE_UPDATE, *pair, starts, axis=2, length=length) for pair in zip(pasts, (k, v), strict=True)
        )

    modifiers, others = list[Modifier](), list[Tensor]()
    if softcap > 0:
        modifiers += [Modifier("divide", 0, 1), Modifier("tanh", 0, 0), Modifier("multiply", 0, 1)]
        others += [g.constant(softcap, "float32")] * 2
    if attention_bias:
        modifiers.append(Modifier("add", 0, 1))
        others.append(_bias(g, attention_bias, (count, num_heads, tokens), length))
    sink = in_shape(g, head_sink, "head_sink", num_heads) or (
        g.constant(np.zeros(num_heads, q.dtype)) if smooth_softmax == 1 else None
    )
    operands = [x and cast(g, x, "float32") for x in (q, k, v)] + [firsts if local_window_size > 0 else None, ends]
    operands += [x and cast(g, x, "float32") for x in (sink, *others)]
    y = _call(g, ATTENTION, *operands, scale=scale or 1 / math.sqrt(depth), modifiers=tuple(modifiers), on_empty="zero")
    return [cast(g, y, query.dtype), k, v]


def _bias(g: Lowering, bias: Tensor, rows: tuple[Dim, ...], length: Dim) -> Tensor:
    """It ends with the longest sequence, which may be short of the cache's length."""
    if len(bias.shape) != 4:
        raise InputError("bad_shape", f'"attention_bias" has the shape {list(bias.shape)}, and should have four axes')
    shape = [1 if own == 1 else size for own, size in zip(bias.shape, rows, strict=False)]
    bias = in_shape(g, bias, "attention_bias", *shape, bias.shape[3])
    return bias if bias.shape[3] == length else g.op("Pad", bias, [0, length - bias.shape[3]], like(bias, 0), [3])
