"""Weights that have one layout for every target and every reader: panels of columns, with 4 or 8 bits or floats.

A product and a look-up of rows read the same bytes, so tied weights are stored once.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from tvm import te, tirx

from opforge.plugin import Definition
from ops.ir.dimensions import ceil_divide
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, number, primitive, reduce_axes, shape_of
from ops.paging import spilled

PANEL_COLUMNS = 32
WORD_BITS = 32
# A block of activations is rounded to this many steps on either side of 0.
STEPS = 127
# The range of a block counts as no less, so that its inverse is finite.
LEAST_RANGE = 2.0**-100


@dataclass(frozen=True)
class Panels:
    """`weights` is [panels, words, columns], where an integer's word holds a column's next terms, lowest bits first.

    `scales` and `zero_points` are [panels, blocks, columns]. Without the latter, all blocks have `zero_point`.
    """

    weights: np.ndarray
    scales: np.ndarray | None = None
    zero_points: np.ndarray | None = None
    bits: int = 0
    block_size: int = 1
    zero_point: int = 0

    @classmethod
    def of_floats(cls, rows: np.ndarray) -> "Panels":
        """Each row of the matrix becomes a column."""
        return cls(_in_panels(_narrowest(rows)))

    @classmethod
    def of_blocks(cls, blocks: np.ndarray, scales: np.ndarray, zero_points: np.ndarray, bits: int) -> "Panels":
        """From the bytes of [columns, blocks, bytes]. The zero points broadcast against the scales."""
        words = _in_panels(np.ascontiguousarray(blocks).reshape(len(blocks), -1).view("uint32"))
        block_size, first = blocks.shape[-1] * 8 // bits, zero_points.flat[0]
        if first in range(2**bits) and (zero_points == first).all():
            return cls(words, _in_panels(_narrowest(scales)), None, bits, block_size, int(first))
        zero_points = np.broadcast_to(zero_points, scales.shape)
        narrow = zero_points.astype("uint8") if np.isin(zero_points, range(256)).all() else _narrowest(zero_points)
        return cls(words, _in_panels(_narrowest(scales)), _in_panels(narrow), bits, block_size)

    @property
    def arrays(self) -> list[np.ndarray | None]:
        return [self.weights, self.scales, self.zero_points]

    @property
    def attrs(self) -> dict[str, Any]:
        return {"bits": self.bits, "block_size": self.block_size, "zero_point": self.zero_point}


def _in_panels(rows: np.ndarray) -> np.ndarray:
    if spare := -len(rows) % PANEL_COLUMNS:
        rows = np.pad(rows, [(0, spare), (0, 0)])
    return spilled(np.ascontiguousarray(rows.reshape(-1, PANEL_COLUMNS, rows.shape[1]).swapaxes(1, 2)))


@np.errstate(all="ignore")
def half_dtype_of(values: np.ndarray) -> type | None:
    """A float of 16 bits that holds every one of them."""
    parts = np.array_split(values, 64)
    return next((x for x in (ml_dtypes.bfloat16, np.float16) if all((y.astype(x) == y).all() for y in parts)), None)


def _narrowest(values: np.ndarray) -> np.ndarray:
    """In 16 bits, if no value changes. bfloat16 is given as its bits."""
    values = values.astype("float32", copy=False)
    half = half_dtype_of(values)
    return values.astype(half, order="C").view("float16" if half is np.float16 else "uint16") if half else values


def as_float(stored: PrimExpr) -> PrimExpr:
    is_bfloat16 = dtype_of(stored) == "uint16"
    return primitive("bfloat16_from_bits", stored, dtype="float32") if is_bfloat16 else stored.astype("float32")


def terms_a_word(bits: int) -> int:
    return WORD_BITS // bits if bits else 1


def _weight(
    column: PrimExpr,
    term: PrimExpr,
    weights: te.Tensor,
    scales: te.Tensor | None,
    zero_points: te.Tensor | None,
    *,
    bits: int,
    block_size: int,
    zero_point: int,
) -> PrimExpr:
    panel, lane, terms = column // PANEL_COLUMNS, column % PANEL_COLUMNS, terms_a_word(bits)
    word = weights(panel, term // terms, lane)
    if scales is None:
        return as_float(word)
    shifted = primitive("right_shift", word, (term % terms * bits).astype("uint32"))
    integer = primitive("bitwise_and", shifted, 2**bits - 1).astype("int32").astype("float32")
    zero = zero_point if zero_points is None else as_float(zero_points(panel, term // block_size, lane))
    scale = as_float(scales(panel, term // block_size, lane))
    return primitive("multiply", primitive("subtract", integer, zero), scale)


def _rounded_by_block(x: te.Tensor, block_size: int) -> te.Tensor:
    *rows, depth = shape_of(x)
    (k,) = reduce_axes([block_size])
    sizes = compute(
        (*rows, ceil_divide(depth, block_size)),
        lambda i: te.max(primitive("abs", x(*i[:-1], i[-1] * block_size + k)), axis=k),
    )

    def element(i: Indices) -> PrimExpr:
        size = primitive("maximum", sizes(*i[:-1], i[-1] // block_size), LEAST_RANGE)
        steps = primitive("rint", primitive("multiply", x(*i), primitive("divide", STEPS, size)))
        return primitive("multiply", steps, primitive("divide", size, STEPS))

    return compute(shape_of(x), element)


def _matmul(
    x: te.Tensor,
    weights: te.Tensor,
    scales: te.Tensor | None,
    zero_points: te.Tensor | None,
    *,
    rounds: bool,
    **layout: int,
) -> te.Tensor:
    """`x` has whole blocks, and the result whole panels. If it `rounds`, each block of `x` becomes int8."""
    *rows, depth = shape_of(x)
    left, (k,) = _rounded_by_block(x, layout["block_size"]) if rounds else x, reduce_axes([depth])
    return compute(
        (*rows, shape_of(weights)[0] * PANEL_COLUMNS),
        lambda i: te.sum(left(*i[:-1], k) * _weight(i[-1], k.var, weights, scales, zero_points, **layout), axis=k),
    )


def _rows(
    indices: te.Tensor,
    weights: te.Tensor,
    scales: te.Tensor | None,
    zero_points: te.Tensor | None,
    *,
    shape: tuple[int, int],
    is_checked: bool,
    **layout: int,
) -> te.Tensor:
    """Of a table of this `shape`. An index outside it fails the run if it `is_checked`, and else gives zeros."""
    count, width = shape

    def element(i: Indices) -> PrimExpr:
        index = indices(*i[:-1]).astype("int64")
        row = tirx.Select(index < 0, index + count, index)
        if is_checked:
            return _weight(primitive("checked_index", row, count), i[-1], weights, scales, zero_points, **layout)
        value = _weight(row, i[-1], weights, scales, zero_points, **layout)
        return tirx.if_then_else(tirx.all(row >= 0, row < count), value, number(0, "float32"))

    return compute((*shape_of(indices), width), element, stored=True)


PANEL_MATMUL = Definition("panel_matmul", _matmul)
PANEL_ROWS = Definition("panel_rows", _rows, fails_on={0: "bad_index"})
