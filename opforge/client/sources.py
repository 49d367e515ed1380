"""What `convert` is given, as files and options. A PyTorch module or a Hugging Face folder is exported first."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from pydantic import ValidationError

from opforge.client.progress import Listener, Progress
from opforge.client.transport import to_json
from opforge.client.uploads import Files, Place, Uploads, files_in
from opforge.errors import InputError, invalid
from opforge.specs import ConvertOptions

# A folder with one of these converts as it is.
MODEL_ENDINGS = (".onnx", ".tflite", ".pb", ".pdmodel", ".caffemodel", ".pt2")
PRETRAINED_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
SAMPLE = "sample.npz"


class Module(Protocol):
    """A `torch.nn.Module`, named so that torch need not be installed."""

    def named_buffers(self) -> Any: ...


Model = Files | Uploads | Module | Sequence[Module | Place]
Options = ConvertOptions | Mapping[str, Any] | None


class Source:
    """The `arguments` after a module are its example inputs and the options, and those after files are the options."""

    def __init__(self, model: Model, arguments: Sequence[Any], options: Options, example_inputs: Any) -> None:
        is_list = isinstance(model, Iterable) and not (isinstance(model, str | Mapping) or _is_module(model))
        self._parts: list[Any] = list(model) if is_list and isinstance(model, Iterable) else [model]
        self._files: Any = self._parts if is_list else model
        has_module = any(map(_is_module, self._parts))
        given = ({"example_inputs": example_inputs} if has_module else {}) | {"options": options}
        if len(arguments) > len(given) or any(given[key] is not None for key in list(given)[: len(arguments)]):
            raise TypeError("give (files, options) or (module, example_inputs, options), and each of them once")
        given |= dict(zip(given, arguments, strict=False))
        self._examples, self.options = given.get("example_inputs", example_inputs), _as_dict(given["options"])
        if has_module and self._examples is None:
            raise InputError("bad_request", "a module is traced on inputs; call convert(module, example_inputs)")
        if not has_module and self._examples is not None:
            raise InputError("bad_request", "example_inputs are for a torch.nn.Module; with files, send a sample.npz")

    @contextmanager
    def opened(self, dataset: Place | None, tell: Listener) -> Iterator[tuple[Uploads, Options]]:
        if isinstance(self._files, Uploads):
            if dataset is not None:
                raise InputError("bad_request", "these files are open already; give the data set to their Uploads")
            yield self._files, self.options
            return
        models = [each for each in self._parts if _is_module(each) or _is_pretrained(each, self.options.get("format"))]
        if not models:
            with Uploads(self._files, dataset) as uploads:
                yield uploads, self.options
            return
        if len(models) > 1:
            raise invalid("ambiguous_files", "files", "there are several PyTorch models; send one at a time")
        others = [Path(each) for each in self._parts if each is not models[0]]
        with tempfile.TemporaryDirectory() as folder:
            files, options = self._exported(models[0], Path(folder), tell)
            has_sample = any("sample" in each.name.lower() and each.suffix.lower() == ".npz" for each in others)
            with Uploads([*(files[:1] if has_sample else files), *others], dataset) as uploads:
                yield uploads, options

    def _exported(self, model: Any, folder: Path, tell: Listener) -> tuple[list[Path], ConvertOptions]:
        """The `.pt2` and the sample."""
        options, examples = _parsed(self.options), self._examples
        name = type(model).__name__.lower() if _is_module(model) else Path(model).absolute().name
        tell(Progress("exporting", name))
        if not _is_module(model):
            _require_packages(Path(model))
            from opforge.pytorch import pretrained, pretrained_inputs

            model, place = pretrained.load(Path(model)), Path(model)
            examples, options = pretrained_inputs.described(model, place, options)
        from opforge.pytorch.export import export

        files = [folder / f"{name}.pt2", folder / SAMPLE]
        export(model, examples, options, *files)
        return files, options


def _as_dict(options: Any) -> dict[str, Any]:
    return options.model_dump(exclude_unset=True) if isinstance(options, ConvertOptions) else dict(options or {})


def _parsed(options: Mapping[str, Any]) -> ConvertOptions:
    try:
        return ConvertOptions.model_validate(json.loads(to_json(options)))
    except ValidationError as error:
        first = error.errors()[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        raise invalid("bad_request", f"options{field}", first["msg"].removeprefix("Value error, ")) from None


def _is_module(value: Any) -> bool:
    """Whoever has one has imported torch."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


def _is_pretrained(place: Any, format_name: str | None) -> bool:
    if not isinstance(place, str | os.PathLike) or format_name not in (None, "pytorch"):
        return False
    try:
        config = json.loads(((folder := Path(place)) / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    if not (isinstance(config, dict) and config.keys() & {"model_type", "pretrained_cfg"}):
        return False
    if not any(any(folder.glob(pattern)) for pattern in PRETRAINED_WEIGHTS):
        return False
    models = [path.name for path in files_in(folder) if path.name.lower().endswith(MODEL_ENDINGS)]
    return format_name is not None or not (len(models) == 1 or "saved_model.pb" in models)


def _require_packages(folder: Path) -> None:
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        problem = f'"{folder}" is a Hugging Face folder, which is exported on this machine with PyTorch'
        raise InputError("missing_package", f"{problem}; run `pip install {' '.join(missing)}`")
