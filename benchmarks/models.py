"""Whole networks in float32, against the faster of ONNX Runtime and OpenVINO."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import contenders, harness
from benchmarks.model_cases import NETWORKS, OTHER_SHAPES, RESNET_50, Network
from ops.plugins import host_target, load_registry

RUNTIMES = ("opforge", "onnxruntime", "openvino")
THREADS = (1, 2)
# Longer than any runtime's threads spin after a call.
REST_SECONDS = 0.15
STOCK_TVM = """
import sys, time, onnx, tvm
from tvm.relax.frontend.onnx import from_onnx
start = time.perf_counter()
target = tvm.target.Target({"kind": "llvm", "mcpu": sys.argv[2]})
tvm.compile(from_onnx(onnx.load(sys.argv[1])), target=target).export_library(sys.argv[1] + ".so")
print(time.perf_counter() - start)
"""


def _python(*arguments: object) -> list[float]:
    done = subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True)
    return list(map(float, done.stdout.split()))


def _is_held_to_avx2() -> bool:
    """Whether the build leaves AVX-512 unused. OpenVINO can be told to do so too, and ONNX Runtime cannot."""
    return harness.target() == "x86-64-v3" and host_target(load_registry()).startswith("x86-64-v4")


def measure(files: dict[str, Path], inputs: list[np.ndarray], threads: int, turns: int = 9) -> dict[str, float]:
    runs = {name: getattr(contenders, name)(files[name], inputs, threads) for name in RUNTIMES}
    wanted = runs["onnxruntime"]()
    for name, run in runs.items():
        for got, want in zip(run(), wanted, strict=True):
            np.testing.assert_allclose(got, want, 1e-3, 1e-3 * np.abs(want).max(), err_msg=name)
    if _is_held_to_avx2():
        del runs["onnxruntime"]
    return harness.time_in_turns(runs, turns, rest=REST_SECONDS * (threads > 1))


def _start_up(files: dict[str, Path], inputs: Path) -> list[str]:
    """Medians of three fresh processes."""
    seconds, peaks = zip(
        *(
            np.median([_python("-m", "benchmarks.first_result", name, files[name], inputs) for _ in range(3)], 0)
            for name in RUNTIMES[:2]
        ),
        strict=True,
    )
    return [*(f"{each * 1e3:.0f}" for each in seconds), *(f"{each / 1e6:.0f}" for each in peaks)]


def speed_table(
    title: str, networks: Sequence[Network], folder: Path, turns: int = 9
) -> dict[str, tuple[dict[str, Path], Path]]:
    """Gives each network's file for each runtime, and its saved inputs."""
    columns = [c for n in THREADS for c in (f"{n} thread{'s' * (n > 1)}: opforge", "ORT", "OpenVINO", "ratio")]
    harness.print_header(f"{title} on {harness.target()}, in milliseconds", "network", *columns)
    ratios, built = {}, {}
    for network in networks:
        model, cells = Path(tempfile.mkdtemp(dir=folder), "net.onnx"), []
        inputs = network.save(model)
        np.savez(model.with_suffix(".npz"), *inputs)
        files = dict.fromkeys(RUNTIMES, model) | {"opforge": harness.convert([model])}
        built[network.name] = files, model.with_suffix(".npz")
        for threads in THREADS:
            times = measure(files, inputs, threads, turns)
            ratios[f"{network.name} on {threads}"] = ratio = harness.speedup(times)
            cells += [*(f"{times[name] * 1e3:.2f}" if name in times else "" for name in RUNTIMES), f"{ratio:.2f}"]
        harness.print_row(network.name, *cells)
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    print(f"\nGeometric mean {mean:.2f}x; the least is {ratios[worst]:.2f}x, {worst}.")
    return built


def _conversion_table(model: Path) -> None:
    harness.print_header("An uncached conversion, in seconds", "network", "opforge, verified", "stock TVM", "share")
    start = time.perf_counter()
    harness.convert([model])
    ours, (stock,) = time.perf_counter() - start, _python("-c", STOCK_TVM, model, harness.target())
    harness.print_row(RESNET_50.name, f"{ours:.1f}", f"{stock:.1f}", f"{ours / stock:.2f}")


def main() -> None:
    if _is_held_to_avx2():
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    with tempfile.TemporaryDirectory() as folder:
        built = speed_table("Networks", NETWORKS, Path(folder))
        if _is_held_to_avx2():
            return
        speed_table("Other shapes", OTHER_SHAPES, Path(folder))
        columns = ["load to first result, ms: opforge", "ORT", "peak memory, MB: opforge", "ORT"]
        harness.print_header("Starting and memory, on one thread", "network", *columns)
        for name, (files, inputs) in built.items():
            harness.print_row(name, *_start_up(files, inputs))
        _conversion_table(built[RESNET_50.name][0]["onnxruntime"])
