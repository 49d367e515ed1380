"""Place a program's intermediate tensors in one block, where those that are never alive together share bytes."""

from dataclasses import dataclass

from opforge.graph import Program, Tensor

ALIGNMENT = 64


@dataclass(frozen=True)
class Arena:
    offsets: dict[Tensor, int]
    size: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_arena(program: Program) -> Arena:
    """Largest first, each at the lowest offset that is free for its whole life."""
    callers = {*program.inputs, *program.outputs}
    lives: dict[Tensor, tuple[int, int]] = {}
    for number, step in enumerate(program.steps):
        for buffer in step.buffers:
            if buffer.value is None and buffer not in callers:
                lives[buffer] = (lives.get(buffer, (number,))[0], number)
    # The caller reads these after the run.
    for real_shape in filter(None, (output.real_shape for output in program.outputs)):
        lives[real_shape] = (lives[real_shape][0], len(program.steps))

    offsets: dict[Tensor, int] = {}
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        first, last = lives[buffer]
        neighbours = (other for other in offsets if lives[other][0] <= last and first <= lives[other][1])
        offset = 0
        for other in sorted(neighbours, key=offsets.__getitem__):
            if offset + buffer.nbytes <= offsets[other]:
                break
            offset = max(offset, aligned(offsets[other] + other.nbytes))
        offsets[buffer] = offset
    return Arena(offsets, max((aligned(offset + buffer.nbytes) for buffer, offset in offsets.items()), default=0))
