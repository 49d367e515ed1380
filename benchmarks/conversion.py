"""How a conversion's time grows with the nodes, and its peak memory with the weights."""

import gc
import multiprocessing
import os
import resource
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from benchmarks import harness
from benchmarks.memory import status_bytes
from benchmarks.networks import HEAVY, LONG
from opforge.specs import ConvertOptions, Limits
from ops.requests import canonical_convert_options
from workers.build import Builder

KINDS = ("native", "onnx", "openvino")
POLL_SECONDS = 0.002


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    # Above what the child shares with its idle parent when it starts.
    peak_bytes: int
    # The same without mapped files, whose pages the system takes back when it needs them.
    anonymous_bytes: int


def _resident_bytes(pid: int) -> int:
    """With its descendants'. A child that has yet to start its own program shows its parent's memory."""
    children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    program = Path(f"/proc/{pid}/cmdline").read_bytes()
    started = (child for child in children if Path(f"/proc/{child}/cmdline").read_bytes() != program)
    return status_bytes(pid, "VmRSS") + sum(map(_resident_bytes, started))


def cost_of(work: Callable[[], object]) -> Cost:
    """In a forked child, as a worker builds. The linker's time and memory count too."""
    before, peak, anonymous = resource.getrusage(resource.RUSAGE_CHILDREN), 0, 0
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    assert child.pid
    while child.is_alive():
        with suppress(OSError):  # A process ended in between.
            peak = max(peak, status_bytes(child.pid, "VmHWM"), _resident_bytes(child.pid))
            anonymous = max(anonymous, status_bytes(child.pid, "RssAnon"))
        child.join(POLL_SECONDS)
    if child.exitcode:
        raise RuntimeError(f"the child ended with {child.exitcode}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    shared = status_bytes(os.getpid(), "RssAnon")
    return Cost(seconds, peak - shared, anonymous - shared)


def convert(builder: Builder, files: Sequence[Path], **keys: Any) -> None:
    names = [file.name for file in files]
    options = canonical_convert_options(ConvertOptions.model_validate(keys), names, builder.registry, harness.target())
    with tempfile.TemporaryDirectory() as scratch:
        verification = builder.convert(options, files[0].parent, names, Path(scratch)).verification
    assert verification.status == "passed" or not options.verify, verification.reason


def _costs(builder: Builder, make: Callable[[], onnx.ModelProto]) -> tuple[int, list[Cost]]:
    """The model's size, and the cost of each kind of output."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.onnx")
        cost_of(lambda: onnx.save(make(), path))
        return path.stat().st_size, [cost_of(partial(convert, builder, [path], to=kind)) for kind in KINDS]


def main() -> None:
    with tempfile.TemporaryDirectory() as zig_cache:
        builder = Builder(Path(zig_cache), Limits())
        builder.warm_up()
        gc.freeze()  # As a worker does.
        harness.print_header("Peak memory of a verified conversion, in model sizes", "model", "MB", *KINDS)
        for name, make in HEAVY.items():
            size, costs = _costs(builder, make)
            harness.print_row(name, round(size / 1e6), *(f"{cost.peak_bytes / size:.1f}" for cost in costs))

        harness.print_header("CPU seconds of a verified conversion", "model", "nodes", *KINDS)
        for name, (grow, few) in LONG.items():
            many = 10 * few
            short, long = ([c.cpu_seconds for c in _costs(builder, partial(grow, n))[1]] for n in (few, many))
            cells = (f"{a:.2f}, {b:.2f} ({b / a:.1f}x)" for a, b in zip(short, long, strict=True))
            harness.print_row(name, f"{few}, {many}", *cells)
