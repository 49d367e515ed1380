"""The weights in a caffemodel. Its layers' parameters are never read, since forks number those fields differently."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from opforge.errors import InputError
from workers.converters.common.protobufs import declare
from workers.graph.refusals import damaged

# Caffe counts a blob's elements in an int.
MAX_BLOB_SIZE = 2**31 - 1
RAW_DTYPES = {0: "<f8", 1: "<f4", 2: "<f2"}

MESSAGES = declare(
    "caffe",
    {
        "Net": {"layers": (2, "OldLayer[]"), "layer": (100, "Layer[]")},
        "Layer": {"name": (1, "bytes"), "blobs": (7, "Blob[]")},
        "OldLayer": {"name": (4, "bytes"), "blobs": (6, "Blob[]")},
        "Blob": {
            "num": (1, "int32"),
            "channels": (2, "int32"),
            "height": (3, "int32"),
            "width": (4, "int32"),
            "data": (5, "float[]"),
            "shape": (7, "Shape"),
            "double_data": (8, "double[]"),
            # NVIDIA's fork writes these.
            "raw_data_type": (10, "int32"),
            "raw_data": (12, "bytes"),
        },
        "Shape": {"dim": (1, "int64[]")},
    },
)

# The blobs of each layer that has a name, in order: Caffe lets layers share one.
Stored = defaultdict[str, deque[list[np.ndarray]]]


@dataclass
class Blobs:
    """A layer's weights, from the caffemodel `file`. Without one, ones stand in, so that a check can go on."""

    arrays: Sequence[np.ndarray]
    file: str | None
    are_missing: bool = False

    def shaped(self, *shapes: Sequence[int]) -> list[np.ndarray]:
        """The weights, which must have the shapes that the layer's parameters and inputs imply."""
        wanted = [list(shape) for shape in shapes]
        if any(math.prod(shape) > MAX_BLOB_SIZE for shape in wanted):
            raise InputError("tensor_too_large", f"weights of {wanted} are more than Caffe holds; correct the prototxt")
        if self.file is None:
            self.are_missing |= bool(shapes)
            return [np.broadcast_to(np.float32(1), shape) for shape in wanted]
        found = [list(array.shape) for array in self.arrays]
        if list(map(_significant, found)) != list(map(_significant, wanted)):
            held = f"weights of {found}" if found else "no weights"
            advice = "send the caffemodel that was trained with this prototxt, and check the input shapes"
            raise InputError("bad_model", f'"{self.file}" has {held} for it, and it needs {wanted or "none"}; {advice}')
        return [array.reshape(shape) for array, shape in zip(self.arrays, wanted, strict=True)]

    def with_bias(self, shape: Sequence[int], biases: int, bias_term: bool) -> tuple[np.ndarray, np.ndarray | None]:
        weights, *bias = self.shaped(shape, [biases]) if bias_term else self.shaped(shape)
        return weights, next(iter(bias), None)


def _significant(shape: list[int]) -> list[int]:
    """Old files pad every shape to four axes, with ones in front."""
    return list(dropwhile(lambda size: size == 1, shape))


def read_caffemodel(path: Path, file: str) -> Stored:
    try:
        net = MESSAGES["Net"].FromString(path.read_bytes())
    except DecodeError:
        raise damaged(file, "is cut short, damaged or no caffemodel") from None
    stored: Stored = defaultdict(deque)
    for layer in (*net.layers, *net.layer):
        name = layer.name.decode(errors="replace")
        try:
            stored[name].append([_array(blob) for blob in layer.blobs])
        except (ValueError, KeyError):
            raise damaged(file, f'has weights for "{name[:100]}" whose data do not match their shape') from None
    return stored


def _array(blob: Any) -> np.ndarray:
    old_shape = [blob.num, blob.channels, blob.height, blob.width]
    shape = old_shape if any(old_shape) else list(blob.shape.dim)
    if any(size < 0 for size in shape):
        raise ValueError
    raw = blob.raw_data
    values = np.frombuffer(raw, RAW_DTYPES[blob.raw_data_type]) if raw else np.array(blob.double_data or blob.data)
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype("float32", copy=False).reshape(shape)
