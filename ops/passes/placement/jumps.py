"""Lay out a branch or a loop as its bodies' steps, between jumps and copies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from opforge.graph import Instruction, ParallelRegion, Program, Step, Tensor, Work
from ops.ir.control import IF, Control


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
        *(Instruction("copy_row", (row, stack, states[1]), row.nbytes) for row, stack in rows if row.size),
        *_copies(body.outputs[:count], states),
    ]
    test, again = Instruction("jump_unless", states[:1], len(one_pass) + 1), Instruction("jump", (), -len(one_pass) - 2)
    return [*_copies(operands[:count], states), test, *one_pass, again]


def _copies(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Instruction]:
    return [Instruction("copy", pair, pair[0].nbytes) for pair in zip(sources, targets, strict=True) if pair[0].size]


def renamed(steps: Sequence[Work], names: Mapping[Tensor, Tensor]) -> list[Work]:
    def buffers(each: Step | Instruction) -> tuple[Tensor, ...]:
        return tuple(names.get(buffer, buffer) for buffer in each.buffers)

    changed = _with_each_step(steps, lambda step: replace(step, buffers=buffers(step)))
    return [replace(each, buffers=buffers(each)) if isinstance(each, Instruction) else each for each in changed]


def _with_each_step(steps: Sequence[Work], change: Callable[[Step], Step]) -> list[Work]:
    def changed(work: Work) -> Work:
        if isinstance(work, ParallelRegion):
            return ParallelRegion(tuple(tuple(map(change, task)) for task in work.tasks))
        return change(work) if isinstance(work, Step) else work

    return list(map(changed, steps))
