"""What one call computes, for those who decide where it runs."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from opforge.graph import Call, Graph
from opforge.plugin import Kernel
from ops.ir.expressions import subexpressions
from ops.passes.loop_nests import MAX_PIECES
from ops.passes.stage_lowering import stages_of

AS_DEFINED = Kernel("", "", lambda call, target: 0)


@dataclass(frozen=True)
class Survey:
    # One for each element that is computed, and two for each term of a reduction.
    operations: int
    # The most elements of a tensor, or terms of a reduction.
    largest: int
    # The most tensors that one nest must read. A concatenation has a nest for each piece, up to a limit.
    widest: int
    primitives: frozenset[str]
    externs: tuple[str, ...]


_surveys = WeakKeyDictionary[Call, Survey]()


def survey(call: Call) -> Survey:
    if call not in _surveys:
        stages, _ = stages_of(Graph((), (call,), call.outputs), {call: AS_DEFINED}, {})
        terms = [math.prod(stage.reduce_shape) for stage in stages]
        uncut = (stage for stage in stages if not 0 < len(stage.pieces) <= MAX_PIECES)
        nodes = subexpressions(*(stage.body for stage in stages if stage.body))
        _surveys[call] = Survey(
            sum(stage.size * (2 * count if stage.combine else 1) for stage, count in zip(stages, terms, strict=True)),
            int(max([0, *terms, *(each.size for each in (*stages, *call.inputs) if each)])),
            max((len({read.data for read in each.reads}) for each in uncut), default=0),
            frozenset(node.op for node in nodes) - {"axis", "constant", "read"},
            tuple(stage.extern.name for stage in stages if stage.extern),
        )
    return _surveys[call]
