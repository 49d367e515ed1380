"""Run a model: in its bundle or, until there is one and for sizes that it does not take, in ONNX Runtime."""

import json
import logging
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from opforge.errors import InputError
from opforge.loader import Bundle
from opforge.manifest import Manifest, Port
from ops.onnx_runtime import open_session

# Gives the zip of the model's bundle, if the cache has it. It may start the build.
Fetch = Callable[[], Path | None]

log = logging.getLogger(__name__)


class Engine:
    """`folder` has the model's ONNX export. `used` names what has run it for this record."""

    def __init__(self, manifest: Manifest, folder: Path, fetch: Fetch, threads: int) -> None:
        self._path, self._fetch, self._threads = folder / str(manifest.model), fetch, threads
        self.inputs, self.outputs, self.used = manifest.inputs, manifest.outputs, set[str]()
        self._bundle: Bundle | None = None
        self._is_fetched = False

    @cached_property
    def metadata(self) -> dict[str, str]:
        return {each.key: each.value for each in onnx.load(self._path, load_external_data=False).metadata_props}

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        # Its plans for each shape would pile up, and its idle threads would slow the next model's.
        config = {"session.force_spinning_stop": "1"}
        return open_session(self._path, self._threads, config, enable_mem_pattern=False)

    def fitted(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if len(arrays) != len(self.inputs):
            problem = f"the model takes {', '.join(port.name for port in self.inputs)}, and the step has {len(arrays)}"
            raise InputError("wrong_model", f"{problem} to give; check this step's model_path")
        return [_in_shape(_in_dtype(array, port), port) for array, port in zip(arrays, self.inputs, strict=True)]

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        # Once a record, so a video takes the bundle up as soon as it is built.
        if not (self._is_fetched or self.used) and (archive := self._fetch()):
            self._bundle, self._is_fetched = _loaded(archive, self._threads), True
            if self._bundle:
                vars(self).pop("_session", None)
        outputs = self._outputs(self.fitted(arrays))
        return [_real(array, port) for array, port in zip(outputs, self.outputs, strict=True)]

    def _outputs(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if self._bundle:
            with suppress(ValueError, RuntimeError):  # A size is outside its range.
                outputs = self._bundle(*arrays)
                self.used.add("native")
                return outputs
        self.used.add("onnxruntime")
        try:
            return self._session.run(None, {port.name: array for port, array in zip(self.inputs, arrays, strict=True)})
        except Exception as error:  # ONNX Runtime has no base class for its errors.
            problem = f"the model fails on the shape {' and '.join(str(list(array.shape)) for array in arrays)}"
            advice = "have PreProcess resize images to a size that it takes"
            raise InputError("model_failed", f"{problem} ({str(error)[-300:].strip()}); {advice}") from None


def _loaded(path: Path, threads: int) -> Bundle | None:
    folder = path.with_suffix("")
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.endswith((".json", ".so", ".weights"))])
    path.unlink()
    try:
        return Bundle(folder, threads, copy=False)
    except (OSError, RuntimeError) as error:
        log.warning("a bundle does not load, so ONNX Runtime stands in: %s", error)
        return None


def _in_dtype(array: np.ndarray, port: Port) -> np.ndarray:
    """Pixels go as they are into a model that takes bytes. Other values are quantised, if its input is."""
    if array.dtype == port.dtype or np.dtype(port.dtype).kind == "f":
        return np.ascontiguousarray(array, port.dtype)
    if port.scale:
        limits = np.iinfo(port.dtype)
        array = (np.rint(array / np.float32(port.scale)) + (port.zero_point or 0)).clip(limits.min, limits.max)
    cast = np.ascontiguousarray(array, port.dtype)
    if not np.array_equal(cast, array):
        problem = f'the model\'s input "{port.name}" is {port.dtype}, which cannot hold the values from PreProcess'
        raise InputError("wrong_model", f"{problem}; leave out the entry that normalises them")
    return cast


def _in_shape(array: np.ndarray, port: Port) -> np.ndarray:
    shape = port.shape or []
    array = array[np.newaxis] if array.ndim == len(shape) - 1 else array
    # A fixed batch is filled with copies, of which steps read the first.
    if shape and array.ndim == len(shape) and len(array) == 1 < (shape[0] or 1):
        array = array.repeat(shape[0] or 1, axis=0)
    if array.ndim != len(shape) or any(size not in (None, own) for size, own in zip(shape, array.shape, strict=True)):
        problem = f'the model\'s input "{port.name}" has the shape {json.dumps(shape)}'
        advice = "resize to that size, and use ToCHWImage only if the model has its channels first"
        raise InputError("wrong_model", f"{problem}, and PreProcess gives {list(array.shape)}; {advice}")
    return array


def _real(array: np.ndarray, port: Port) -> np.ndarray:
    return (array.astype("float32") - (port.zero_point or 0)) * np.float32(port.scale) if port.scale else array
