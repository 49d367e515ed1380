"""Buffers that show what a library does wrong: values that it never writes, and writes that stray."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from opforge.dtypes import DType
from opforge.loader import ERRORS
from opforge.manifest import Manifest, Port
from ops.ir.storage import ALIGNMENT, aligned
from workers.verification.verdict import Run

POISON = 0x4D
GUARD_BYTES = 128


class Layout:
    """The inputs and then the outputs in one block, each aligned to its element size and no more, between guards."""

    def __init__(self, manifest: Manifest) -> None:
        self.ports, self.input_count = [*manifest.inputs, *manifest.outputs], len(manifest.inputs)
        self.ranks = [len(_shape(port)) for port in manifest.outputs]
        self.spans, self.size = list[tuple[int, int]](), GUARD_BYTES
        for port in self.ports:
            itemsize = DType(port.dtype).itemsize
            start = self.size + itemsize
            self.spans.append((start, start + math.prod(_shape(port)) * itemsize))
            self.size = aligned(self.spans[-1][1] + GUARD_BYTES)

    def arrays(self, block: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The inputs, and the outputs."""
        parts = zip(self.ports, self.spans, strict=True)
        arrays = [block[start:end].view(port.dtype).reshape(_shape(port)) for port, (start, end) in parts]
        return arrays[: self.input_count], arrays[self.input_count :]

    def results(self, block: np.ndarray, status: int, shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Of a run that gave this status and these real shapes."""
        if status:
            raise RuntimeError(f"the run failed with code {status}: {ERRORS.get(status)}")
        parts = zip(self.arrays(block)[1], shapes, strict=True)
        return [array.reshape(-1)[: math.prod(shape)].reshape(shape) for array, shape in parts]

    def guarding(self, run_in_place: Callable[[np.ndarray], list[np.ndarray]]) -> Run:
        """`run_in_place` runs a library on a block, and gives its results."""

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            raw = np.full(self.size + ALIGNMENT, POISON, "uint8")
            block = raw[-raw.ctypes.data % ALIGNMENT :][: self.size]
            for place, array in zip(self.arrays(block)[0], arrays, strict=True):
                if (array.dtype, array.shape) != (place.dtype, place.shape):
                    raise ValueError(f"an input must be {place.dtype}{place.shape}, not {array.dtype}{array.shape}")
                place[...] = array
            results = run_in_place(block)
            guards = pairwise([(0, 0), *self.spans, (self.size, self.size)])
            if not all((block[start:end] == POISON).all() for (_, start), (end, _) in guards):
                raise RuntimeError("the library wrote outside its buffers")
            return results

        return run


def _shape(port: Port) -> list[int]:
    return [extent or 0 for extent in port.shape or ()]
