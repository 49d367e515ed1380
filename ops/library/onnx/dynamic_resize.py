"""Resize along an axis of a symbolic size. Each run makes the tables of positions and weights, by the same formulas."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from ops.ir.dimensions import Dim, less, maximum
from ops.library.computes import (
    Indices,
    PrimExpr,
    compute,
    dtype_of,
    holds,
    number,
    primitive,
    replaced,
    shape_of,
    widen,
)
from ops.library.onnx import unsupported
from ops.library.onnx.elementwise import clamp
from ops.library.onnx.sampling import cubic_weight, linear_weight

ROUNDINGS: dict[str, Callable[[PrimExpr], PrimExpr]] = {
    "round_prefer_floor": lambda at: primitive("ceil", at - 0.5),
    "round_prefer_ceil": lambda at: primitive("floor", at + 0.5),
    "floor": lambda at: primitive("floor", at),
    "ceil": lambda at: primitive("ceil", at),
}


@dataclass(frozen=True)
class Coordinates:
    """Of `size` outputs in `extent` inputs. Without a `scale`, their ratio is it."""

    mode: str
    extent: Dim
    size: Dim
    scale: np.float32 | None

    def of(self, output: PrimExpr) -> PrimExpr:
        out, (extent, size) = output.astype("float32"), (number(n, "float32") for n in (self.extent, self.size))
        scale = size / extent if self.scale is None else number(float(self.scale), "float32")
        centred = primitive("divide", out + 0.5, scale) - 0.5
        formulas = {
            "align_corners": out * (extent - 1) / number(maximum(self.size - 1, 1), "float32"),
            "asymmetric": primitive("divide", out, scale),
            "half_pixel": centred,
            "half_pixel_symmetric": centred + extent / 2 * (1 - size / (scale * extent)),
            "pytorch_half_pixel": tirx.Select(size > 1, centred, number(0, "float32")),
            "tf_half_pixel_for_nn": primitive("divide", out + 0.5, scale),
        }
        if self.mode not in formulas:
            raise unsupported(f'the coordinate_transformation_mode "{self.mode}"')
        return formulas[self.mode]

    def held(self, position: PrimExpr) -> PrimExpr:
        holds(maximum(less(0, self.extent), less(self.size, 1)))
        return clamp(position, 0, self.extent - 1).astype("int64")


def nearest(x: te.Tensor, axis: int, at: Coordinates, rounding: str) -> te.Tensor:
    positions = compute([at.size], lambda i: at.held(ROUNDINGS[rounding](at.of(i[0]))), stored=True)
    return compute(replaced(shape_of(x), axis, at.size), lambda i: x(*replaced(i, axis, positions(i[axis]))))


def blended(x: te.Tensor, axis: int, at: Coordinates, cubic_a: float | None, exclude_outside: int) -> te.Tensor:
    radius, work = 1 if cubic_a is None else 2, np.result_type(dtype_of(x), "float32").name
    count = 2 * radius

    def tap(n: PrimExpr, output: PrimExpr) -> PrimExpr:
        return primitive("floor", at.of(output)) + (n + (1 - radius)).astype("float32")

    def weight(n: PrimExpr, output: PrimExpr) -> PrimExpr:
        distance = tap(n, output).astype(work) - at.of(output).astype(work)
        found = linear_weight(distance) if cubic_a is None else cubic_weight(distance, cubic_a)
        is_inside = tirx.all(tap(n, output) >= 0, tap(n, output) < number(at.extent, "float32"))
        return tirx.Select(is_inside, found, number(0, work)) if exclude_outside else found

    positions = compute([count, at.size], lambda i: at.held(tap(*i)), stored=True)
    raw = compute([count, at.size], lambda i: weight(*i), stored=True)
    weights = raw
    if exclude_outside:
        weights = compute([count, at.size], lambda i: raw(*i) / sum(raw(n, i[1]) for n in range(count)), stored=True)

    def element(i: Indices) -> PrimExpr:
        return sum(widen(x(*replaced(i, axis, positions(n, i[axis])))) * weights(n, i[axis]) for n in range(count))

    return compute(replaced(shape_of(x), axis, at.size), element)
