"""Bind each contender to the same preallocated buffers, and time them in turns."""

import math
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from opforge.loader import Bundle
from opforge.specs import ConvertOptions, Limits, OpInput, OpSpec
from ops.onnx_runtime import open_session
from ops.plugins import host_target, load_registry
from ops.requests import canonical_convert_options, canonical_op_spec
from workers.build import Builder

Run = Callable[[], object]
BATCH_SECONDS = 0.004

_scratch = tempfile.TemporaryDirectory()


def target() -> str:
    return os.environ.get("OPFORGE_HOST_TARGET") or host_target(load_registry())


@cache
def _builder() -> Builder:
    builder = Builder(Path(_scratch.name, "zig-cache"), Limits())
    # The only TVM code here is the benchmarks' own.
    builder.code_refusal = None
    return builder


def opforge_run(inputs: Sequence[np.ndarray], out: np.ndarray, threads: int = 1, **fields: Any) -> Run:
    """A call of the verified bundle of the spec that has these fields, through its C ABI."""
    ports = [OpInput(shape=list(array.shape), dtype=array.dtype.name) for array in inputs]
    spec = canonical_op_spec(OpSpec(inputs=ports, **fields), load_registry(), target())
    scratch = Path(tempfile.mkdtemp(dir=_scratch.name))
    _builder().compile(spec, scratch)
    return Bundle(scratch / "bundle", threads, copy=False).context.bind(inputs, [out])


def convert(files: Sequence[Path], **options: Any) -> Path:
    """The folder of the bundle made from these files, which share a folder."""
    names, scratch = [file.name for file in files], Path(tempfile.mkdtemp(dir=_scratch.name))
    canonical = canonical_convert_options(ConvertOptions.model_validate(options), names, load_registry(), target())
    verification = _builder().convert(canonical, files[0].parent, names, scratch).verification
    assert verification.status == "passed" or not canonical.verify, verification.reason
    return scratch / "bundle"


def onnxruntime_run(body: str, inputs: Sequence[np.ndarray], out: np.ndarray, threads: int = 1) -> Run:
    """A call of a graph in ONNX's text form, from the inputs `x` and `y` to the output `out`."""

    def port(name: str, array: np.ndarray) -> str:
        kind = {"float32": "float"}.get(array.dtype.name, array.dtype.name)
        return f"{kind}{list(array.shape) if array.ndim else ''} {name}"

    ports = ", ".join(map(port, "xy", inputs))
    model = onnx.parser.parse_model(
        f'<ir_version: 13, opset_import: ["" : 26]> g ({ports}) => ({port("out", out)}) {{ {body} }}'
    )
    session = open_session(model.SerializeToString(), threads)
    binding = session.io_binding()
    for name, array in zip("xy", inputs, strict=False):
        binding.bind_cpu_input(name, array)
    binding.bind_output("out", "cpu", 0, out.dtype, out.shape, out.ctypes.data)
    return partial(session.run_with_iobinding, binding)


def check_agreement(runs: Mapping[str, Run], out: np.ndarray, tolerance: float = 1e-3) -> None:
    """No contender is timed on less work than the others."""
    results = []
    for name, run in runs.items():
        out[...] = 77
        run()
        results.append(out.astype("float64"))
        np.testing.assert_allclose(results[-1], results[0], tolerance, tolerance, err_msg=name)


def _seconds(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def time_in_turns(runs: Mapping[str, Run], turns: int = 9, rest: float = 0) -> dict[str, float]:
    """Seconds a call: the median over the turns, of the best of three batches. `rest` lets spinning threads sleep."""
    calls = {name: math.ceil(BATCH_SECONDS / _seconds(run, 3)) for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(turns):
        for name, run in runs.items():
            time.sleep(rest)
            run()
            times[name].append(min(_seconds(run, calls[name]) for _ in range(3)))
    return {name: statistics.median(each) for name, each in times.items()}


@contextmanager
def sampling(sample: Callable[[], None], every_seconds: float) -> Iterator[None]:
    """Calls it again and again on another thread, while the block runs."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(every_seconds):
            sample()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def speedup(times: Mapping[str, float]) -> float:
    """Ours against the faster peer."""
    return min(seconds for name, seconds in times.items() if name != "opforge") / times["opforge"]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, *cells: str) -> None:
    print(f"\n## {title}\n")
    print_row(*cells)
    print("|" + "---|" * len(cells))


def microseconds(times: Mapping[str, float], names: Iterable[str] = ("opforge", "numpy", "onnxruntime")) -> list[str]:
    return [f"{times[name] * 1e6:.1f}" if name in times else "" for name in names]
