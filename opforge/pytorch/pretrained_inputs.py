"""The inputs of a model of transformers: their shapes, the ranges of their dimensions, and examples."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from opforge.errors import invalid
from opforge.pytorch.calls import require_known
from opforge.pytorch.pretrained import IN_PYTHON, refusal
from opforge.specs import ConvertOptions, DimRange, Limits, ModelInput

Size = int | str | None
Shapes = dict[str, list[Size]]
Ranges = dict[str, DimRange | int]

MAX_BATCH, MAX_TOKENS = 32, 512
USUAL_IMAGE_SIDE, USUAL_SAMPLES = 224, 16_000
# The sizes of the examples, where their ranges allow. Those that differ cannot be mistaken for each other.
EXAMPLE_SIZES = {"batch": 2, "tokens": 13, "decoder_tokens": 7}


def described(model: Any, folder: Path, options: ConvertOptions) -> tuple[dict[str, torch.Tensor], ConvertOptions]:
    """Example inputs, and the options with a shape for every input and a range for each of our dimensions."""
    usual = _usual_shapes(model, folder)
    require_known((entry.name for entry in options.inputs), usual, "inputs")
    shapes, examples = _with_asked(usual, options), {}
    used = {size for shape in shapes.values() for size in shape}
    dims = {name: each for name, each in _usual_ranges(model, shapes, options).items() if name in used}
    dims |= options.dims or {}
    sizes, random = dict[str, int](), torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        axes = zip(shape, usual[name], strict=True)
        concrete = [_example_size(size, EXAMPLE_SIZES.get(str(own), own), dims, sizes) for size, own in axes]
        examples[name] = _example(name, concrete, model.config, random)
    entries = {entry.name: entry for entry in options.inputs}
    entries |= {name: ModelInput(name=name) for name in shapes if name not in entries}
    inputs = [
        ModelInput(**entry.model_dump(exclude_unset=True) | {"shape": shapes[name]}) for name, entry in entries.items()
    ]
    return examples, options.model_copy(update={"inputs": inputs, "dims": dims})


def _usual_shapes(model: Any, folder: Path) -> Shapes:
    config, parameters = model.config, inspect.signature(model.forward).parameters
    shapes: Shapes
    match model.main_input_name:
        case "input_ids":
            has_types = getattr(config, "type_vocab_size", 0) > 1
            names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
            shapes = {name: ["batch", "tokens"] for name in names if name in parameters}
        case "pixel_values":
            shapes = {"pixel_values": ["batch", *_image_shape(config, folder)]}
        case "input_features" if config.model_type == "whisper":
            shapes = {"input_features": ["batch", config.num_mel_bins, 2 * config.max_source_positions]}
        case "input_values" if hasattr(config, "conv_stride"):
            shapes = {"input_values": ["batch", USUAL_SAMPLES]}
        case other:
            raise refusal(folder, f'holds a model whose input "{other}" has no shape that we know; {IN_PYTHON}')
    # DETR's decoder takes queries of its own.
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        shapes["decoder_input_ids"] = ["batch", "decoder_tokens"]
    return shapes


def _image_shape(config: Any, folder: Path) -> list[int]:
    if timm := getattr(config, "pretrained_cfg", None):
        return list(timm["input_size"])
    config, file = getattr(config, "encoder", None) or config, folder / "preprocessor_config.json"
    processor = json.loads(file.read_bytes()) if file.is_file() else {}
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    for size in (crop, processor.get("size"), getattr(config, "image_size", None), USUAL_IMAGE_SIDE):
        both = [size.get("height"), size.get("width")] if isinstance(size, dict) else size
        sides: list[Any] = list(both) if isinstance(both, list | tuple) else [both] * 2
        if all(isinstance(side, int) for side in sides):
            break
    return [getattr(config, "num_channels", 3), *sides]


def _with_asked(usual: Shapes, options: ConvertOptions) -> Shapes:
    """What a request gives one input for `batch` or `tokens` holds for the others too."""
    asked = {entry.name: entry.shape for entry in options.inputs if entry.shape is not None}
    renamed: dict[Size, Size] = {}
    for name, shape in asked.items():
        if len(shape) != len(usual[name]):
            problem = f'"{name}" has the axes {usual[name]}; give it a shape of {len(usual[name])} sizes'
            raise invalid("bad_shape", "options.inputs", problem)
        renamed |= {own: size or own for own, size in zip(usual[name], shape, strict=True) if isinstance(own, str)}
    return {
        name: [
            renamed.get(own, own) if size is None else size
            for own, size in zip(shape, asked.get(name, [None] * len(shape)), strict=True)
        ]
        for name, shape in usual.items()
    }


def _usual_ranges(model: Any, shapes: Shapes, options: ConvertOptions) -> Ranges:
    """A text model's batch is as large as the default limit on a tensor allows, up to MAX_BATCH."""
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None) or 0
    # RoBERTa's positions start after its padding token's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    positions -= 0 if (padding := getattr(table, "padding_idx", None)) is None else padding + 1
    most = min(positions, MAX_TOKENS) if positions > 0 else MAX_TOKENS
    tokens = DimRange(max=most, typical=min(most, 128))
    ranges: Ranges = {"batch": 1, "tokens": tokens, "decoder_tokens": tokens}
    if "input_ids" in shapes:
        given = ranges | (options.dims or {})
        lengths = (size if isinstance(size, int) else given.get(size or "", most) for _, size in shapes.values())
        length = max(each if isinstance(each, int) else each.max for each in lengths)
        words = config.vocab_size if model.get_output_embeddings() is not None else 0
        widest = max(words, getattr(config, "num_attention_heads", 1) * length, 4 * getattr(config, "hidden_size", 1))
        batch = min(Limits().max_tensor_bytes // max(4 * length * widest, 1), MAX_BATCH)
        ranges["batch"] = DimRange(max=batch, typical=1) if batch > 1 else 1
    return ranges


def _example_size(size: Size, wanted: Any, dims: Mapping[str, DimRange | int], chosen: dict[str, int]) -> int:
    if not isinstance(size, str):
        return int(size or wanted)
    if isinstance(given := dims.get(size, wanted), DimRange):
        whole = given.normalized()
        given = min(max(wanted // whole.step * whole.step, whole.min, whole.step), whole.max)
    return chosen.setdefault(size, given)


def _example(name: str, shape: list[int], config: Any, random: torch.Generator) -> torch.Tensor:
    if name.endswith("input_ids"):
        return torch.randint(
            config.get_text_config(decoder=name != "input_ids" or None).vocab_size, shape, generator=random
        )
    if name == "token_type_ids":
        return torch.randint(2, shape, generator=random)
    if name == "attention_mask":
        # The last row is padded, so that the sample checks the mask too.
        mask = torch.ones(shape, dtype=torch.int64)
        mask[-1, shape[1] - shape[1] // 3 :] = 0
        return mask
    return torch.randn(shape, generator=random)
