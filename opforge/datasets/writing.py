"""Write the arrays sample by sample. Equal samples give equal bytes, so a build on them is a cache hit."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from opforge.client.folders import replacing
from opforge.commands.arrays import read_arrays
from opforge.datasets.images import ImageSteps
from opforge.errors import InputError, invalid


@dataclass(frozen=True)
class Column:
    """The files of one array. `shape` and `dtype` are the port's, if they were given."""

    files: Sequence[Path]
    shape: tuple[int, ...] | None = None
    dtype: str | None = None

    def samples(self, steps: ImageSteps) -> Iterator[np.ndarray]:
        shape, dtype = self.shape, self.dtype
        for path in self.files:
            array = self._sample(path, steps)
            shape = array.shape if shape is None else shape
            dtype = dtype or (array.dtype.name if _is_array(path) else "float32")
            if array.squeeze().shape != tuple(size for size in shape if size != 1):
                problem = f'"{path}" has the shape {list(array.shape)}, and not {list(shape)}'
                raise InputError("bad_input", f"{problem}; give every sample the input's shape")
            with np.errstate(all="ignore"):
                cast = array.astype(dtype).reshape(shape)
            if cast.dtype.kind != "f" and not np.array_equal(cast.ravel(), array.ravel()):
                problem = f'"{path}" gives values that {dtype} cannot hold'
                raise InputError("bad_input", f"{problem}; give --input another dtype, as in 1x3x224x224:float32")
            yield cast

    def _sample(self, path: Path, steps: ImageSteps) -> np.ndarray:
        if not _is_array(path):
            if self.shape is None:
                raise invalid("bad_request", "--input", "images need the input's shape, as in --input 1x3x224x224")
            return steps.sample(path, self.shape)
        array = read_arrays(path)
        if isinstance(array, dict) or array.dtype.kind not in "biuf":
            raise InputError("bad_input", f'"{path}" is not one array of numbers; write it with np.save')
        return array


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def write_dataset(
    path: Path, columns: Mapping[str, Column], steps: ImageSteps, labels: Sequence[int]
) -> list[dict[str, Any]]:
    """Gives each array's name, dtype and shape."""
    if steps != ImageSteps() and all(_is_array(file) for each in columns.values() for file in each.files):
        raise InputError("bad_request", "--fit, --mean, --std and --reverse-channels are for images; leave them out")
    count = len(columns["input_0"].files)
    arrays = {name: each.samples(steps) for name, each in columns.items()}
    arrays |= {"labels": (np.array(each, "int64") for each in labels)} if labels else {}
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        return [_write_array(archive, name, count, samples) for name, samples in arrays.items()]


def _write_array(archive: zipfile.ZipFile, name: str, count: int, samples: Iterator[np.ndarray]) -> dict[str, Any]:
    first = next(samples)
    entry, shape = zipfile.ZipInfo(f"{name}.npy"), (count, *first.shape)
    entry.create_system, entry.file_size = 3, count * first.nbytes
    with archive.open(entry, "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": first.dtype.str, "fortran_order": False, "shape": shape})
        for sample in chain([first], samples):
            member.write(sample.tobytes())
    return {"name": name, "dtype": first.dtype.name, "shape": list(shape)}
