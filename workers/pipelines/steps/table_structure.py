"""`PPStructureTableStructureOp`: a model such as SLANet spells a table in HTML's tokens, with a box for each cell."""

import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import PositiveInt

from opforge.errors import InputError
from opforge.steps import Model, Sample, from_upload
from workers.pipelines.labels import lines_of
from workers.pipelines.registry import registry
from workers.pipelines.steps.pixels import Sides, check_size, pixels, resized

KEYS = ("structures", "dt_bboxes", "scores")
CELL_STARTS = ("<td>", "<td", "<td></td>")
SPAN = re.compile(r' (?:col|row)span="[0-9]{1,3}"')
GROUPING = re.compile(r"</?(?:thead|tbody|tr)>")
# Two corners, or four.
BOX_SIZES = (4, 8)


def is_token(text: Any) -> bool:
    if not isinstance(text, str):
        return False
    return text in (*CELL_STARTS, ">", "</td>") or bool(SPAN.fullmatch(text) or GROUPING.fullmatch(text))


def _tokens(path: Path) -> list[str]:
    tokens = [line.rstrip() for line in lines_of(path)]
    for number, token in enumerate(tokens, 1):
        if not is_token(token):
            examples = '"<tr>", "<td>" or \' colspan="2"\''
            raise ValueError(f"line {number} is not a table's token, such as {examples}; upload the model's dictionary")
    return tokens


@registry.step("PPStructureTableStructureOp", kind="model", writes=KEYS)
def find_cells(model: Model, image: np.ndarray) -> dict[str, Any]:
    """The tokens of a table's HTML, and the box of each cell."""
    return model(image)


@registry.preprocess("ResizeTableImage")
def resize_table(sample: Sample, *, max_len: PositiveInt) -> np.ndarray:
    """To a long side."""
    image = pixels(sample)
    height, width = (max(int(side * (max_len / max(image.shape[:2]))), 1) for side in image.shape[:2])
    return resized(image, width, height)


@registry.preprocess("PaddingTableImage")
def pad_table(sample: Sample, *, size: Sides) -> np.ndarray:
    """Zeros below and to the right, up to [height, width]."""
    image = pixels(sample)
    check_size(*size[::-1])
    below, right = np.subtract(size, image.shape[:2])
    if min(below, right) < 0:
        problem = f"the image has {image.shape[1]}x{image.shape[0]} pixels, more than {size[1]}x{size[0]}"
        raise InputError("bad_config", f"{problem}; put a ResizeTableImage with a max_len that fits before this entry")
    return np.pad(image.astype("float32"), [(0, below), (0, right), (0, 0)])


@registry.postprocess("TableLabelDecode", writes=KEYS)
def decode_table(
    outputs: list[np.ndarray],
    sample: Sample,
    *,
    character_dict_path: Annotated[list[str], from_upload(_tokens)],
    merge_no_span_structure: bool = False,
) -> dict[str, Any]:
    """The best token at each place, up to the last class, which ends the table. The score is their mean."""
    tokens = character_dict_path
    if merge_no_span_structure:
        tokens = [each for each in tokens if each != "<td>"] + ["<td></td>"] * ("<td></td>" not in tokens)
    boxes, chances = _boxes_and_chances(outputs)
    end = len(tokens) + 1
    if chances.shape[1] != end + 1:
        problem = f"the model has {chances.shape[1]} classes, and the dictionary gives {end + 1}"
        raise InputError("wrong_labels", f"{problem}; upload this model's own, and check merge_no_span_structure")
    best = chances.argmax(axis=1)
    (ends,) = np.nonzero(best[1:] == end)
    if not ends.size:
        problem = f"the table does not end within the model's {len(best)} tokens, so cells would be lost"
        raise InputError("bad_image", f"{problem}; send it in parts with fewer rows")
    kept = [place for place in range(ends[0] + 1) if 0 < best[place] < end]
    structures = [tokens[best[place] - 1] for place in kept]
    cells = boxes[[place for place, token in zip(kept, structures, strict=True) if token in CELL_STARTS]]
    sides = np.tile(sample.original.shape[1::-1], boxes.shape[1] // 2)
    score = float(chances[kept, best[kept]].mean()) if kept else 0.0
    return {"structures": structures, "dt_bboxes": cells * sides, "scores": score}


def _boxes_and_chances(outputs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Exporters differ in which comes first."""
    if len(outputs) > 1 and outputs[0].ndim == outputs[1].ndim == 3 and outputs[0].shape[1] == outputs[1].shape[1]:
        for boxes, chances in (outputs[:2], outputs[1::-1]):
            if boxes.shape[2] in BOX_SIZES:
                return boxes[0], chances[0]
    problem = f"the model gives the shapes {[list(each.shape) for each in outputs]}"
    raise InputError("wrong_model", f"{problem}, and not a box and scores for each token; check this step's model_path")
