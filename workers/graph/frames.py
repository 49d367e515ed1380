"""From a camera's frame to a model's pixels: planes, a crop, colours, a resize and padding.

Only the pixels that the result needs are converted. Gather picks them, as it means the same in every opset.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from opforge.errors import invalid
from opforge.specs import ColorMatrix, Padding, Preprocess
from workers.graph.model import element_type
from workers.graph.types import Dims

# Adds a node of these operands, which are names or arrays, and gives its result's name.
AddNode = Callable[..., str]
# The weights of red and blue in the luma.
LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
# With coefficients that are multiples of this, a pixel's sum is exact in float32, so every runtime rounds it alike.
COEFFICIENT_STEP = 2.0**-13
LARGEST_PIXEL = 255


def standard_matrix(name: str) -> ColorMatrix:
    """From YUV to RGB. In the limited range, the luma is from 16 to 235 and the chroma from 16 to 240."""
    (red, blue), is_full = LUMA[name.removesuffix("_full")], name.endswith("_full")
    to_red, to_blue, green = 2 * (1 - red), 2 * (1 - blue), 1 - red - blue
    rows = np.array([[1, 0, to_red], [1, -to_blue * blue / green, -to_red * red / green], [1, to_blue, 0]])
    rows *= 1 if is_full else LARGEST_PIXEL / np.array([219, 224, 224])
    return ColorMatrix(rows=rows.tolist(), input_offsets=[0.0 if is_full else 16.0, 128.0, 128.0])


@dataclass(frozen=True)
class _Sampling:
    """Along one axis. Each result is `shares[k]` of the pixel `needed[taps[k]]`, summed over k."""

    needed: np.ndarray
    taps: list[np.ndarray]
    shares: list[np.ndarray]

    @classmethod
    def of(cls, start: int, count: int, wanted: int, method: str | None) -> "_Sampling":
        """As OpenCV's INTER_LINEAR and INTER_NEAREST place their samples."""
        steps = np.arange(wanted)
        if method == "nearest":
            places = (steps * count // wanted).astype("float64")
        else:
            places = ((2 * steps + 1) * count - wanted).clip(0, 2 * wanted * (count - 1)) / (2 * wanted)
        low, share = np.floor(places).astype("int64"), (places % 1).astype("float32")
        sides = [low, low + (share > 0)] if share.any() else [low]
        needed = np.unique(sides)
        return cls(start + needed, [np.searchsorted(needed, each) for each in sides], [1 - share, share][: len(sides)])


class Frame:
    """`shape` is the model's, whose channels are along `axis`."""

    def __init__(self, add: AddNode, steps: Preprocess, shape: Dims, axis: int, field: str) -> None:
        self._add, self._steps, self._shape, self._axis, self._field = add, steps, shape, axis, field
        self._image_axes = [at for at in (1, 2, 3) if at != axis]
        asked = steps.color_matrix or (steps.pixel_format and "bt601")
        self._matrix = standard_matrix(asked) if isinstance(asked, str) else asked
        self._samplings = self._sampled() if steps.pixel_format or steps.size or steps.padding else []
        self.channels = len(self._matrix.rows[0]) if self._matrix else shape[axis]
        if self._matrix and (len(self._matrix.rows) != shape[axis] or (steps.pixel_format and self.channels != 3)):
            columns = ", each with a number for Y, U and V" * bool(steps.pixel_format)
            problem = f"the model takes {shape[axis]} channels; give as many rows{columns}"
            raise invalid("bad_shape", f"{field}.color_matrix", problem)

    def _sampled(self) -> list[_Sampling]:
        steps, padding = self._steps, self._steps.padding or Padding()
        height, width = (self._shape[at] for at in self._image_axes)
        if height is None or width is None:
            problem = "a frame is brought to one size, and the model's height or width is open; give its shape"
            raise invalid("open_shape", self._field, problem)
        inner = (height - padding.top - padding.bottom, width - padding.left - padding.right)
        if min(inner) < 1:
            raise invalid("bad_shape", f"{self._field}.padding", f"leaves nothing of {height} by {width}; use less")
        self.size, crop = steps.size or inner, steps.crop
        starts, counts = ((crop.top, crop.left), (crop.height, crop.width)) if crop else ((0, 0), self.size)
        described = "{} by {}".format
        if steps.pixel_format and any(side % 2 for side in self.size):
            problem = (
                f'an {steps.pixel_format} frame has even sides, and this is {described(*self.size)}; give its "size"'
            )
            raise invalid("bad_shape", self._field, problem)
        if any(start + count > side for start, count, side in zip(starts, counts, self.size, strict=True)):
            raise invalid(
                "bad_shape", f"{self._field}.crop", f"passes the edge of the frame of {described(*self.size)}"
            )
        if counts != inner and not steps.resize:
            problem = f"gives {described(*counts)} pixels, and the model has room for {described(*inner)}"
            raise invalid("bad_shape", self._field, f'{problem}; add "resize": "linear", or crop it to that')
        return [_Sampling.of(*each, steps.resize) for each in zip(starts, counts, inner, strict=True)]

    def port_shape(self, model: Sequence[int | str | None]) -> list[int | str | None]:
        """In the model's layout, unless the frame is planes."""
        sizes = dict(zip(self._image_axes, self.size, strict=True)) if self._samplings else {}
        if self._steps.pixel_format:
            return [model[0], self.size[0] * 3 // 2, self.size[1]]
        return [
            (sizes | ({self._axis: self.channels} if self._matrix else {})).get(at, n) for at, n in enumerate(model)
        ]

    def pixels(self, x: str, dtype: str) -> str:
        """As float32, at the model's size less the padding. `x` is in the model's layout, unless it is planes."""
        if self._steps.pixel_format:
            x = self._converted(self._planes(x))
        else:
            for along, (at, sampling) in enumerate(zip(self._image_axes, self._samplings, strict=False)):
                x = self._picked(x, sampling.needed, self.size[along], at)
            x = x if dtype == "float32" else self._add("Cast", x, to=element_type("float32"))
            if self._matrix:
                x = self._converted([self._picked(x, np.array([n]), 0, self._axis) for n in range(self.channels or 0)])
        for at, sampling in zip(self._image_axes, self._samplings, strict=False):
            x = self._blended(x, sampling, at)
        return x

    def padded(self, x: str) -> str:
        if not (padding := self._steps.padding):
            return x
        if len(padding.value) not in (1, self._shape[self._axis]):
            raise invalid("bad_shape", f"{self._field}.padding.value", "give one number, or one for each channel")
        inside = np.ones((), "float32")
        for at, sampling, before in zip(self._image_axes, self._samplings, (padding.top, padding.left), strict=True):
            count, places = len(sampling.taps[0]), np.arange(self._shape[at] or 0) - before
            x = self._picked(x, places.clip(0, count - 1), count, at)
            inside = inside * self._along((places >= 0) & (places < count), at)
        return self._add("Add", self._add("Mul", x, inside), (1 - inside) * self._along(padding.value, self._axis))

    def _along(self, numbers: Sequence[float] | np.ndarray, axis: int) -> np.ndarray:
        return np.array(numbers, "float32").reshape(-1, *[1] * (3 - axis))

    def _picked(self, x: str, places: np.ndarray, count: int, axis: int) -> str:
        return x if np.array_equal(places, np.arange(count)) else self._add("Gather", x, places, axis=axis)

    def _planes(self, x: str) -> list[str]:
        """Y, U and V. Below the luma's rows, each pair of bytes is the chroma of four pixels."""
        (rows, columns), (height, width) = (each.needed for each in self._samplings), self.size
        luma, chroma = (self._picked(x, each, height * 3 // 2, 1) for each in (rows, height + rows // 2))
        u, v = (columns // 2 * 2 + at for at in ((0, 1) if self._steps.pixel_format == "NV12" else (1, 0)))
        shape = np.insert([0, len(rows), len(columns)], self._axis, 1)
        planes = (
            self._picked(plane, places, width, 2) for plane, places in ((luma, columns), (chroma, u), (chroma, v))
        )
        return [self._add("Reshape", self._add("Cast", each, to=element_type("float32")), shape) for each in planes]

    def _converted(self, planes: Sequence[str]) -> str:
        """A half is rounded up, as AIPP does."""
        assert self._matrix is not None
        rows = np.rint(np.array(self._matrix.rows) / COEFFICIENT_STEP) * COEFFICIENT_STEP
        before, after = (np.array(each or 0.0) for each in (self._matrix.input_offsets, self._matrix.output_offsets))
        terms = (self._add("Mul", x, self._along(column, self._axis)) for x, column in zip(planes, rows.T, strict=True))
        total = reduce(lambda a, b: self._add("Add", a, b), terms)
        whole = self._add(
            "Floor", self._add("Add", total, self._along(after - (rows * before).sum(1) + 0.5, self._axis))
        )
        # Clip has had several forms.
        largest = np.array(LARGEST_PIXEL, "float32")
        return self._add("Sub", largest, self._add("Relu", self._add("Sub", largest, self._add("Relu", whole))))

    def _blended(self, x: str, sampling: _Sampling, axis: int) -> str:
        parts = [self._picked(x, taps, len(sampling.needed), axis) for taps in sampling.taps]
        if len(parts) == 1:
            return parts[0]
        pairs = zip(parts, sampling.shares, strict=True)
        return self._add("Add", *(self._add("Mul", part, self._along(shares, axis)) for part, shares in pairs))
