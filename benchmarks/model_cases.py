"""The networks of the `models` suite. Each is an ONNX file with static shapes, which all the contenders read."""

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import onnx

from benchmarks import harness
from benchmarks.classifiers import mobilenet_v2, resnet

CORPUS = Path(__file__).parents[2] / "shared" / "corpus"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "opforge-benchmarks")
MINILM = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx"
TOKENS = 128

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Network:
    name: str
    load: Callable[[], onnx.ModelProto]
    shapes: Shapes
    # A real image, to be tiled. In noise a detector finds nothing, and all its outputs would be near 0.
    image: Path | None = None

    def save(self, path: Path) -> list[np.ndarray]:
        """Write the model with these shapes fixed, as the peers are faster for it. Gives inputs for it."""
        model, random = self.load(), np.random.default_rng(0)
        weights = {each.name for each in model.graph.initializer}
        ports = [port for port in model.graph.input if port.name not in weights]
        del model.graph.input[:], model.graph.value_info[:]
        model.ir_version = min(max(model.ir_version, 4), 10)
        inputs = []
        for port in ports:
            kind, shape = port.type.tensor_type.elem_type, self.shapes[port.name]
            model.graph.input.append(onnx.helper.make_tensor_value_info(port.name, kind, shape))
            values = {"input_ids": random.integers(1000, 20000, shape), "attention_mask": np.ones(shape)}
            if self.image:
                image = np.load(self.image)
                values[port.name] = image[np.ix_(*(np.arange(n) % m for n, m in zip(shape, image.shape, strict=True)))]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
            inputs.append(values.get(port.name, random.random(shape)).astype(dtype, order="C"))
        for port in model.graph.output:
            port.type.tensor_type.ClearField("shape")
            port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        onnx.save(model, path)
        return inputs


def _downloaded(url: str) -> onnx.ModelProto:
    path = CACHE / url.removeprefix("https://").replace("/", "-")
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_bytes(httpx.get(url, follow_redirects=True, timeout=300).raise_for_status().content)
    return onnx.load(path)


def _from_paddle(case: str, shape: tuple[int, ...]) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        files = [shutil.copy(file, folder) for file in (CORPUS / "paddle" / case).glob("model.*")]
        bundle = harness.convert(list(map(Path, files)), to="onnx", inputs=[{"name": "x", "shape": shape}])
        return onnx.load(bundle / "model.onnx")


def _paddle(name: str, case: str, *shape: int) -> Network:
    return Network(name, partial(_from_paddle, case, shape), {"x": shape}, CORPUS / "paddle" / case / "input_0.npy")


def _onnx(name: str, case: str, *shape: int) -> Network:
    folder = CORPUS / "onnx" / case
    return Network(name, partial(onnx.load, folder / "model.onnx"), {"input": shape}, folder / "input_0.npy")


IMAGE: Shapes = {"x": (1, 3, 224, 224)}
RESNET_50 = Network("ResNet-50", partial(resnet, (3, 4, 6, 3), bottleneck=True), IMAGE)
NETWORKS = (
    Network("ResNet-18", partial(resnet, (2, 2, 2, 2), bottleneck=False), IMAGE),
    RESNET_50,
    Network("MobileNetV2", mobilenet_v2, IMAGE),
    _paddle("PP-OCRv4 det", "net_ppocr_v4_det", 1, 3, 640, 640),
    _paddle("PP-OCRv4 rec", "net_ppocr_v4_rec", 1, 3, 48, 320),
    _onnx("UltraFace", "net_ultraface_rfb_320", 1, 3, 240, 320),
    _onnx("YuNet", "net_yunet_dynamic", 1, 3, 640, 640),
    Network(
        "MiniLM-L6",
        partial(_downloaded, MINILM),
        dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, TOKENS)),
    ),
)
