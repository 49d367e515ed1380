"""The error of our int8 against the float model, beside that of ONNX Runtime's quantiser, on the same real weights.

Both are calibrated on crops of some of scikit-image's photographs, and judged on crops of the others.
"""

import contextlib
import io
import logging
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openvino
from onnxruntime import GraphOptimizationLevel
from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_dynamic, quantize_static
from PIL import Image

from benchmarks import harness
from benchmarks.model_cases import CACHE, NETWORKS, Network
from opforge.loader import Bundle
from ops.onnx_runtime import open_session
from workers.exporters.isolation import RuntimeProcess
from workers.exporters.openvino_ir import EXACT

PHOTOGRAPHS = "scikit-image==0.26.0"
CALIBRATED_ON = ("astronaut.png", "coffee.png", "brick.png", "rocket.jpg", "coins.png", "retina.jpg")
JUDGED_ON = ("chelsea.png", "motorcycle_left.png", "camera.png", "grass.png", "ihc.png", "clock_motion.png")
CALIBRATION_CROPS, JUDGED_CROPS = 8, 32
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
OPENVINO_SECONDS = 60

Run = Callable[[np.ndarray], np.ndarray]


def crops(names: tuple[str, ...], count: int) -> np.ndarray:
    if not any(CACHE.glob("scikit_image-*.whl")):
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", CACHE, PHOTOGRAPHS], check=True
        )
    random, samples = np.random.default_rng(0), []
    with zipfile.ZipFile(next(CACHE.glob("scikit_image-*.whl"))) as wheel:
        for name in names:
            image = Image.open(io.BytesIO(wheel.read(f"skimage/data/{name}"))).convert("RGB")
            for _ in range(count):
                side = int(min(image.size) * random.uniform(0.5, 1))
                left, top = (int(random.integers(size - side + 1)) for size in image.size)
                pixels = np.asarray(image.resize((224, 224), box=(left, top, left + side, top + side)))
                samples.append(((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)[None])
    return np.array(samples, "float32")


def _in_onnxruntime(path: Path) -> Run:
    """As the file is written: its fused kernels saturate on some CPUs, which is no fault of its quantiser."""
    session = open_session(path, graph_optimization_level=GraphOptimizationLevel.ORT_DISABLE_ALL)
    return lambda x: session.run(None, {"x": x})[0]


def _in_openvino(folder: Path) -> Run:
    """In a process of its own, since a build cannot fork once OpenVINO has threads."""

    def load() -> Run:
        compiled = openvino.Core().compile_model(folder / "model.xml", "CPU", EXACT)
        return lambda x: compiled(x)[0]

    return RuntimeProcess(load, OPENVINO_SECONDS)


def _contenders(model: Path, calibration: np.ndarray) -> Iterator[tuple[str, Run]]:
    def ours(*files: Path) -> Run:
        bundle = Bundle(harness.convert([model, *files], precision="int8"), 1)
        return lambda x: bundle(x)[0]

    theirs = model.with_name("theirs.onnx")
    np.savez(dataset := model.with_name("dataset.npz"), input_0=calibration)
    yield "opforge", ours(dataset)
    yield (
        "opforge, 7 bits for OpenVINO",
        _in_openvino(harness.convert([model, dataset], precision="int8", to="openvino")),
    )
    for method in (CalibrationMethod.MinMax, CalibrationMethod.Entropy, CalibrationMethod.Percentile):
        reader = SimpleNamespace(get_next=iter([*({"x": x} for x in calibration), None]).__next__)
        with contextlib.redirect_stdout(io.StringIO()):
            options = {"per_channel": True, "activation_type": QuantType.QUInt8, "calibrate_method": method}
            quantize_static(model, theirs, reader, **options)
        yield f"ONNX Runtime, {method.name}", _in_onnxruntime(theirs)
    yield "opforge, no data set", ours()
    quantize_dynamic(model, theirs, weight_type=QuantType.QUInt8)
    yield "ONNX Runtime, dynamic", _in_onnxruntime(theirs)


def _rows(network: Network, calibration: np.ndarray, judged: np.ndarray) -> Iterator[tuple[str, ...]]:
    with tempfile.TemporaryDirectory() as folder:
        network.save(model := Path(folder, "model.onnx"))
        want = np.concatenate(list(map(_in_onnxruntime(model), judged)), dtype="float64")
        for name, run in _contenders(model, calibration):
            got = np.concatenate(list(map(run, judged)), dtype="float64")
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            cosine = np.vdot(got, want) / np.linalg.norm(got) / np.linalg.norm(want)
            agreement = np.mean(got.argmax(1) == want.argmax(1))
            yield network.name, name, f"{error:.2%}", f"{cosine:.5f}", f"{agreement:.1%}"


def main() -> None:
    logging.disable(logging.WARNING)  # ONNX Runtime's quantiser advises on every call.
    calibration, judged = crops(CALIBRATED_ON, CALIBRATION_CROPS), crops(JUDGED_ON, JUDGED_CROPS)
    title = f"int8 against float32, calibrated on {len(calibration)} crops and judged on {len(judged)} others"
    harness.print_header(title, "network", "quantiser", "relative error", "cosine", "same top-1")
    for row in _rows(next(each for each in NETWORKS if each.name == "ResNet-18"), calibration, judged):
        harness.print_row(*row)
