"""Buffers that show what a library does wrong: values that it never writes, and writes that stray."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from opforge.dtypes import DType
from opforge.loader import ERRORS, dims_of
from opforge.manifest import Manifest
from ops.ir.storage import ALIGNMENT, aligned
from workers.verification.verdict import Reset, Run

POISON = 0x4D
GUARD_BYTES = 128
# The status of a call, and the outputs' shapes after it.
Reply = tuple[int, list[list[int]]]


class Layout:
    """The inputs and then the outputs in one block, each aligned to its element size and no more, between guards."""

    def __init__(self, dtypes: Sequence[str], shapes: Sequence[Sequence[int]]) -> None:
        self._ports = list(zip(dtypes, shapes, strict=True))
        self.spans, self.size = list[tuple[int, int]](), GUARD_BYTES
        for dtype, shape in self._ports:
            itemsize = DType(dtype).itemsize
            start = self.size + itemsize
            self.spans.append((start, start + math.prod(shape) * itemsize))
            self.size = aligned(self.spans[-1][1] + GUARD_BYTES)

    def arrays(self, block: np.ndarray) -> list[np.ndarray]:
        parts = zip(self._ports, self.spans, strict=True)
        return [block[start:end].view(dtype).reshape(shape) for (dtype, shape), (start, end) in parts]


def output_ranks(manifest: Manifest) -> list[int]:
    return [len(port.shape or ()) for port in manifest.outputs]


def _shapes(reply: Reply) -> list[list[int]]:
    if status := reply[0]:
        raise RuntimeError(f"the run failed with code {status}: {ERRORS.get(status)}")
    return reply[1]


def guarding(
    manifest: Manifest,
    set_dims: Callable[[list[int]], Reply],
    run_in_place: Callable[[Layout, np.ndarray], Reply],
    reset: Callable[[], object],
) -> Run:
    """`run_in_place` runs a library on a block. Its buffers are only as large as the dimensions need."""
    described, dtypes = (
        manifest.model_dump(include={"inputs", "dims"}),
        [x.dtype for x in manifest.inputs + manifest.outputs],
    )

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if isinstance(arrays, Reset):
            reset()
            return []
        for port, array in zip(manifest.inputs, arrays, strict=True):
            sizes = zip(array.shape, port.shape or (), port.axes or [None] * array.ndim, strict=False)
            fits = array.ndim == len(port.shape or ()) and all(name or own == size for own, size, name in sizes)
            if array.dtype != np.dtype(port.dtype) or not fits:
                raise ValueError(f"an input must be {port.dtype}{port.shape}, not {array.dtype}{list(array.shape)}")
        shapes = [array.shape for array in arrays]
        dims = list(dims_of(described, shapes).values())
        layout = Layout(dtypes, [*shapes, *_shapes(set_dims(dims))])
        _require_refusals(manifest, dims, set_dims)
        raw = np.full(layout.size + ALIGNMENT, POISON, "uint8")
        block = raw[-raw.ctypes.data % ALIGNMENT :][: layout.size]
        places = layout.arrays(block)
        for place, array in zip(places, arrays, strict=False):
            place[...] = array
        parts = zip(places[len(arrays) :], _shapes(run_in_place(layout, block)), strict=True)
        guards = pairwise([(0, 0), *layout.spans, (layout.size, layout.size)])
        if not all((block[start:end] == POISON).all() for (_, start), (end, _) in guards):
            raise RuntimeError("the library wrote outside its buffers")
        return [array.reshape(-1)[: math.prod(shape)].reshape(shape) for array, shape in parts]

    return run


def _require_refusals(manifest: Manifest, dims: list[int], set_dims: Callable[[list[int]], Reply]) -> None:
    """The run that follows shows that the sizes from before still hold."""
    for at, each in enumerate(manifest.dims or ()):
        for size in (each.min - each.step, each.max + each.step, *[each.max - 1] * (each.step > 1)):
            if not set_dims([*dims[:at], size, *dims[at + 1 :]])[0]:
                raise RuntimeError(f"the library takes {size} for {each.name}, which is outside its range")
