"""`OcrCrnnRecOp`"""

import math
import re
import string
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PlainValidator, PositiveInt, ValidationInfo

from opforge.errors import InputError
from opforge.steps import Model, Sample
from workers.pipelines.labels import lines_of
from workers.pipelines.registry import registry
from workers.pipelines.steps.pixels import check_size, pixels, resized, rounded_up, single_output

KEYS = ("rec_text", "rec_score")
# In a line that runs right to left, these still run left to right.
LATIN_RUN_OR_CHARACTER = re.compile(r"[a-zA-Z0-9 :*./%+-]+|.", re.S)


@dataclass(frozen=True)
class Alphabet:
    characters: list[str]
    is_right_to_left: bool


def _characters(lines: list[str]) -> list[str]:
    """Less the blanks that an editor leaves at a line's end. A line of nothing else is that character."""
    return [line.rstrip(" \t") or line[:1] for line in lines]


def _alphabet(path: str, info: ValidationInfo) -> Alphabet:
    assert info.context is not None
    return Alphabet(_characters(lines_of(info.context.require(path))), "arabic" in path)


@cache
def _own_alphabet(lines: str | None) -> Alphabet:
    """RapidOCR's ONNX files hold their dictionary. For others, PaddleCV assumes digits and small letters."""
    listed = _characters(lines.rstrip("\n").split("\n")) if lines else list(string.digits + string.ascii_lowercase)
    return Alphabet(listed, False)


@registry.step("OcrCrnnRecOp", kind="model", writes=KEYS, crops="batches")
def read_text(model: Model, image: list[np.ndarray], *, batch_size: PositiveInt = 1) -> list[dict[str, Any]]:
    """The text of each line. Lines of like shape form a batch, and are padded to the widest of it."""
    ratios = [line.shape[1] / line.shape[0] for line in image]
    order, results = sorted(range(len(image)), key=ratios.__getitem__), dict[int, dict[str, Any]]()
    shape = model.inputs[0].shape or [None]
    is_fixed = None not in shape[1:]
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        facts = {"widest_ratio": 0 if is_fixed else ratios[batch[-1]], "characters": model.metadata.get("character")}
        results |= {n: model(image[n], **facts) for n in batch}
    return [results[n] for n in range(len(image))]


@registry.preprocess("ReisizeNormImg")
def resize_line(
    sample: Sample,
    *,
    rec_image_shape: tuple[Literal[3], PositiveInt, PositiveInt] = (3, 48, 320),
    width_multiple: PositiveInt = 1,
) -> np.ndarray:
    """To the height of `rec_image_shape`, from -1 to 1, channels first, with zeros to the right."""
    image, (channels, height, width) = pixels(sample), rec_image_shape
    needed = int(height * sample.facts.get("widest_ratio", 0))
    width = width if needed <= width else rounded_up(needed, width_multiple)
    check_size(width, height)
    line = resized(image, min(math.ceil(height * (image.shape[1] / image.shape[0])), width), height)
    padded = np.zeros((channels, height, width), "float32")
    padded[:, :, : line.shape[1]] = (line.transpose(2, 0, 1).astype("float32") / 255 - 0.5) / 0.5
    sample.facts["channels_first"] = True
    return padded


@registry.postprocess("CTCLabelDecode", writes=KEYS)
def decode_text(
    outputs: list[np.ndarray],
    sample: Sample,
    *,
    character_dict_path: Annotated[Alphabet, PlainValidator(_alphabet)] | None = None,
    use_space_char: bool = True,
) -> dict[str, Any]:
    """The best class at each place, less repeats and class 0. The score is the mean of those kept."""
    alphabet = character_dict_path or _own_alphabet(sample.facts.get("characters"))
    chances = single_output(outputs, -1, (3,), "a score for each place and character")
    classes = 1 + len(alphabet.characters)
    if chances.shape[1] not in (classes, classes + use_space_char):
        problem = f"the model has {chances.shape[1]} classes, and the dictionary {len(alphabet.characters)} characters"
        advice = "set use_space_char: true" if chances.shape[1] == classes + 1 else "upload this model's own dictionary"
        raise InputError("wrong_labels", f"{problem}; {advice}")
    best = chances.argmax(axis=1)
    (kept,) = np.nonzero((best != 0) & (np.diff(best, prepend=0) != 0))
    text = "".join(alphabet.characters[each - 1] if each < classes else " " for each in best[kept])
    if alphabet.is_right_to_left:
        text = "".join(reversed(LATIN_RUN_OR_CHARACTER.findall(text)))
    return {"rec_text": text, "rec_score": float(chances[kept, best[kept]].mean()) if kept.size else 0.0}
