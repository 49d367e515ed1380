"""`dataset.npz`: many samples of the artifact's inputs, and maybe their outputs and labels."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np

from opforge.errors import InputError, nearest
from opforge.specs import Limits
from workers.converters.common.uploads import Uploads
from workers.graph.model import Model
from workers.graph.refusals import bad_file, listed
from workers.verification.dataflow import traits_behind
from workers.verification.sizes import outside_ranges
from workers.verification.uploaded import Sample, holds

HOW_TO_SAVE = "save it with numpy.savez(file, input_0=numpy.stack(samples)), or with `opforge dataset`"
# Browsers and people add to the name.
FILE_NAME = re.compile(r"(?!sample).*data[-_ ]?set", re.I)
ARRAY_NAME = re.compile(r"(input|output)_(0|[1-9]\d{0,3})|labels")
MAX_SAMPLES = 100_000
UNREADABLE = (zipfile.BadZipFile, zlib.error, ValueError, OSError, EOFError, RuntimeError, OverflowError, TokenError)


@dataclass(frozen=True)
class Dataset:
    """The first axis of each array counts the samples. They are mapped files, which take memory only while read."""

    file: str
    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray] = ()
    labels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.inputs[0]) if self.inputs else 1

    def spread(self, most: int) -> list[int]:
        """The numbers of up to so many samples from all over it, since it may be sorted by class."""
        count = min(most, len(self))
        return [number * len(self) // count for number in range(count)]

    def sample(self, number: int, model: Model) -> Sample:
        ports = zip(self.inputs, model.inputs.values(), strict=True)
        inputs = [np.array(array[number], port.dtype, order="C") for array, port in ports]
        return Sample(self.file, inputs, [np.array(array[number]) for array in self.outputs], number)

    def refusal(self, array: str, problem: str) -> InputError:
        return _refusal(self.file, array, problem)

    def require_fit(self, model: Model) -> None:
        for side, arrays, ports in (("input", self.inputs, model.inputs), ("output", self.outputs, model.outputs)):
            if len(arrays) != len(ports) and (arrays or side == "input"):
                name = f"{side}_{min(len(arrays), len(ports))}"
                problem = f"has {'an array' if len(arrays) > len(ports) else 'no array'} {name}"
                raise self.refusal(name, f"{problem}, but the {side}s are {listed(list(ports))}; save one for each")
        for number, (array, (name, port)) in enumerate(zip(self.inputs, model.inputs.items(), strict=True)):
            self._require_shape(f"input_{number}", array, name, port.shape)
            self._require_values(f"input_{number}", array, name, port.dtype or "")
        if cause := outside_ranges(model, [array.shape[1:] for array in self.inputs]):
            raise self.refusal("input_0", f'does not fit "dims": {cause}')

    def require_results(self, model: Model, results: Sequence[np.ndarray]) -> None:
        """Only a run shows the outputs' shapes for certain."""
        behind = traits_behind(model) if self.outputs else {}
        for number, (array, name, result) in enumerate(zip(self.outputs, model.outputs, results, strict=False)):
            # Behind a selection, the data may decide its sizes.
            is_selected = "discontinuous" in behind.get(name, ()) and array.ndim == result.ndim + 1
            self._require_shape(f"output_{number}", array, name, None if is_selected else result.shape)
        if self.labels is None:
            return
        *rows, classes = results[0].shape or (1,)
        first = f'"{model.outputs[0]}" is {list(results[0].shape)}'
        if self.labels[0].size != np.prod(rows):
            problem = f"has labels as {list(self.labels.shape)}, but {first}"
            raise self.refusal("labels", f"{problem}; give them the shape {[len(self), *rows]}")
        for label in self.labels[~np.isin(self.labels, np.arange(classes))][:1]:
            raise self.refusal("labels", f"has {label} in labels, but {first}; give indices from 0 to {classes - 1}")

    def _require_shape(self, key: str, array: np.ndarray, name: str, shape: Sequence[int | None] | None) -> None:
        def fits(sizes: Sequence[int]) -> bool:
            return shape is None or (
                len(shape) == len(sizes) and all(a in (None, b) for a, b in zip(shape, sizes, strict=True))
            )

        if not fits(array.shape[1:]):
            sizes = ["open" if size is None else str(size) for size in shape or ()]
            problem = f'has {key} as {list(array.shape)}, but "{name}" is [{", ".join(sizes)}]'
            advice = f"give it the shape [{', '.join(['samples', *sizes])}]"
            raise self.refusal(key, f"{problem}; {advice}" + f", as {key}[:, None] has" * fits((1, *array.shape[1:])))

    def _require_values(self, key: str, array: np.ndarray, name: str, dtype: str) -> None:
        for number, values in enumerate(map(np.asarray, array)):
            if not holds(dtype, values):
                problem = f'has {key} as {array.dtype}, with values that "{name}" cannot take'
                raise self.refusal(key, f"{problem}; save it as {dtype}")
            if values.dtype.kind == "f" and np.isnan(values).any():
                raise self.refusal(key, f"has a NaN in {key}[{number}]; leave that sample out")


def _refusal(file: str, array: str, problem: str) -> InputError:
    error = bad_file(file, problem, "bad_dataset")
    error.details["array"] = array
    return error


def take_dataset(uploads: Uploads, limits: Limits, scratch: Path) -> Dataset | None:
    """Read the data set, and leave the model's own files."""
    names = [name for name in uploads.ending(".npz") if FILE_NAME.match(name.rpartition("/")[2])]
    file = uploads.optional("the data set", *(name.lower() for name in names))
    if file is None:
        return None
    path = uploads.path(file)
    del uploads.paths[file]
    if not uploads.paths:
        raise bad_file(file, "came without a model; send them together", "missing_file")
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = dict(_mapped(file, archive, limits, scratch / "dataset"))
    except UNREADABLE as error:
        raise bad_file(file, f"cannot be read ({str(error)[:200]}); {HOW_TO_SAVE}", "bad_dataset") from None
    sides = []
    for side in ("input", "output"):
        wanted = [f"{side}_{n}" for n in range(max(sum(name.startswith(side) for name in arrays), side == "input"))]
        for name in (name for name in wanted if name not in arrays):
            raise _refusal(file, name, f"has no array {name}; number its {side}s from 0, in the artifact's order")
        sides.append([arrays[name] for name in wanted])
    count = len(arrays["input_0"])
    if not 0 < count <= MAX_SAMPLES:
        raise _refusal(file, "input_0", f"has {count} samples in input_0; send from 1 to {MAX_SAMPLES}")
    for name in (name for name, array in arrays.items() if len(array) != count):
        problem = f"has {len(arrays[name])} samples in {name} and {count} in input_0"
        raise _refusal(file, name, f"{problem}; the first axis of every array counts them")
    return Dataset(file, sides[0], sides[1], arrays.get("labels"))


def _mapped(file: str, archive: zipfile.ZipFile, limits: Limits, folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    if sum(member.file_size for member in archive.infolist()) > limits.max_unpacked_bytes:
        advice = "send fewer samples, or raise OPFORGE_MAX_UNPACKED_BYTES"
        raise bad_file(file, f"unpacks to over {limits.max_unpacked_bytes} bytes; {advice}", "too_large")
    folder.mkdir()
    for entry in dict.fromkeys(archive.namelist()):
        if not ARRAY_NAME.fullmatch(name := entry.removesuffix(".npy")):
            known = ", ".join(nearest(name, ["input_0", "output_0", "labels"])[:1]) or "input_0, output_0 or labels"
            raise _refusal(file, name[:100], f"has an array {listed([name[:100]])}; name it {known}, or leave it out")
        with archive.open(entry) as member, (folder / entry).open("wb") as copy:
            shutil.copyfileobj(member, copy)
        try:
            # This reads no pickle: an array of objects cannot be mapped.
            array = np.lib.format.open_memmap(folder / entry, "r")
        except UNREADABLE:
            array = None
        if array is None or array.dtype.kind not in "biuf" or not array.ndim:
            problem = f"has {name}, which is no whole array of numbers with an axis that counts the samples"
            raise _refusal(file, name, f"{problem}; {HOW_TO_SAVE}")
        yield name, array
