"""Constants that remember the integers which they were folded from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.graph import Tensor

RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True, eq=False, kw_only=True)
class Dequantized(Tensor):
    """Its value is `(integers - zero_point) * scale`, in float32. The integers are bytes.

    Along each axis, the other two have one value for all, or one for each block of the size in `blocks`.
    """

    integers: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    blocks: tuple[int, ...]

    @classmethod
    def of(cls, folded: Tensor, parts: Sequence[np.ndarray], blocks: Sequence[int] = ()) -> Dequantized:
        fields: dict[str, Any] = dict(zip(("integers", "scale", "zero_point"), parts, strict=True))
        fields["blocks"] = tuple(blocks or [1] * len(folded.shape))
        return cls(folded.name, folded.shape, folded.dtype, folded.value, **fields)

    @property
    def parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.integers, self.scale, self.zero_point

    @property
    def is_blocked(self) -> bool:
        return max(self.blocks) > 1

    def varies_only_along(self, axis: int) -> bool:
        return not self.is_blocked and all(each.size == each.shape[axis] for each in (self.scale, self.zero_point))

    def transposed(self, order: Sequence[int] | None = None) -> Dequantized:
        order = order or range(len(self.shape))[::-1]
        value, *parts = (np.transpose(np.asarray(each), order) for each in (self.value, *self.parts))
        return self.of(Tensor.constant(self.name, value), parts, [self.blocks[axis] for axis in order])


def with_integers(folded: Tensor, op_type: str, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any]) -> Tensor:
    """The folded result of an ONNX node, as a `Dequantized` if it is one."""
    source = inputs[0] if inputs else None
    if folded.dtype != "float32" or source is None or folded.size < 2:
        return folded
    if op_type == "DequantizeLinear" and source.dtype.is_integer and source.dtype.bits <= 8:
        return _of_node(folded, [each and each.value for each in inputs], attrs.get("axis", 1), attrs.get("block_size"))
    if isinstance(source, Dequantized) and op_type == "Transpose":
        moved = source.transposed(attrs.get("perm"))
        return Dequantized.of(folded, moved.parts, moved.blocks)
    if isinstance(source, Dequantized) and op_type in RESHAPES and not source.is_blocked:
        integers, *others = (np.broadcast_to(each, source.shape).reshape(folded.shape) for each in source.parts)
        return Dequantized.of(folded, [integers, *map(_unrepeated, others)])
    return folded


def _of_node(folded: Tensor, operands: Sequence[Any], axis: int, block_size: int | None) -> Dequantized:
    x, scale, zero_point, *_ = (*operands, None)
    dtype, axis = "uint8" if x.dtype.name.startswith("u") else "int8", axis % x.ndim

    def of_full_rank(values: np.ndarray) -> np.ndarray:
        is_whole = block_size and values.size > 1
        return _unrepeated(values if is_whole else values.reshape([-1 if n == axis else 1 for n in range(x.ndim)]))

    zero_point = np.zeros((), dtype) if zero_point is None else zero_point.astype(dtype)
    parts = [x.astype(dtype, copy=False), of_full_rank(scale.astype("float32")), of_full_rank(zero_point)]
    return Dequantized.of(folded, parts, [(block_size or 1) if n == axis else 1 for n in range(x.ndim)])


def _unrepeated(values: np.ndarray) -> np.ndarray:
    """Of size 1 along each axis that it does not vary along."""
    for axis in range(values.ndim):
        first = values.take([0], axis)
        values = first if (values == first).all() else values
    return values
