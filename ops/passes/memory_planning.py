"""Place a program's intermediate tensors in one block, where those that are never alive together share bytes."""

from collections import defaultdict

import numpy as np

from opforge.graph import TASK, Program, Tensor
from ops.ir.dimensions import most
from ops.ir.storage import Arena, aligned

# When each buffer is first and last used.
Lives = dict[Tensor, tuple[int, int]]


def plan_arena(program: Program) -> Arena:
    elsewhere = {TASK, *program.inputs, *program.outputs, *(driver.state for driver in program.drivers)}
    # For each buffer: the region, the task and the step of each use.
    uses: defaultdict[Tensor, list[tuple[int, int, int]]] = defaultdict(list)
    regions = program.regions
    for number in range(len(regions)):
        for task, steps in enumerate(program.tasks_at(number)):
            for position, step in enumerate(steps):
                for buffer in (each for each in step.buffers if each.value is None and each not in elsewhere):
                    uses[buffer].append((number, task, position))
    # The caller reads these after the run.
    for real_shape in filter(None, (output.real_shape for output in program.outputs)):
        uses[real_shape].append((len(regions), 0, 0))

    shared: Lives = {}
    by_task: defaultdict[tuple[int, int], Lives] = defaultdict(dict)
    for buffer, places in uses.items():
        first, last = places[0], places[-1]
        if first[:2] == last[:2] and regions[first[0]].is_parallel:
            by_task[first[:2]][buffer] = (first[2], last[2])
        else:
            shared[buffer] = (first[0], last[0])
    # What enters or leaves a loop must last through all its passes. An inner loop ends first.
    for top, end in (
        (at + 1 + each.operand, at)
        for at, each in program.instructions.items()
        if each.action == "jump" and each.operand < 0
    ):
        for buffer, (born, dies) in shared.items():
            if born < top <= dies or born <= end < dies:
                shared[buffer] = (min(born, top), max(dies, end))
    local = {buffer: offset for lives in by_task.values() for buffer, offset in _place(lives).items()}
    return Arena(_place(shared), local, shared)


def _place(lives: Lives) -> dict[Tensor, int]:
    """Largest first, each at the lowest offset that is free for its whole life."""
    buffers = sorted(lives, key=lambda buffer: -most(buffer.nbytes))
    firsts, lasts = np.array([lives[buffer] for buffer in buffers]).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(buffers)), "int64")
    for placed, buffer in enumerate(buffers):
        neighbours = np.flatnonzero((firsts[:placed] <= lasts[placed]) & (firsts[placed] <= lasts[:placed]))
        starts[placed] = _lowest_gap(starts[neighbours], ends[neighbours], most(buffer.nbytes))
        ends[placed] = aligned(starts[placed] + most(buffer.nbytes))
    return dict(zip(buffers, starts.tolist(), strict=True))


def _lowest_gap(starts: np.ndarray, ends: np.ndarray, size: int) -> int:
    """In NumPy, as thousands of buffers may be alive together."""
    order = np.argsort(starts, kind="stable")
    gaps = np.maximum.accumulate(np.append(0, ends[order]))
    return int(gaps[np.append(gaps[:-1] + size <= starts[order], True).argmax()])
