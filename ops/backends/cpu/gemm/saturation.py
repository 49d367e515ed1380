"""x86's product of bytes adds each pair of terms in 16 bits, and saturates. This uses it only where it cannot.

Few pairs of weights can saturate at all, and those only beside two large activations. A panel has a guard: for each
pair of terms, the largest such weights of all its columns. A tile's rows meet the guard first, with the same
instruction. Where that saturates, the tile takes the slower, exact step for that strip of terms.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from ops.backends.cpu.code import Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.gemm.driver import Driver, Pass, Share, Take
from ops.backends.cpu.gemm.epilogue import Epilogue
from ops.backends.cpu.gemm.microkernels import byte_pairs
from ops.backends.cpu.gemm.operands import Operands
from ops.backends.cpu.gemm.tiles import Tiling
from ops.backends.cpu.schedules.loops import lanes_from, power_of_two_within, serial
from ops.backends.cpu.schedules.packing import is_packable, packed
from ops.ir.dimensions import is_static
from ops.ir.nests import Nest
from ops.library.narrow_products import suits_a_guard

LEAST_INT16 = -(2**15)
# Two weights of one sign, times 255, fit int16 up to this sum.
MAX_SAFE_PAIR = 128


def can_be_guarded(operands: Operands) -> bool:
    product, terms = operands.product, operands.terms[-1].extent
    if not (operands.microkernel.saturating_step and is_packable(product.right)):
        return False
    return is_static(product.column.extent, operands.steps, terms) and suits_a_guard(terms)


def guards(tiling: Tiling, depth: int, weights: np.ndarray) -> np.ndarray:
    """By matrix, panel and term. They are negative, since int8 has no 128."""
    pairs = weights.reshape(-1, depth // 2, 2, tiling.columns)
    columns = np.add.outer(tiling.vector_starts(), np.arange(tiling.used_lanes))

    def guard(panel: np.ndarray) -> np.ndarray:
        own = pairs[..., panel.ravel()].astype("int16")
        return (-abs(own) * (abs(own.sum(2, keepdims=True)) > MAX_SAFE_PAIR)).min(-1).astype("int8")

    return np.stack(list(map(guard, np.split(columns, range(tiling.vectors, len(columns), tiling.vectors)))), 1)


class GuardedDriver(Driver):
    def __init__(self, nest: Nest, operands: Operands, vectors: int | None) -> None:
        # The tile suits the quick step. The exact one is rare, and may spill.
        operands.microkernel = replace(operands.microkernel, temporaries=2)
        super().__init__(nest, operands, vectors)
        self.depth = math.prod(int(loop.extent) for loop in operands.terms)
        loops = [*self.product.batch, *operands.terms, self.product.column]
        self.guards = self.code.memory(packed(self.product.right, loops, partial(guards, self.tiling, self.depth)))

    def _panel(self, places: Places, batch: Value, panel: Value, vectors: int, share: Share) -> None:
        self.guard_start = (batch * self.tiling.panels + panel) * self.depth
        super()._panel(places, batch, panel, vectors, share)

    def _each_step(self, tile: Epilogue, work: Pass, take: Take) -> None:
        code, kernel, terms, steps = self.code, self.microkernel, self.operands.terms[-1], self.product.depth[-1]
        assert kernel.saturating_step is not None
        width = min(code.target.vector_bytes, power_of_two_within(terms.extent))
        strip = width // kernel.kr
        is_ragged = terms.extent % width or self.block_steps % strip
        for window, run, top, end in self._runs(work):
            with code.loop((end - top + (strip - 1)) / strip, is_rolled=True) as number:
                first = top + number * strip
                # The guard of a short last strip moves back to end with the terms.
                term = (first * kernel.kr).at_most(terms.extent - width) if is_ragged else first * kernel.kr
                guard = self.guards.load(self.guard_start + run * terms.extent + term, width)
                saturates = self._saturates(tile, window | {terms.axis: lanes_from(term, width)}, guard)
                count = (end - first).at_most(strip) if is_ragged else strip
                for step, applies in ((kernel.saturating_step, ~saturates), (kernel.step, saturates)):
                    with code.when(applies), code.loop(count, is_rolled=True) as offset:
                        at = first + offset
                        take(step, window | {steps.axis: Place(at)}, run * steps.extent + at - work.top)

    def _runs(self, work: Pass) -> Iterator[tuple[Places, Value, Value, Value]]:
        """Of the innermost loop, in this block: the outer loops' places, its number, its first step and its end."""
        code, (*outer, inner) = self.code, self.product.depth
        zero = code.as_value(0, "int64")
        if not outer:
            yield {}, zero, work.top, work.top + work.count
            return
        top, end = (each / self.operands.steps_an_iteration for each in (work.top, work.top + work.count))
        with code.loop(end, top) as run, serial(code, outer[1:]) as window:
            places = window | {outer[0].axis: Place(run)}
            for loop in outer[1:]:
                run = run * loop.extent + window[loop.axis].base  # type: ignore[operator]
            yield places, run, zero, code.as_value(inner.extent, "int64")

    def _saturates(self, tile: Epilogue, terms: Places, guard: Value) -> Value:
        def guarded(row: int) -> Value:
            at = tile.places | terms | {self.product.row.axis: Place(tile.first_row).shifted(row)}
            return byte_pairs(Emitter(self.code, at).value(self.product.left).spread(guard.lanes), guard)

        return reduce(lambda a, b: a.llvm("smin", b), map(guarded, range(tile.height))).equals(LEAST_INT16).any()
