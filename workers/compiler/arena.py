"""Place a program's intermediate tensors in one block, where those that are never alive together share bytes."""

from dataclasses import dataclass

import numpy as np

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

    buffers = sorted(lives, key=lambda buffer: -buffer.nbytes)
    firsts, lasts = np.array([lives[buffer] for buffer in buffers]).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(buffers)), "int64")
    for placed, buffer in enumerate(buffers):
        neighbours = np.flatnonzero((firsts[:placed] <= lasts[placed]) & (firsts[placed] <= lasts[:placed]))
        starts[placed] = _lowest_gap(starts[neighbours], ends[neighbours], buffer.nbytes)
        ends[placed] = aligned(starts[placed] + buffer.nbytes)
    return Arena(dict(zip(buffers, starts.tolist(), strict=True)), int(ends.max(initial=0)))


def _lowest_gap(starts: np.ndarray, ends: np.ndarray, size: int) -> int:
    """In NumPy, as thousands of buffers may be alive together."""
    order = np.argsort(starts, kind="stable")
    gaps = np.maximum.accumulate(np.append(0, ends[order]))
    return int(gaps[np.append(gaps[:-1] + size <= starts[order], True).argmax()])
