"""One library on a stream of mixed sizes, against the peers on the same stream and against a static library."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from benchmarks import contenders, harness
from benchmarks.model_cases import CORPUS, downloaded
from benchmarks.models import REST_SECONDS, THREADS
from opforge.loader import Bundle
from ops.onnx_runtime import open_session

Shape = tuple[int, ...]
Inputs = list[np.ndarray]
Infer = Callable[[Inputs], Sequence[np.ndarray]]
TURNS = 5


@dataclass(frozen=True)
class Case:
    """The first shape of the stream is the typical one."""

    name: str
    file: Path
    names: Sequence[str]
    named_shape: list[int | str]
    dims: dict[str, Any]
    stream: Sequence[Shape]
    inputs: Callable[[Shape], Inputs]

    def built(self, is_static: bool) -> tuple[Path, float]:
        shape, dims = (list(self.stream[0]), None) if is_static else (self.named_shape, self.dims)
        start = time.perf_counter()
        folder = harness.convert([self.file], inputs=[{"name": name, "shape": shape} for name in self.names], dims=dims)
        return folder, time.perf_counter() - start


def _tokens(shape: Shape) -> Inputs:
    return [np.random.default_rng(0).integers(1000, 20000, shape), np.ones(shape, "int64"), np.zeros(shape, "int64")]


def _tiled(case: str) -> Callable[[Shape], Inputs]:
    image = np.load(CORPUS / case / "input_0.npy")
    return lambda shape: [image[np.ix_(*(np.arange(n) % m for n, m in zip(shape, image.shape, strict=True)))].copy()]


def _cases() -> Iterator[Case]:
    texts = {"batch": {"max": 32, "typical": 1}, "tokens": {"max": 512, "typical": 128}}
    stream: Sequence[Shape] = [
        (1, 128),
        (1, 1),
        (1, 9),
        (1, 17),
        (1, 41),
        (4, 23),
        (1, 512),
        (8, 64),
        (32, 12),
        (2, 211),
    ]
    file, names = (
        downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        ("input_ids", "attention_mask", "token_type_ids"),
    )
    yield Case("MiniLM-L6", file, names, ["batch", "tokens"], texts, stream, _tokens)

    sides = {name: {"max": 1280, "step": 32, "typical": 640} for name in ("height", "width")}
    images = [(1, 3, *each) for each in ((640, 640), (96, 320), (480, 640), (960, 736), (256, 256), (352, 1280))]
    det, rec, yunet = "paddle/net_ppocr_v4_det", "paddle/net_ppocr_v4_rec", "onnx/net_yunet_dynamic"
    # The peers read our export.
    files = [harness.convert(sorted((CORPUS / each).glob("model.*")), to="onnx") / "model.onnx" for each in (det, rec)]
    yield Case("PP-OCRv4 det", files[0], ["x"], [1, 3, "height", "width"], sides, images, _tiled(det))
    lines = {"lines": {"max": 8, "typical": 1}, "width": {"max": 2048, "typical": 320}}
    stream = [(n, 3, 48, width) for n, width in ((1, 320), (1, 48), (1, 133), (6, 320), (1, 1017), (3, 571), (2, 96))]
    yield Case("PP-OCRv4 rec", files[1], ["x"], ["lines", 3, 48, "width"], lines, stream, _tiled(rec))
    yield Case(
        "YuNet", CORPUS / yunet / "model.onnx", ["input"], [1, 3, "height", "width"], sides, images, _tiled(yunet)
    )


def _loaded(case: Case, bundle: Path, threads: int) -> dict[str, Infer]:
    ours, session = Bundle(bundle, threads, copy=False), open_session(case.file, threads, log_severity_level=3)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(case.file, "CPU", settings).create_infer_request()
    return {
        "opforge": lambda inputs: ours(*inputs),
        "onnxruntime": lambda inputs: session.run(None, dict(zip(case.names, inputs, strict=True))),
        "openvino": lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple(),
    }


def _stream_seconds(runtimes: dict[str, Infer], stream: Sequence[Inputs], rest: float) -> dict[str, float]:
    """Every runtime has met each shape before it is timed, and so has its kernels and plans for it."""
    for inputs in stream:
        wanted = runtimes["onnxruntime"](inputs)
        for name, infer in runtimes.items():
            for got, want in zip(infer(inputs), wanted, strict=True):
                np.testing.assert_allclose(got, want, 1e-2, 2e-3 * max(np.abs(want).max(), 1), err_msg=name)
    times: dict[str, list[float]] = {name: [] for name in runtimes}
    for _ in range(TURNS):
        for name, infer in runtimes.items():
            time.sleep(rest)
            start = time.perf_counter()
            for inputs in stream:
                infer(inputs)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def _against_static(case: Case, dynamic: tuple[Path, float]) -> list[str]:
    builds, inputs = {"dynamic": dynamic, "static": case.built(is_static=True)}, case.inputs(case.stream[0])
    cells = []
    for threads in THREADS:
        runs = {name: contenders.opforge(folder, inputs, threads) for name, (folder, _) in builds.items()}
        times = harness.time_in_turns(runs, rest=REST_SECONDS * (threads > 1))
        cells.append(f"{times['dynamic'] / times['static']:.2f}")
    sizes = [next(folder.glob("*.so")).stat().st_size for folder, _ in builds.values()]
    return [case.name, *cells, f"{sizes[0] / sizes[1]:.2f}", f"{dynamic[1] / builds['static'][1]:.2f}"]


def main() -> None:
    columns = [c for n in THREADS for c in (f"{n} thread{'s' * (n > 1)}: opforge", "ORT", "OpenVINO", "ratio")]
    harness.print_header(f"A stream of mixed sizes on {harness.target()}, in milliseconds", "network", *columns)
    ratios, rows = [], []
    for case in _cases():
        dynamic, stream, cells = case.built(is_static=False), list(map(case.inputs, case.stream)), []
        for threads in THREADS:
            times = _stream_seconds(_loaded(case, dynamic[0], threads), stream, REST_SECONDS * (threads > 1))
            ratios.append(harness.speedup(times))
            cells += [*(f"{seconds * 1e3:.0f}" for seconds in times.values()), f"{ratios[-1]:.2f}"]
        harness.print_row(case.name, *cells)
        rows.append(_against_static(case, dynamic))
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x; the least is {min(ratios):.2f}x.")
    times_on = (f"time on {n} thread{'s' * (n > 1)}" for n in THREADS)
    harness.print_header("At the typical size, over a static library", "network", *times_on, "size", "build time")
    for row in rows:
        harness.print_row(*row)
