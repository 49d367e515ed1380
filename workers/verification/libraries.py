"""Run a native bundle through its C ABI, on this CPU or under an emulator."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from opforge.loader import Bundle, WeightsError
from opforge.manifest import Manifest
from opforge.plugin import Target
from ops.library.stock import STOCK
from workers.verification.abilities import ability
from workers.verification.buffers import Layout, Reply, guarding, output_ranks
from workers.verification.qemu import in_runner, qemu_command, runner
from workers.verification.tvm_modules import through_main
from workers.verification.verdict import NotRun, Run

# An odd count, so that the shares are uneven.
THREADS = 3
# About a minute for each run.
MAX_QEMU_FLOPS = 10**10


def emulator_of(target: Target) -> str | None:
    """The one that this machine verifies the target under."""
    return target.emulator[0] if ability(target).runs == "emulated" else None


def guarded_library(folder: Path, manifest: Manifest, target: Target, zig_cache: Path) -> AbstractContextManager[Run]:
    able = ability(target)
    if not able.runs:
        raise NotRun(able.reason)
    if able.runs == "native" and target.device == "cpu" and any(x.op == STOCK.name for x in manifest.kernels or ()):
        # Loops that a user wrote may crash, or write anywhere.
        return in_runner([runner(target, zig_cache)], folder, manifest, THREADS)
    if able.runs == "native":
        if manifest.to == "tvm":
            return through_main(folder, manifest, target, THREADS)
        return _in_this_process(folder, manifest, target)
    if target.system == "wasi":
        from workers.verification.wasm import in_wasmtime  # Few builds need its 30 MB.

        return in_wasmtime(folder, manifest)
    asked = manifest.request.get("verify")
    if (manifest.flops or 0) > MAX_QEMU_FLOPS and not (isinstance(asked, dict) and asked.get("required")):
        raise NotRun('it would take QEMU many minutes; to wait for that, send "verify": {"required": true}')
    return in_runner([*qemu_command(target), runner(target, zig_cache)], folder, manifest, THREADS)


@contextmanager
def _in_this_process(folder: Path, manifest: Manifest, target: Target) -> Iterator[Run]:
    try:
        bundle = Bundle(folder, THREADS, copy=False)
    except RuntimeError as error:
        if target.device == "cpu" or isinstance(error, WeightsError):
            raise
        # It may lack float64, or the memory.
        raise NotRun(f"the worker's {target.device} device could not load it; the job's log says why") from None
    context, count = bundle.context, len(manifest.inputs)

    def reply(status: int) -> Reply:
        return status, [context.output_shape(*each) for each in enumerate(output_ranks(manifest))]

    def run_in_place(layout: Layout, block: np.ndarray) -> Reply:
        arrays = layout.arrays(block)
        context.set_seed(0)
        return reply(context.bind(arrays[:count], arrays[count:])())

    with bundle:
        yield guarding(manifest, lambda dims: reply(context.set_dims(dims)), run_in_place, context.reset)
