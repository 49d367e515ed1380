"""Whole networks in int8 and in bfloat16, against the fastest peer that gives the right answer."""

import contextlib
import io
import logging
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime import GraphOptimizationLevel
from onnxruntime.quantization import QuantType, quantize_static

from benchmarks import contenders, harness
from benchmarks.model_cases import CORPUS, NETWORKS, QUANTISED_MINILM, VIT
from benchmarks.models import REST_SECONDS, THREADS
from opforge.manifest import Manifest
from ops.onnx_runtime import open_session
from ops.plugins import load_registry

BY_NAME = {network.name: network for network in (*NETWORKS, VIT)}
QUANTISED = ("ResNet-18", "ResNet-50", "MobileNetV2", "PP-OCRv4 det", "YuNet", "ViT-B/16")
TFLITE = CORPUS / "tflite" / "net_mlperf_vww_int8"
# A peer whose sums saturate is further than this many times our distance from the file's own meaning.
MAX_ERROR_RATIO, LEAST_ERROR = 4, 0.01

Loaders = dict[str, Callable[[int], contenders.Infer]]


def quantise(model: Path, inputs: list[np.ndarray], name: str) -> None:
    """To QDQ by ONNX Runtime, with weights by channel. A transformer's residual stream stays in float, as is usual."""
    proto = onnx.load(model)
    if proto.opset_import[0].version < 13:
        onnx.save(onnx.version_converter.convert_version(proto, 13), model)
    feeds = iter([{proto.graph.input[0].name: inputs[0]}])
    reader, only = SimpleNamespace(get_next=lambda: next(feeds, None)), ["Conv", "Gemm", "MatMul"] * (name == VIT.name)
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()):
        quantize_static(
            model, model, reader, op_types_to_quantize=only, per_channel=True, activation_type=QuantType.QUInt8
        )


def _as_written(model: Path, inputs: list[np.ndarray]) -> list[np.ndarray]:
    session = open_session(model, graph_optimization_level=GraphOptimizationLevel.ORT_DISABLE_ALL)
    return list(session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}))


def _error(got: contenders.Infer, wanted: list[np.ndarray]) -> float:
    ours, theirs = (np.concatenate([np.ravel(x).astype("float64") for x in side]) for side in (got(), wanted))
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def library_bytes(bundle: Path) -> int:
    return (bundle / str(Manifest.model_validate_json((bundle / "manifest.json").read_bytes()).library)).stat().st_size


def _int8_cases(folder: Path) -> Iterator[tuple[str, Loaders, list[np.ndarray], str]]:
    """Each with its contenders, its right outputs, and its library's share of the float model's size."""
    for network in (*(BY_NAME[name] for name in QUANTISED), QUANTISED_MINILM):
        model = Path(tempfile.mkdtemp(dir=folder), "net.onnx")
        inputs = network.save(model)
        float_bytes = model.stat().st_size if network.name in QUANTISED else BY_NAME["MiniLM-L6"].load().ByteSize()
        if network.name in QUANTISED:
            quantise(model, inputs, network.name)
        files = {"opforge": (bundle := harness.convert([model])), "onnxruntime": model, "openvino": model}
        loaders: Loaders = {name: partial(getattr(contenders, name), file, inputs) for name, file in files.items()}
        yield network.name, loaders, _as_written(model, inputs), f"{library_bytes(bundle) / float_bytes:.2f}"
    model, inputs = TFLITE / "model.tflite", [np.load(TFLITE / "input_0.npy")]
    files = {"opforge": harness.convert([model]), "openvino": model, "litert": model}
    loaders = {name: partial(getattr(contenders, name), file, inputs) for name, file in files.items()}
    yield "MLPerf VWW, TFLite", loaders, [np.load(TFLITE / "output_0.npy")], ""


def _bfloat16_cases(folder: Path) -> Iterator[tuple[str, Loaders, list[np.ndarray], str]]:
    for name in (*QUANTISED, "MiniLM-L6"):
        model = Path(tempfile.mkdtemp(dir=folder), "net.onnx")
        inputs = BY_NAME[name].save(model)
        bundle = harness.convert([model], precision="bfloat16")
        loaders: Loaders = {
            "opforge": partial(contenders.opforge, bundle, inputs),
            "openvino": partial(contenders.openvino, model, inputs, precision="bf16"),
        }
        yield name, loaders, _as_written(model, inputs), f"{library_bytes(bundle) / model.stat().st_size:.2f}"


def _table(title: str, peers: dict[str, str], cases: Iterator[tuple[str, Loaders, list[np.ndarray], str]]) -> None:
    columns = [c for n in THREADS for c in (f"{n} thread{'s' * (n > 1)}: opforge", *peers.values(), "ratio")]
    harness.print_header(f"{title} on {harness.target()}, in milliseconds", "network", *columns, "size")
    ratios = {}
    for name, loaders, wanted, size in cases:
        cells = []
        for threads in THREADS:
            runs = {contender: load(threads) for contender, load in loaders.items()}
            errors = {contender: _error(run, wanted) for contender, run in runs.items()}
            most = max(MAX_ERROR_RATIO * errors["opforge"], LEAST_ERROR)
            # If every peer is wrong, the fastest of them counts.
            wrong = {contender for contender, error in errors.items() if error > most}
            times = harness.time_in_turns(runs, turns=9, rest=REST_SECONDS * (threads > 1))
            right = {each: seconds for each, seconds in times.items() if each not in wrong}
            ratios[f"{name} on {threads}"] = ratio = harness.speedup(right if len(right) > 1 else times)
            shown = {each: f"{seconds * 1e3:.3g}{' (wrong)' * (each in wrong)}" for each, seconds in times.items()}
            cells += [*(shown.get(each, "") for each in ("opforge", *peers)), f"{ratio:.2f}"]
        harness.print_row(name, *cells, size)
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    print(f"\nGeometric mean {mean:.2f}x; the least is {ratios[worst]:.2f}x, {worst}.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _table("int8", {"onnxruntime": "ORT", "openvino": "OpenVINO", "litert": "LiteRT"}, _int8_cases(Path(folder)))
        if {"avx512_bf16", "bf16"} & load_registry().target(harness.target()).cpu_flags:
            _table("bfloat16", {"openvino": "OpenVINO"}, _bfloat16_cases(Path(folder)))
