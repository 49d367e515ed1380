"""A library's state: the last inputs and outputs of its graph, whose buffers the context holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opforge.errors import InputError, invalid
from opforge.graph import DIMS, SEED, Graph, Tensor
from opforge.plugin import Registry
from ops.ir.dimensions import Dim, equal, is_static, most
from ops.ir.sizes import follows_from_dims
from ops.ir.storage import aligned
from ops.passes.kv_caches import with_caches_in_place
from workers.compiler.sizing import Ranges
from workers.graph.state import StatePair


@dataclass(frozen=True)
class KeptTensor:
    """It has one buffer if it is `in_place`. Otherwise it has two, which change roles after each run that succeeds."""

    pair: StatePair
    before: Tensor
    after: Tensor
    grows: int | None
    in_place: bool = False

    @property
    def buffer_bytes(self) -> int:
        return aligned(max(most(self.before.nbytes), most(self.after.nbytes), 1))

    @property
    def nbytes(self) -> int:
        return self.buffer_bytes * (1 if self.in_place else 2)


def kept_tensors(graph: Graph, ranges: Ranges, pairs: Sequence[StatePair]) -> tuple[list[KeptTensor], Ranges]:
    """With the ranges that have each length after a run, and what must hold for an output to fit its input."""
    inputs = [each for each in graph.inputs if each not in (SEED, DIMS)]
    counted, lengths = [each.size for each in ranges.lengths], dict[Dim, Dim]()
    kept, truths = [], list[Dim]()
    for pair, before, after in zip(pairs, inputs[-len(pairs) :], graph.outputs[-len(pairs) :], strict=True):
        if (before.dtype, len(before.shape)) != (after.dtype, len(after.shape)) or not follows_from_dims(*after.shape):
            raise _misfit(before, after)
        growing = [axis for axis, size in enumerate(before.shape) if size in counted]
        for axis in growing:
            lengths.setdefault(before.shape[axis], after.shape[axis])
        wanted: list[Dim] = [lengths[size] if size in counted else size for size in before.shape]
        truths += (own := list(map(equal, wanted, after.shape)))
        if not all(own):
            raise _misfit(before, after)
        kept.append(KeptTensor(pair, before, after, growing[0] if len(growing) == 1 else None))
    constraints = dict.fromkeys([*ranges.constraints, *(each for each in truths if not is_static(each))])
    ranges = replace(ranges, constraints=list(constraints), next_lengths=[lengths[size] for size in counted])
    _require_growth(ranges)
    return kept, ranges


def _require_growth(ranges: Ranges) -> None:
    first = ranges.first_run(ranges.at_start) or ranges.first_run([each.min for each in ranges.dims])
    for each, length in zip(ranges.lengths, ranges.next_lengths, strict=True):
        if each.min or first is None or not ranges.sizes_at(first)(length):
            problem = f'"{each.name}" would start at 0, and the model does not make it grow from there'
            advice = 'if it is a batch, give it the name or the size that the other inputs have, in "inputs"'
            raise invalid("bad_shape", "options.state", f"{problem}; {advice}")


def in_place_where_possible(
    graph: Graph, registry: Registry, kept: Sequence[KeptTensor]
) -> tuple[Graph, list[KeptTensor]]:
    first = len(graph.outputs) - len(kept)
    caches = {at: (each.before, each.grows) for at, each in enumerate(kept, first) if each.grows is not None}
    graph = with_caches_in_place(graph, registry, caches)
    pairs = zip(kept, graph.outputs[first:], strict=True)
    return graph, [replace(each, after=after, in_place=after is not each.after) for each, after in pairs]


def _misfit(before: Tensor, after: Tensor) -> InputError:
    first, second = (f'"{each.name}" is {each.dtype}{list(each.shape)}' for each in (before, after))
    advice = "pair tensors of one type, whose sizes the data does not decide, and leave open an axis that grows"
    return invalid("bad_shape", "options.state", f"{first}, and {second}; {advice}")
