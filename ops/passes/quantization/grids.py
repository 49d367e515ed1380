"""Float tensors that are bytes on a grid of one scale and zero point."""

from dataclasses import dataclass

import numpy as np

from opforge.graph import Tensor

BYTES = ("int8", "uint8")
# Within these, dequantising and quantising again gives the same integers.
LEAST_SCALE, MOST_SCALE = 2.0**-100, 2.0**100


@dataclass(frozen=True)
class Grid:
    """The values `(q - zero_point) * scale`, for each `q` of the dtype."""

    dtype: str
    scale: float
    zero_point: int

    def in_dtype(self, dtype: str) -> "Grid":
        """The same values in the other type of byte. For a wider dtype it stays as it is."""
        if dtype not in BYTES:
            return self
        return Grid(dtype, self.scale, self.zero_point + int(np.iinfo(dtype).min) - int(np.iinfo(self.dtype).min))

    @property
    def operands(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.scale, "float32"), np.array(self.zero_point, self.dtype)


@dataclass(frozen=True)
class Quantized:
    integers: Tensor
    grid: Grid


def grid_of(dtype: str, scale: Tensor, zero_point: Tensor | None = None) -> Grid | None:
    """Of a quantiser's operands, if they are constants and hold for the whole tensor."""
    given = [each for each in (scale, zero_point) if each]
    if dtype not in BYTES or scale.dtype != "float32" or any(each.value is None or each.size != 1 for each in given):
        return None
    step, zero, *_ = (*(np.asarray(each.value).item() for each in given), 0)
    return Grid(dtype, step, zero) if LEAST_SCALE < step < MOST_SCALE else None
