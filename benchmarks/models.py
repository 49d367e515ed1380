"""Whole networks in float32, against the faster of ONNX Runtime and OpenVINO."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import contenders, harness
from benchmarks.model_cases import NETWORKS, RESNET_50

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


def measure(files: dict[str, Path], inputs: list[np.ndarray], threads: int) -> dict[str, float]:
    runs = {name: getattr(contenders, name)(files[name], inputs, threads) for name in RUNTIMES}
    wanted = runs["onnxruntime"]()
    for name, run in runs.items():
        for got, want in zip(run(), wanted, strict=True):
            np.testing.assert_allclose(got, want, 1e-3, 1e-3 * np.abs(want).max(), err_msg=name)
    return harness.time_in_turns(runs, turns=9, rest=REST_SECONDS * (threads > 1))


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


def main() -> None:
    columns = [c for n in THREADS for c in (f"{n} thread{'s' * (n > 1)}: opforge", "ORT", "OpenVINO", "ratio")]
    harness.print_header(f"Networks on {harness.target()}, in milliseconds", "network", *columns)
    ratios, start_ups = {}, []
    with tempfile.TemporaryDirectory() as folder:
        model, saved_inputs = Path(folder, "net.onnx"), Path(folder, "inputs.npz")
        for network in NETWORKS:
            inputs, cells = network.save(model), []
            np.savez(saved_inputs, *inputs)
            files = dict.fromkeys(RUNTIMES, model) | {"opforge": harness.convert([model])}
            for threads in THREADS:
                times = measure(files, inputs, threads)
                ratios[f"{network.name} on {threads}"] = ratio = harness.speedup(times)
                cells += [*(f"{times[name] * 1e3:.2f}" for name in RUNTIMES), f"{ratio:.2f}"]
            harness.print_row(network.name, *cells)
            start_ups.append([network.name, *_start_up(files, saved_inputs)])
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
        print(f"\nGeometric mean {mean:.2f}x; the least is {ratios[worst]:.2f}x, {worst}.")

        columns = ["load to first result, ms: opforge", "ORT", "peak memory, MB: opforge", "ORT"]
        harness.print_header("Starting and memory, on one thread", "network", *columns)
        for row in start_ups:
            harness.print_row(*row)

        harness.print_header("An uncached conversion, in seconds", "network", "opforge, verified", "stock TVM", "share")
        RESNET_50.save(model)
        start = time.perf_counter()
        harness.convert([model])
        ours, (stock,) = time.perf_counter() - start, _python("-c", STOCK_TVM, model, harness.target())
        harness.print_row(RESNET_50.name, f"{ours:.1f}", f"{stock:.1f}", f"{ours / stock:.2f}")
