"""The `PreProcess` of `PPStructureKieSerOp`: a page's lines as the tokens and boxes that LayoutXLM reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PlainValidator, ValidationInfo

from opforge.errors import InputError
from opforge.steps import Model, Sample, from_upload
from workers.pipelines.labels import lines_of
from workers.pipelines.registry import registry
from workers.pipelines.steps.pixels import Sides, pixels, resized
from workers.pipelines.steps.text_lines import bounds_of_lines

STEP = "PPStructureKieSerOp"
TENSORS = ("input_ids", "bbox", "attention_mask", "token_type_ids", "image")
Kept = Literal[
    "input_ids",
    "bbox",
    "attention_mask",
    "token_type_ids",
    "image",
    "labels",
    "segment_offset_id",
    "ocr_info",
    "entities",
]
Length = Annotated[int, Field(ge=1, le=2**16)]
# Boxes are in thousandths of the page.
GRID = 1000
# Lines whose tops are nearer than this, in pixels, are one row.
ROW_REACH = 20
NO_CLASS = "O"


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    pad_id: int

    def ids_of(self, text: str) -> list[int]:
        """Whole and bare, whatever the file says of padding and truncation."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None).ids)


@dataclass(frozen=True)
class Line:
    outline: Any
    text: str
    ids: list[int]
    box: np.ndarray


@dataclass(frozen=True)
class Chunk:
    """What a model reads at once. `spans` has the first token of each line, and the one after its last."""

    tensors: dict[str, np.ndarray]
    spans: list[tuple[int, int]]


def _classes(path: Path) -> list[str]:
    names = (line.strip().upper() for line in lines_of(path))
    return [name for name in names if name not in ("", "OTHER", "OTHERS", "IGNORE")]


def _vocabulary(path: str, info: ValidationInfo) -> Vocabulary:
    from tokenizers import Tokenizer

    assert info.context is not None
    if not (upload := info.context.find(path)):
        problem = f'no upload is named "{path}", and no tokenizer is downloaded'
        advice = "upload the model's own, in Hugging Face's format (for LayoutXLM, that of xlm-roberta-base)"
        raise InputError("missing_file", f"{problem}; {advice}", {"path": path})
    try:
        tokenizer = Tokenizer.from_file(upload).compile()
    except ValueError:
        raise ValueError("the file is no tokenizer; upload a tokenizer.json in Hugging Face's format") from None
    pads = map(tokenizer.token_to_id, ("<pad>", "[PAD]"))
    if (pad_id := next((each for each in pads if each is not None), None)) is None:
        raise ValueError("the tokenizer has no <pad> or [PAD] token; upload the model's own")
    return Vocabulary(tokenizer, pad_id)


Classes = Annotated[list[str], from_upload(_classes)]


@registry.preprocess("VQATokenLabelEncode", step=STEP, needs=["tokenizers"])
def encode_lines(
    sample: Sample,
    *,
    tokenizer_path: Annotated[Any, PlainValidator(_vocabulary), Field(validate_default=True)] = "tokenizer.json",
    order_method: Literal["tb-yx"] | None = None,
    class_path: Classes | None = None,
    algorithm: Literal["LayoutXLM", "LayoutLM", "LayoutLMv2"] = "LayoutXLM",
    contains_re: bool = False,
    add_special_ids: Literal[False] = False,
    use_textline_bbox_info: Literal[True] = True,
    infer_mode: Literal[True] = True,
) -> np.ndarray:
    """The tokens of each line, by an uploaded `tokenizer.json`, each with its line's box."""
    outlines, texts = sample.facts.get("dt_polys", []), sample.facts.get("rec_text", [])
    bounds = bounds_of_lines(outlines, texts).astype("int64")
    boxes = (bounds * GRID // np.tile(sample.original.shape[1::-1], 2)).clip(0, GRID)
    sample.facts["pad_id"] = tokenizer_path.pad_id
    sample.facts["lines"] = [
        Line(outlines[n], texts[n], tokenizer_path.ids_of(texts[n]), boxes[n])
        for n in (_by_rows(bounds) if order_method else range(len(texts)))
    ]
    return sample.image


def _by_rows(bounds: np.ndarray) -> list[int]:
    """Downwards, and to the right within a row. The highest line stays first, as it did when the models learned."""
    lefts, tops = bounds[:, 0], bounds[:, 1]
    order: list[int] = []
    for line in np.lexsort((lefts, tops)).tolist():
        place = len(order)
        while place > 1 and tops[line] - tops[order[place - 1]] < ROW_REACH and lefts[line] < lefts[order[place - 1]]:
            place -= 1
        order.insert(place, line)
    return order


@registry.preprocess("VQATokenPad", step=STEP)
@registry.preprocess("VQASerTokenChunk", step=STEP)
def limit_tokens(
    sample: Sample,
    *,
    max_seq_len: Length = 512,
    pad_to_max_seq_len: bool = True,
    return_attention_mask: Literal[True] = True,
    return_token_type_ids: Literal[True] = True,
    infer_mode: Literal[True] = True,
) -> np.ndarray:
    """The model reads this many tokens at once. A shorter page is padded, and a longer one is split between lines."""
    sample.facts["max_seq_len"] = min(max_seq_len, sample.facts.get("max_seq_len", max_seq_len))
    return sample.image


@registry.preprocess("Resize", step=STEP)
def resize_page(sample: Sample, *, size: Sides = (640, 640)) -> np.ndarray:
    """To [height, width]."""
    return resized(pixels(sample), size[1], size[0])


@registry.preprocess("KeepKeys", step=STEP)
def order_tensors(sample: Sample, *, keep_keys: list[Kept]) -> np.ndarray:
    """The order of the model's inputs, unless it names them as these keys."""
    sample.facts["tensors"] = [key for key in keep_keys if key in TENSORS]
    return sample.image


def chunks_of(sample: Sample, has_image: bool) -> Iterator[tuple[list[Line], Chunk]]:
    if not {"lines", "max_seq_len"} <= sample.facts.keys():
        raise InputError("bad_config", "PreProcess makes no tokens; start it with VQATokenLabelEncode and VQATokenPad")
    length = sample.facts["max_seq_len"]
    names = [name for name in sample.facts.get("tensors", TENSORS) if has_image or name != "image"]
    for lines in _split(sample.facts["lines"], length):
        ids, boxes = np.full(length, sample.facts["pad_id"], "int64"), np.zeros((length, 4), "int64")
        spans, end = [], 0
        for line in lines:
            start, end = end, min(end + len(line.ids), length)
            ids[start:end], boxes[start:end] = line.ids[: end - start], line.box
            spans.append((start, end))
        mask = (np.arange(length) < end).astype("int64")
        tensors = dict(zip(TENSORS, (ids, boxes, mask, np.zeros_like(ids), sample.image), strict=True))
        yield lines, Chunk({name: tensors[name] for name in names}, spans)


def _split(lines: Sequence[Line], length: int) -> list[list[Line]]:
    groups: list[list[Line]] = []
    used = 0
    for line in lines:
        if not groups or (used and line.ids and used + len(line.ids) > length):
            groups.append([])
            used = 0
        groups[-1].append(line)
        used += len(line.ids)
    return groups


def infer_on(model: Model, tensors: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """By name where the model's inputs have these names, and else in order, since Paddle's are numbered."""
    names = ["image" if port.name == "pixel_values" else port.name for port in model.inputs]
    if set(names) <= tensors.keys():
        return model.infer(*(tensors[name] for name in names))
    if len(names) != len(tensors):
        problem = f"the model takes {', '.join(names)}, and the step has {', '.join(tensors)}"
        raise InputError("wrong_model", f"{problem}; check this step's model_path and use_visual_backbone")
    return model.infer(*tensors.values())
