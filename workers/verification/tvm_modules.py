"""Run a TVM module as its users do, through `tvm_ffi`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tvm_ffi

from opforge.loader import BAD_DIMS
from opforge.manifest import Manifest
from opforge.plugin import Target
from workers.verification.buffers import Layout, Reply, guarding
from workers.verification.verdict import NotRun, Run


@contextmanager
def through_main(folder: Path, manifest: Manifest, target: Target, threads: int) -> Iterator[Run]:
    module = tvm_ffi.load_module(folder.resolve() / str(manifest.library), keep_module_alive=False)
    try:
        # It makes a new context, though an earlier check may have left the library loaded.
        module["set_threads"](threads)
    except RuntimeError:
        if target.device == "cpu":
            raise
        raise NotRun(f"the worker's {target.device} device could not load it; the job's log says why") from None

    def set_dims(dims: list[int]) -> Reply:
        try:
            return 0, list(map(list, module["output_shapes"](*dims)))
        except ValueError:
            return BAD_DIMS, []

    def run_in_place(layout: Layout, block: np.ndarray) -> Reply:
        # NumPy does not export bfloat16.
        arrays = [each.view("uint16") if each.dtype.name == "bfloat16" else each for each in layout.arrays(block)]
        module["set_seed"](0)
        shapes = module["main"](*arrays) or [each.shape for each in arrays[len(manifest.inputs) :]]
        return 0, list(map(list, shapes))

    yield guarding(manifest, set_dims, run_in_place, module["reset"])
