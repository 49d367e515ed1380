"""`sample.npz`: inputs, and the outputs that the source framework gave for them."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opforge.dtypes import DType
from opforge.specs import Limits
from workers.converters.common.uploads import Uploads
from workers.graph.model import Model
from workers.graph.refusals import bad_file
from workers.verification.comparison import has_floats
from workers.verification.sizes import outside_ranges

HOW_TO_SAVE = "save it with numpy.savez(file, input_0=..., output_0=...)"


@dataclass(frozen=True)
class Sample:
    file: str
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    # Its place in a data set.
    number: int | None = None

    @property
    def label(self) -> str:
        return "sample.npz" if self.number is None else f"dataset.npz[{self.number}]"

    def misfit(self, model: Model) -> str | None:
        """Why these are not inputs and outputs of this model, if they are not."""
        for side, arrays, names in (("input", self.inputs, model.inputs), ("output", self.outputs, model.outputs)):
            if len(arrays) != len(names):
                return f"has {len(arrays)} {side}s, but the model's are {', '.join(names)}; save one array for each"
        for number, (array, (name, port)) in enumerate(zip(self.inputs, model.inputs.items(), strict=True)):
            shape = array.shape if port.shape is None else port.shape
            fits = len(shape) == array.ndim and all(a in (None, b) for a, b in zip(shape, array.shape, strict=True))
            if not fits or not holds(port.dtype or "", array):
                ours = f"{port.dtype}{['open' if size is None else size for size in shape]}".replace("'", "")
                return (
                    f'has input_{number} as {array.dtype}{list(array.shape)}, but "{name}" is {ours}; make them agree'
                )
        problem = outside_ranges(model, [array.shape for array in self.inputs])
        return problem and f'does not fit "dims": {problem}'

    def without_fixed_inputs(self, models: Sequence[Model]) -> "Sample":
        """A sample may still have the inputs that the request gives a value: in its order, or in the model's own."""
        names, fixed = list(models[0].inputs), models[0].fixed
        if not fixed.values or len(self.inputs) != len(names) + len(fixed.values):
            return self

        def reading(order: Sequence[str]) -> tuple[Sample, list[str]]:
            arrays = dict(zip(order, self.inputs, strict=True))
            differing = [name for name, value in fixed.values.items() if not _is_same(arrays[name], value)]
            return replace(self, inputs=[arrays[name] for name in names]), differing

        def faults(order: Sequence[str]) -> tuple[bool, int]:
            sample, differing = reading(order)
            return all(map(sample.misfit, models)), len(differing)

        order = min(fixed.orders, key=faults)
        sample, differing = reading(order)
        for name in differing:
            number = order.index(name)
            theirs, ours = map(_brief, (self.inputs[number], fixed.values[name]))
            problem = f'has input_{number} as {theirs}, but the request gives "{name}" the value {ours}'
            raise bad_file(self.file, f"{problem}; give it the sample's value, or save a sample with it", "bad_sample")
        return sample


def _is_same(array: np.ndarray, value: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        rounded = array.astype(value.dtype) if has_floats(value) else array
    return np.array_equal(rounded.squeeze(), value.squeeze(), equal_nan=True)


def _brief(array: np.ndarray) -> str:
    return " ".join(np.array2string(array, threshold=8, edgeitems=2, separator=", ").split())[:100]


def holds(dtype: str, array: np.ndarray) -> bool:
    """NumPy's own float64 and int64 stand for the narrower types too."""
    if DType(dtype).is_float:
        return True
    return not has_floats(array) and np.array_equal(array.astype(dtype), array)


def take_sample(uploads: Uploads, limits: Limits, fixed_count: int = 0) -> Sample | None:
    """Read the sample, and leave the model's own files. Its numbers may skip the inputs that have a value."""
    # Browsers and people add to the name.
    names = [name for name in uploads.ending(".npz") if "sample" in name.lower().rpartition("/")[2]]
    file = uploads.optional("the sample", *(name.lower() for name in names))
    if file is None:
        return None
    path = uploads.path(file)
    del uploads.paths[file]
    if not uploads.paths:
        raise bad_file(file, "came without a model; send them together", "missing_file")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.max_unpacked_bytes:
                advice = "send less, or raise OPFORGE_MAX_UNPACKED_BYTES"
                raise bad_file(file, f"unpacks to over {limits.max_unpacked_bytes} bytes; {advice}", "too_large")
        with np.load(path) as saved:
            arrays = {name: np.asarray(saved[name]) for name in saved}
    except (zipfile.BadZipFile, zlib.error, ValueError, OSError, EOFError, RuntimeError, MemoryError) as error:
        raise bad_file(file, f"cannot be read ({str(error)[:200]}); {HOW_TO_SAVE}", "bad_sample") from None
    sides = []
    for side in ("input", "output"):
        count = sum(bool(re.fullmatch(rf"{side}_\d+", name)) for name in arrays)
        wanted = [f"{side}_{number}" for number in range(max(count, side == "output"))]
        present = [name for number in range(count + fixed_count) if (name := f"{side}_{number}") in arrays]
        wanted = present if side == "input" and len(present) == count else wanted
        if faulty := [name for name in wanted if name not in arrays or arrays[name].dtype.kind not in "biuf"]:
            raise bad_file(file, f'has no array of numbers "{faulty[0]}"; {HOW_TO_SAVE}', "bad_sample")
        sides.append([arrays[name] for name in wanted])
    return Sample(file, sides[0], sides[1])
