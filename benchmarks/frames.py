"""From an NV12 frame to a network's output: one bundle, against OpenCV followed by the faster peer."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx

from benchmarks import contenders, harness
from benchmarks.contenders import Infer
from benchmarks.model_cases import NETWORKS
from benchmarks.models import REST_SECONDS, RUNTIMES, THREADS

HEIGHT, WIDTH, SIDE = 1080, 1920, 224
MEAN, STD = (123.675, 116.28, 103.53), 58.0
STEPS = {"pixel_format": "NV12", "size": [HEIGHT, WIDTH], "resize": "linear", "mean": MEAN, "std": STD}
# OpenCV rounds the resized pixels.
TOLERANCE = 1e-2


def _after_opencv(frame: np.ndarray, planes: np.ndarray, infer: Infer) -> Sequence[np.ndarray]:
    """`planes` is the input that `infer` reads."""
    small = cv2.resize(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12), (SIDE, SIDE))
    planes[...] = cv2.dnn.blobFromImage(small, 1 / STD, mean=MEAN)
    return infer()


def main() -> None:
    network = next(each for each in NETWORKS if each.name == "ResNet-18")
    frame = np.random.default_rng(0).integers(16, 236, (HEIGHT * 3 // 2, WIDTH), "uint8")
    title = f"From a 1080p NV12 frame to {network.name}'s output on {harness.target()}, in milliseconds"
    harness.print_header(title, "threads", "opforge", "OpenCV and ORT", "OpenCV and OpenVINO", "ratio", "difference")
    with tempfile.TemporaryDirectory() as folder:
        (planes,) = network.save(model := Path(folder, "net.onnx"))
        name = onnx.load(model).graph.input[0].name
        bundle = harness.convert([model], inputs=[{"name": name, "preprocess": STEPS}])
        for threads in THREADS:
            cv2.setNumThreads(threads)
            peers = {peer: getattr(contenders, peer)(model, [planes], threads) for peer in RUNTIMES[1:]}
            runs = {"opforge": contenders.opforge(bundle, [frame[np.newaxis]], threads)}
            runs |= {peer: partial(_after_opencv, frame, planes, infer) for peer, infer in peers.items()}
            ours, *theirs = (run()[0] for run in runs.values())
            difference = max(abs(ours - each).max() / abs(each).max() for each in theirs)
            assert difference < TOLERANCE, difference
            times = harness.time_in_turns(runs, 21, rest=REST_SECONDS * (threads > 1))
            cells = (f"{times[each] * 1e3:.2f}" for each in RUNTIMES)
            harness.print_row(threads, *cells, f"{harness.speedup(times):.2f}", f"{difference:.1e}")
