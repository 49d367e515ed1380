"""The values of constant tensors, which are views of the file unless they are packed or sparse."""

import math

import numpy as np

from opforge.plugin import DTYPES
from workers.converters.tflite.flatbuffer import Fields, Malformed, TooLarge

# Types that share a byte, lowest bits first: their width, and the dtype that they are widened to.
PACKED = {"int2": (2, "int8"), "int4": (4, "int8"), "uint4": (4, "uint8")}
# How many times larger than the file its packed and sparse weights may become, beyond a first megabyte.
MAX_GROWTH, FREE_BYTES = 100, 2**20


def dtype_of(tensor: Fields) -> str:
    return PACKED[tensor["type"]][1] if tensor["type"] in PACKED else tensor["type"]


class Buffers:
    def __init__(self, data: bytes, buffers: list[Fields]) -> None:
        self.file, self.buffers = np.frombuffer(data, "uint8"), buffers
        self.room = MAX_GROWTH * len(data) + FREE_BYTES

    def bytes_at(self, inside: np.ndarray, offset: int, size: int) -> np.ndarray:
        """Large models keep bytes after the flatbuffer. An offset of 1 is a placeholder."""
        if offset <= 1:
            return inside
        if offset + size > len(self.file):
            raise Malformed("is cut short: it ends before its weights do")
        return self.file[offset : offset + size]

    def stored(self, tensor: Fields) -> np.ndarray:
        if tensor["buffer"] == 0:
            return self.file[:0]
        if tensor["buffer"] >= len(self.buffers):
            raise Malformed(f'lacks the buffer of the tensor "{tensor["name"]}"')
        buffer = self.buffers[tensor["buffer"]]
        return self.bytes_at(buffer["data"], buffer["offset"], buffer["size"])

    def special_kind(self, tensor: Fields) -> str | None:
        """For a constant that is no plain weight, the type of a node that stands for it."""
        if tensor["external_buffer"]:
            return "EXTERNAL_CONSTANT"
        if tensor["quantization"] and tensor["quantization"]["details_type"]:
            return "BLOCKWISE_QUANTIZED_CONSTANT"
        return None if dtype_of(tensor) in DTYPES else f"{tensor['type'].upper()}_CONSTANT"

    def array(self, tensor: Fields) -> np.ndarray:
        shape = tensor["shape"].tolist()
        try:
            if min(shape, default=0) < 0:
                raise ValueError
            if tensor["sparsity"]:
                self._reserve(tensor)
                positions = _sparse_positions(shape, **tensor["sparsity"])
                dense = np.zeros(shape, dtype_of(tensor))
                dense.reshape(-1)[positions] = self._values(tensor, len(positions))
                return dense
            return self._values(tensor, math.prod(shape)).reshape(shape)
        except (ValueError, LookupError, TypeError):
            raise Malformed(f'has weights "{tensor["name"]}" whose data do not match their shape and type') from None

    def initial_state(self, tensor: Fields) -> np.ndarray:
        """A recurrent op's variable, as LiteRT resets it."""
        self._reserve(tensor)
        zero_points = tensor["quantization"]["zero_point"] if tensor["quantization"] else []
        zero = zero_points[0] if tensor["type"] == "int8" and len(zero_points) else np.int64(0)
        try:
            return np.full(tensor["shape"], zero, dtype_of(tensor))
        except (ValueError, OverflowError):
            raise Malformed(f'has a variable "{tensor["name"]}" with an impossible shape or zero point') from None

    def _values(self, tensor: Fields, count: int) -> np.ndarray:
        stored, dtype = self.stored(tensor), np.dtype(dtype_of(tensor))
        bits = PACKED[tensor["type"]][0] if tensor["type"] in PACKED else 8 * dtype.itemsize
        if len(stored) < (count * bits + 7) // 8:
            raise ValueError
        if tensor["type"] not in PACKED:
            return stored[: count * dtype.itemsize].view(dtype)
        self._reserve(tensor)
        # Shifting to the top of the byte and back extends the sign.
        at_top = stored[: (count * bits + 7) // 8, None] << np.arange(8 - bits, -1, -bits, dtype="uint8")
        return at_top.view(dtype).reshape(-1)[:count] >> (8 - bits)

    def _reserve(self, tensor: Fields) -> None:
        self.room -= abs(math.prod(tensor["shape"].tolist())) * np.dtype(dtype_of(tensor)).itemsize
        if self.room < 0:
            raise TooLarge(f'has a tensor "{tensor["name"]}" that is far larger than the file, over {MAX_GROWTH} times')


def _sparse_positions(
    shape: list[int], traversal_order: np.ndarray, block_map: np.ndarray, dim_metadata: list[Fields]
) -> np.ndarray:
    """Where the stored values lie in the flat tensor. Axes past the tensor's own run within its blocks."""
    levels = dict(zip(traversal_order.tolist(), dim_metadata, strict=True))
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for block_axis, axis in enumerate(block_map.tolist(), len(shape)):
        strides.append(strides[axis])
        strides[axis] *= levels[block_axis]["dense_size"]
    positions, size = np.zeros(1, "int64"), math.prod(shape)
    for axis, level in levels.items():
        if level["format"] == "DENSE":
            if not 0 < len(positions) * level["dense_size"] <= size:
                raise ValueError
            positions = np.add.outer(positions, np.arange(level["dense_size"]) * strides[axis]).reshape(-1)
        else:
            segments, indices = (level[part]["values"].astype("int64") for part in ("array_segments", "array_indices"))
            if segments[-1] - segments[0] != len(indices) or (indices < 0).any():
                raise ValueError
            positions = np.repeat(positions, np.diff(segments)) + indices * strides[axis]
    return positions
