"""Load pipelines in this process, and make small models, images and videos for them."""

import io
import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
import yaml
from PIL import Image

from tests.support.building import parse_model
from workers.pipelines.given import Given
from workers.pipelines.images import read_frames
from workers.pipelines.pipeline import Pipeline
from workers.pipelines.results import write_results

# The classes are red, green and blue, and each scores its mean.
COLOURS = """colours (float[N, 3, H, W] x) => (float[N, 3] y) {
    means = GlobalAveragePool(x)
    y = Flatten(means) }"""
COLOUR_CONFIG = """\
ENV:
  cpu_threads: 1
  trt_calib_mode: False

MODEL:
  - ClassificationOp:
      name: cls
      model_path: paddlecv://models/colours/model.onnx
      batch_size: 8
      PreProcess:
        - NormalizeImage:
            scale: '1./255.'
            mean: [0, 0, 0]
            std: [1, 1, 1]
        - ToCHWImage:
      PostProcess:
        - Topk:
            topk: 2
            class_id_map_file: paddlecv://dict/labels.txt
      Inputs:
        - input.image
  - ClasOutput:
      name: vis
      Inputs: [input.fn, input.image, cls.class_ids, cls.scores, cls.label_names]
"""
# Its scores are 0.2, 0.8 and 0.4.
GREEN = (51, 204, 102)


def model_bytes(graph, **weights):
    return parse_model(graph, **weights).SerializeToString()


COLOUR_FILES = {"colours/model.onnx": model_bytes(COLOURS), "labels.txt": b"0 red\n1 green\n2 blue\n"}


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), "uint8")


def plain(colour=GREEN, height=24, width=32):
    return np.full((height, width, 3), colour, "uint8")


def saved(image, kind="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def video(frames, suffix=".mp4", codec="mp4v"):
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        writer = cv2.VideoWriter(file.name, cv2.VideoWriter.fourcc(*codec), 10, frames[0].shape[1::-1])
        for frame in frames:
            writer.write(frame[..., ::-1].copy())
        writer.release()
        return Path(file.name).read_bytes()


def on_disk(files, parent):
    """Numbered, as a worker has them."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    for number, content in enumerate(files.values()):
        (folder / str(number)).write_bytes(content)
    return folder, {name: folder / str(number) for number, name in enumerate(files)}


def load(forge, config, files=COLOUR_FILES, fetch=lambda *_: None):
    """`config` is its text or bytes, or else the list of its steps."""
    config = yaml.safe_dump({"MODEL": config}) if isinstance(config, list) else config
    folder, paths = on_disk({"": config.encode() if isinstance(config, str) else config, **files}, forge.root)
    return Pipeline(paths.pop(""), paths, forge.builder, fetch, folder)


def run_files(forge, pipeline, files, inputs=()):
    """The records, and the folder of the pictures."""
    folder, paths = on_disk(files, forge.root)
    result = folder / "out" / "result.json"
    frames = read_frames(list(paths.items()), folder, forge.builder.limits, pipeline.takes_whole_videos)
    write_results(pipeline, frames, result, Given(inputs))
    return json.loads(result.read_bytes()), result.parent


def record_of(forge, pipeline, image):
    (record,), _ = run_files(forge, pipeline, {"image.png": saved(image)})
    return record
