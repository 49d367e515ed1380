"""x86's product of bytes adds each pair of terms in 16 bits, and saturates. This uses it only where it cannot.

Few pairs of weights can saturate at all, and those only beside two large activations. A panel has a guard: for each
pair of terms, the largest such weights of all its columns. A tile's rows meet the guard first, with the same
instruction. If that saturates, the tile takes the slower, exact step.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ops.backends.cpu.code import Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.gemm.driver import Driver, Pass, Share
from ops.backends.cpu.gemm.epilogue import Epilogue
from ops.backends.cpu.gemm.microkernels import Step, byte_pairs
from ops.backends.cpu.gemm.operands import Operands
from ops.backends.cpu.gemm.tiles import Tiling
from ops.backends.cpu.schedules.loops import ceil_div, lanes_from, power_of_two_within, serial
from ops.backends.cpu.schedules.packing import is_packable, packed
from ops.ir.dimensions import is_static
from ops.ir.nests import Nest

# The narrowest form of the instruction takes this many.
MIN_TERMS = 16
LEAST_INT16 = -(2**15)
# Two weights of one sign, times 255, fit int16 up to this sum.
MAX_SAFE_PAIR = 128


def can_be_guarded(operands: Operands) -> bool:
    product, terms = operands.product, operands.terms[-1].extent
    if not (operands.microkernel.saturating_step and is_packable(product.right)):
        return False
    # With an odd count, the last step would pair the terms otherwise.
    return is_static(product.column.extent, operands.steps, terms) and terms >= MIN_TERMS and terms % 2 == 0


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

    def _steps(self, tile: Epilogue, work: Pass) -> Iterator[Step]:
        assert self.microkernel.saturating_step is not None
        saturates = self._saturates(tile, work)
        for step, applies in ((self.microkernel.saturating_step, ~saturates), (self.microkernel.step, saturates)):
            with self.code.when(applies):
                yield step

    def _saturates(self, tile: Epilogue, work: Pass) -> Value:
        code, inner = self.code, self.operands.terms[-1]
        width = min(code.target.vector_bytes, power_of_two_within(inner.extent))
        lowest = code.register("int16", width // 2, 0)
        for window, run, first in self._strips(work, width):
            guard = self.guards.load(self.guard_start + run * inner.extent + first, width)
            at = tile.places | window | {inner.axis: lanes_from(first, width)}
            for row in range(tile.height):
                terms = Emitter(code, at | {self.product.row.axis: Place(tile.first_row).shifted(row)})
                sums = byte_pairs(terms.value(self.product.left).spread(width), guard)
                lowest.set(lowest.get().llvm("smin", sums))
        return lowest.get().equals(LEAST_INT16).any()

    def _strips(self, work: Pass, width: int) -> Iterator[tuple[Places, Value, Value]]:
        """Over this block of the sum: the outer loops' places, the number of that run of terms, and the first term."""
        code, (*outer, inner), kr = self.code, self.operands.terms, self.operands.kr
        if not outer:
            with code.loop((work.count * kr + (width - 1)) / width, is_rolled=True) as strip:
                yield {}, code.as_value(0, "int64"), (work.top * kr + strip * width).at_most(inner.extent - width)
            return
        top, end = (each / self.operands.steps_an_iteration for each in (work.top, work.top + work.count))
        with code.loop(end, top) as run, serial(code, outer[1:]) as window:
            places = window | {outer[0].axis: Place(run)}
            for loop in outer[1:]:
                run = run * loop.extent + window[loop.axis].base  # type: ignore[operator]
            with code.loop(ceil_div(inner.extent, width), is_rolled=True) as strip:
                yield places, run, (strip * width).at_most(inner.extent - width)
