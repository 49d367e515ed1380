"""The networks of the `models` suite. Each is an ONNX file with static shapes, which all the contenders read."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import onnx
import safetensors.numpy

from benchmarks import harness
from benchmarks.classifiers import mobilenet_v2, resnet
from benchmarks.vision_transformer import vision_transformer

CORPUS = Path(__file__).parents[2] / "shared" / "corpus"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "opforge-benchmarks")
TORCH_PYTHON = os.environ.get("TORCH_PYTHON", sys.executable)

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


def downloaded(repository: str, file: str) -> Path:
    path = CACHE / f"{repository}-{file}".replace("/", "-")
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        reply = httpx.get(
            f"https://huggingface.co/{repository}/resolve/main/{file}", follow_redirects=True, timeout=300
        )
        path.write_bytes(reply.raise_for_status().content)
    return path


def made_with_torch(kind: str) -> Path:
    """The folder of these of `torch_files.py`."""
    folder = CACHE / kind
    if not (folder / "done.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            [TORCH_PYTHON, Path(__file__).with_name("torch_files.py"), kind, folder], check=True, stdout=sys.stderr
        )
    return folder


def _exported(case: Path, shapes: Shapes) -> onnx.ModelProto:
    outputs = [port["name"] for port in json.loads((case / "case.json").read_bytes())["outputs"]]
    inputs = [{"name": name, "shape": shape} for name, shape in shapes.items()]
    return onnx.load(
        harness.convert(sorted(case.glob("model.*")), to="onnx", inputs=inputs, outputs=outputs) / "model.onnx"
    )


def _from_corpus(name: str, case: str, **shapes: tuple[int, ...]) -> Network:
    """The publisher's ONNX file, or else our export."""
    folder = CORPUS / case
    load = partial(onnx.load, folder / "model.onnx") if case.startswith("onnx/") else partial(_exported, folder, shapes)
    return Network(name, load, shapes, folder / "input_0.npy")


def _resnet(name: str, depth: int, *shape: int) -> Network:
    weights = partial(downloaded, f"timm/resnet{depth}.a1_in1k", "model.safetensors")
    return Network(name, lambda: resnet(safetensors.numpy.load_file(weights())), {"x": shape})


def _minilm(name: str, *shape: int, stem: str = "model") -> Network:
    file = partial(downloaded, "Xenova/all-MiniLM-L6-v2", f"onnx/{stem}.onnx")
    return Network(
        name, lambda: onnx.load(file()), dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), shape)
    )


def _vit() -> onnx.ModelProto:
    return vision_transformer(
        safetensors.numpy.load_file(downloaded("google/vit-base-patch16-224", "model.safetensors"))
    )


VIT = Network("ViT-B/16", _vit, {"x": (1, 3, 224, 224)})
QUANTISED_MINILM = _minilm("MiniLM-L6, dynamic", 1, 96, stem="model_quantized")
RESNET_50 = _resnet("ResNet-50", 50, 1, 3, 224, 224)
NETWORKS = (
    _resnet("ResNet-18", 18, 1, 3, 224, 224),
    RESNET_50,
    Network("MobileNetV2", mobilenet_v2, {"x": (1, 3, 224, 224)}),
    _from_corpus("PP-OCRv4 det", "paddle/net_ppocr_v4_det", x=(1, 3, 640, 640)),
    _from_corpus("PP-OCRv4 rec", "paddle/net_ppocr_v4_rec", x=(1, 3, 48, 320)),
    _from_corpus("UltraFace", "onnx/net_ultraface_rfb_320", input=(1, 3, 240, 320)),
    _from_corpus("YuNet", "onnx/net_yunet_dynamic", input=(1, 3, 640, 640)),
    _minilm("MiniLM-L6", 1, 128),
)
OTHER_SHAPES = (
    _resnet("ResNet-18, 199x257", 18, 1, 3, 199, 257),
    Network("MobileNetV2, 3 of 131x97", mobilenet_v2, {"x": (3, 3, 131, 97)}),
    _minilm("MiniLM-L6, 3 of 37 tokens", 3, 37),
    _from_corpus("face mask SSD, NHWC", "tensorflow/net_face_mask_ssd", data_1=(1, 260, 260, 3)),
    _from_corpus("pose CPM, NHWC", "tensorflow/net_pose_cpm_mobilenetv2", image=(1, 192, 192, 3)),
)
