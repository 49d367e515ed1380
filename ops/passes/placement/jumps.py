"""Lay out a branch or a loop as its bodies' steps, between jumps and copies."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opforge.graph import Instruction, ParallelRegion, Program, Step, Tensor, Work
from ops.ir.control import IF, Control
from ops.ir.dimensions import Dim, tensors_of


def steps_of(call: Control, bodies: Sequence[Program]) -> list[Work]:
    return _branch(call, *bodies) if call.definition is IF else _loop(call, *bodies)


def _branch(call: Control, *bodies: Program) -> list[Work]:
    operands = list(filter(None, call.inputs))
    first, second = (
        renamed(body.steps, dict(zip((*body.inputs, *body.outputs), (*operands, *call.outputs), strict=True)))
        for body in bodies
    )
    skip_first = Instruction("jump_unless", (operands[0],), len(first) + 1)
    return [skip_first, *first, Instruction("jump", (), len(second)), *second]


def _loop(call: Control, body: Program) -> list[Work]:
    """The states lie in the call's outputs. A body may read any of them until it ends, so it writes elsewhere."""
    count, operands = call.attrs["states"], list(filter(None, call.inputs))
    states, passes = call.outputs[:count], call.attrs["passes"] or 1
    steps = renamed(body.steps, dict(zip(body.inputs, (*states, *operands[count:]), strict=True)))
    rows = zip(body.outputs[count:], call.outputs[count:], strict=True)
    one_pass = [
        Instruction("fail_from", (states[1],), call.attrs["most_passes"]),
        *_with_each_step(steps, lambda step: replace(step, flops=step.flops * passes)),
        *(_copy("copy_row", (row, stack, states[1]), math.prod(stack.shape[1:])) for row, stack in rows if row.size),
        *_copies(body.outputs[:count], states),
    ]
    test, again = Instruction("jump_unless", states[:1], len(one_pass) + 1), Instruction("jump", (), -len(one_pass) - 2)
    return [*_copies(operands[:count], states), test, *one_pass, again]


def _copies(sources: Sequence[Tensor], states: Sequence[Tensor]) -> list[Instruction]:
    """A state's size may be another state, and is then taken from that one's source."""
    source_of = dict(zip(states, sources, strict=True))
    return [_copy("copy", (source_of[each], each), each.size, source_of) for each in states if each.size]


def _copy(action: Any, buffers: tuple[Tensor, ...], count: Dim, names: Mapping[Tensor, Tensor] = {}) -> Instruction:
    sizes = (names.get(each, each) for each in tensors_of(count))
    return Instruction(action, (*buffers, *sizes), buffers[0].dtype.nbytes(count))  # type: ignore[arg-type]


def renamed(steps: Sequence[Work], names: Mapping[Tensor, Tensor]) -> list[Work]:
    def buffers(each: Step | Instruction) -> tuple[Tensor, ...]:
        return tuple(names.get(buffer, buffer) for buffer in each.buffers)

    changed = _with_each_step(steps, lambda step: replace(step, buffers=buffers(step)))
    return [replace(each, buffers=buffers(each)) if isinstance(each, Instruction) else each for each in changed]


def _with_each_step(steps: Sequence[Work], change: Callable[[Step], Step]) -> list[Work]:
    def changed(work: Work) -> Work:
        if isinstance(work, ParallelRegion):
            return replace(work, tasks=tuple(tuple(map(change, task)) for task in work.tasks))
        return change(work) if isinstance(work, Step) else work

    return list(map(changed, steps))
