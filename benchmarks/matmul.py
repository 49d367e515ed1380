"""`batch_matmul` on one and two threads, against the faster of NumPy (OpenBLAS) and ONNX Runtime.

On AMX, also float32 as six bfloat16 products against the plain float32 kernel.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from threadpoolctl import threadpool_limits

from benchmarks import contenders, harness
from benchmarks.networks import Network
from benchmarks.op_cases import floats
from ops.backends.cpu import split_bfloat16_kernels
from ops.plugins import load_registry, why_not_runnable

# batch, rows, depth, columns, adj_y
SHAPES = (
    (1, 64, 64, 64, False),
    (1, 128, 128, 128, False),
    (1, 256, 256, 256, False),
    (1, 512, 512, 512, False),
    (1, 1024, 1024, 1024, False),
    (1, 2048, 2048, 2048, False),
    (1, 1, 1024, 1024, False),
    (1, 8, 1024, 1024, False),
    (1, 32, 768, 3072, False),
    (1, 1024, 1024, 1, False),
    (1, 1024, 1024, 8, False),
    (1, 4096, 64, 64, False),
    (1, 1024, 16, 1024, False),
    (1, 64, 4096, 64, False),
    (1, 127, 131, 137, False),
    (1, 333, 777, 555, False),
    (1, 1001, 257, 65, False),
    (3, 97, 53, 211, False),
    (64, 17, 33, 9, False),
    (8, 128, 64, 128, True),
    (1, 4, 1024, 1024, True),
    (1, 500, 500, 500, True),
)
AMX = "x86-64-v4-amx"
# rows, depth, columns
AMX_SHAPES = ((32, 768, 768), (96, 384, 1536), (256, 1536, 384), (197, 3072, 768), (1024, 1024, 1024), (3136, 64, 256))
THREADS = (1, 2)
# OpenBLAS's and ONNX Runtime's idle threads spin for about this long.
REST_SECONDS = 0.12


def measure(shape: tuple[int, int, int, int, bool], threads: int) -> dict[str, float]:
    batch, rows, depth, columns, adj_y = shape
    x, y = (
        floats(batch, rows, depth, low=-1, high=1),
        floats(batch, *((columns, depth) if adj_y else (depth, columns)), low=-1, high=1),
    )
    out = np.empty((batch, rows, columns), "float32")
    body = "t = Transpose<perm = [0, 2, 1]>(y) out = MatMul(x, t)" if adj_y else "out = MatMul(x, y)"
    runs: dict[str, harness.Run] = {
        "opforge": harness.opforge_run([x, y], out, threads, op="batch_matmul", attrs={"adj_y": adj_y}),
        "numpy": partial(np.matmul, x, y.mT if adj_y else y, out=out),
        "onnxruntime": harness.onnxruntime_run(body, [x, y], out, threads),
    }
    with threadpool_limits(threads):
        harness.check_agreement(runs, out)
        return harness.time_in_turns(runs, turns=7, rest=REST_SECONDS if threads > 1 else 0)


def measure_split(rows: int, depth: int, columns: int) -> list[str]:
    """Against constant weights. The errors are the greatest, as shares of the greatest result."""
    x, weights = floats(rows, depth, low=-1, high=1), floats(depth, columns, low=-1, high=1)
    net, exact, runs = Network(rows, depth), x.astype("float64") @ weights, {}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(net.ending_in(net.op("MatMul", "x", net.constant(weights))), model := Path(folder, "net.onnx"))
        for name, score in (("plain", 0), ("split", 100)):
            with mock.patch.object(split_bfloat16_kernels, "SCORE", score):
                runs[name] = contenders.opforge(harness.convert([model], target=AMX), [x], 1)
    times = harness.time_in_turns(runs)
    errors = (f"{np.abs(run()[0] - exact).max() / np.abs(exact).max():.1e}" for run in runs.values())
    return [*harness.microseconds(times, runs), f"{times['plain'] / times['split']:.2f}", *errors]


def print_split_table() -> None:
    title = f"float32 as six bfloat16 products on {AMX}, on one thread, in microseconds"
    harness.print_header(title, "M, K, N", "float32", "split", "ratio", "error: float32", "split")
    for shape in AMX_SHAPES:
        harness.print_row(", ".join(map(str, shape)), *measure_split(*shape))


def main() -> None:
    columns = [
        f"{threads} thread{'s' * (threads > 1)}: opforge" if name == "opforge" else name
        for threads in THREADS
        for name in ("opforge", "NumPy", "ORT", "ratio")
    ]
    harness.print_header(f"batch_matmul on {harness.target()}, in microseconds", "batch, M, K, N", *columns)
    ratios = []
    for shape in SHAPES:
        cells = []
        for threads in THREADS:
            times = measure(shape, threads)
            ratios.append(harness.speedup(times))
            cells += [*harness.microseconds(times), f"{ratios[-1]:.2f}"]
        harness.print_row(", ".join(map(str, shape[:4])) + ", adj_y" * shape[4], *cells)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x; the least is {min(ratios):.2f}x.")
    if why_not_runnable(load_registry().target(AMX)) is None:
        print_split_table()
