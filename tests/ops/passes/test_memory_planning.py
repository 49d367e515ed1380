"""Buffers that are never alive together share the arena's bytes."""

import numpy as np
import pytest

from opforge.graph import ParallelRegion, Program, Step, Tensor
from ops.ir.verifier import verify_program
from ops.passes.memory_planning import plan_arena


def buffer(size):
    return Tensor("t", (size,), "uint8")


def step(*buffers):
    return Step("f", buffers, 1)


def planned(*steps, inputs=(), outputs=()):
    program = Program((), steps, inputs, outputs, 0)
    verify_program(program, arena := plan_arena(program))
    return arena


def test_a_chain_takes_the_room_of_its_largest_neighbours():
    x, a, b, c, y = map(buffer, (10**6, 640, 128, 600, 10**6))
    arena = planned(step(x, a), step(a, b), step(b, c), step(c, y), inputs=(x,), outputs=(y,))
    assert (arena.offsets, arena.size) == ({a: 0, c: 0, b: 640}, 768)


def test_a_buffer_of_one_task_is_its_threads_own():
    shared, first, second = map(buffer, (256, 100, 100))
    arena = planned(ParallelRegion(tuple((step(own), step(own, shared)) for own in (first, second))), step(shared))
    assert (arena.offsets, arena.local, arena.local_size) == ({shared: 0}, {first: 0, second: 0}, 128)


def test_tasks_that_run_side_by_side_share_no_bytes():
    a, b = buffer(64), buffer(64)
    arena = planned(step(a), ParallelRegion(((step(a),), (step(b),))), step(b))
    assert {arena.offsets[a], arena.offsets[b]} == {0, 64}


@pytest.mark.parametrize("seed", range(5))
def test_random_lives_never_share_a_byte(seed):
    random = np.random.default_rng(seed)
    buffers = list(map(buffer, random.integers(1, 1000, 30).tolist()))
    lives = dict(zip(buffers, np.sort(random.integers(20, size=(30, 2))).tolist(), strict=True))
    arena = planned(*(step(*(each for each, ends in lives.items() if time in ends)) for time in range(20)))
    for time in range(20):
        owners = np.zeros(arena.size, int)
        for each in (each for each, (first, last) in lives.items() if first <= time <= last):
            owners[arena.offsets[each] :][: each.nbytes] += 1
        assert owners.max() <= 1
