"""The CPU's kernel for attention."""

from typing import Any, get_args

from tvm import te, tirx

from opforge.graph import Call
from opforge.plugin import Declined, Target
from ops.backends.cpu.schedules.attention import SCORE, attention
from ops.backends.cpu.schedules.loops import Schedule
from ops.ir.dimensions import Dim, is_static
from ops.ir.nests import Nest
from ops.library.attention import ATTENTION, Modifier, OnEmpty, operands_of
from ops.library.computes import PRIMITIVE_PREFIX, Indices, PrimExpr, compute, number, primitive, reduce_axes, shape_of
from ops.registry import registry

MAX_DEPTH = 1024


def _attention(*inputs: Any, scale: float, modifiers: tuple[Modifier, ...], on_empty: OnEmpty) -> te.Tensor:
    """Its term only names the operands. Their axes that the result lacks are those of its reduction."""
    x = operands_of(inputs)
    axes = reduce_axes([x.space[1], x.space[3], shape_of(x.key)[3], shape_of(x.value)[3]])
    head, key, depth, column = (each.var for each in axes)

    def element(index: Indices) -> PrimExpr:
        at = (index[0], head, index[1], key)
        terms = [x.query(*at[:3], depth), x.shared(x.key, at, depth), x.shared(x.value, at, column)]
        terms += [x.score(tirx.call_pure_extern("float32", PRIMITIVE_PREFIX + SCORE), at, modifiers)]
        terms += [*x.bounds(at), x.sink_of(head), number(scale, "float32")]
        return te.sum(
            primitive("attention_term", *terms, number(get_args(OnEmpty).index(on_empty), "int32")), axis=axes
        )

    return compute(x.result_shape, element)


def _flops(nest: Nest) -> Dim:
    (sequences, queries, _), (heads, keys, depth, width) = (
        [x.extent for x in each] for each in (nest.loops, nest.reduce_loops)
    )
    return 2 * sequences * heads * queries * keys * (depth + width)


SCHEDULE = Schedule(attention, keeps_axes=True, is_tiled=False, inlines_operands=True, flops=_flops)


def suits(*depths: Dim) -> bool:
    return is_static(*depths) and all(0 < each <= MAX_DEPTH for each in depths)


@registry.kernel("fused_attention", device="cpu", ops=[ATTENTION.name], compute=_attention, schedule=SCHEDULE)
def fused_attention(call: Call, target: Target) -> int | Declined:
    """A block of keys at a time, with an online softmax. Keys that no query of a tile sees are skipped."""
    if not suits(*(x.shape[3] for x in call.inputs[1:3] if x)):
        return Declined(f"a head's size is not fixed, or is over {MAX_DEPTH}")
    return 40
