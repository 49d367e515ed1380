"""The NumPy files of `opforge run`."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from opforge.client.folders import replacing
from opforge.commands.output import tensor
from opforge.errors import InputError
from opforge.loader import fits, named_shape


def read_inputs(arguments: Sequence[str], ports: Sequence[dict[str, Any]]) -> list[np.ndarray]:
    names = [port["name"] for port in ports]
    wanted = ", ".join(f"{port['name']}: {tensor(port)}" for port in ports) or "no inputs"
    given: dict[str, np.ndarray] = {}
    unnamed: list[np.ndarray] = []
    for argument in arguments:
        name, equals, file = argument.partition("=")
        if not equals or Path(argument).exists():
            name, file = "", argument
        elif name not in names or name in given:
            raise InputError("bad_input", f'"{name}" is no input, or is given twice; the bundle takes {wanted}')
        found = read_arrays(Path(file))
        if isinstance(found, dict):
            if name or len(arguments) > 1:
                raise InputError("bad_input", f'"{file}" holds several arrays; give it alone, or give .npy files')
            given = _from_archive(found, names, file)
        elif name:
            given[name] = found
        else:
            unnamed.append(found)
    if len(given) + len(unnamed) != len(names):
        raise InputError("bad_input", f"the bundle takes {wanted}; give a .npy file for each input, and no more")
    given |= zip([name for name in names if name not in given], unnamed, strict=True)
    return [_fitting(given[port["name"]], port) for port in ports]


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            found = np.load(file, allow_pickle=False)
            return found if isinstance(found, np.ndarray) else dict(found)
    except (ValueError, EOFError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error):
        raise InputError("bad_input", f'"{path}" is no whole NumPy file of numbers; write it with np.save') from None


def _from_archive(arrays: dict[str, np.ndarray], names: Sequence[str], file: str) -> dict[str, np.ndarray]:
    """By name, as in a sample.npz, or as np.savez numbers them."""
    for keys in (names, *([f"{stem}_{at}" for at in range(len(names))] for stem in ("input", "arr"))):
        if all(isinstance(arrays.get(key), np.ndarray) for key in keys):
            return {name: arrays[key] for name, key in zip(names, keys, strict=True)}
    problem = f'"{file}" holds {", ".join(arrays) or "nothing"}'
    raise InputError("bad_input", f"{problem}; name its arrays {', '.join(names)}, or input_0, input_1 and so on")


def _fitting(array: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    # A .npy file has no bfloat16, so it holds the bits.
    dtype = "uint16" if port["dtype"] == "bfloat16" else port["dtype"]
    has_shape = fits(array.shape, named_shape(port))
    if array.dtype.name != dtype or not has_shape:
        problem = f'input "{port["name"]}" must be {tensor(port)}, not {array.dtype.name}{list(array.shape)}'
        advice = f'save it with .astype("{dtype}")' if dtype == port["dtype"] else 'save its bits, as .view("uint16")'
        if not has_shape:
            advice = "save it in that shape, or build a bundle for this one"
        raise InputError("bad_input", f"{problem}; {advice}")
    # In this machine's byte order and in rows, so that no timed run pays for a copy.
    return array.astype(dtype, order="C", copy=False)


def write_outputs(arrays: Sequence[np.ndarray], path: Path) -> list[Path]:
    """The file of each. They go by position, since a tensor's name may be no file's."""
    named: dict[str, Any] = {f"output_{position}": array for position, array in enumerate(arrays)}
    if path.suffix == ".npz":
        with replacing(path) as file:
            np.savez(file, **named)
        return [path] * len(arrays)
    if path.suffix == ".npy" and len(arrays) > 1:
        raise InputError("bad_request", f"the bundle has {len(arrays)} outputs; give a folder or a .npz as --output")
    paths = [path] if path.suffix == ".npy" else [path / f"{name}.npy" for name in named]
    for each, array in zip(paths, arrays, strict=True):
        with replacing(each) as file:
            np.save(file, array)
    return paths
