"""Attention as one op, and what surrounds it in a decoder: rotary embeddings and the update of a KV cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tvm import te, tirx

from opforge.plugin import DTYPES, Definition
from ops.ir.dimensions import Dim
from ops.library import tensors
from ops.library.computes import (
    Indices,
    PrimExpr,
    as_expr,
    broadcast_index,
    broadcast_shape,
    compute,
    dtype_of,
    extern,
    in_range,
    number,
    primitive,
    reduce_axes,
    replaced,
    shape_of,
)

# A key whose mask is this far below the largest of its row has no weight, whatever its score.
HIDING_GAP = 2.0**96
# What a row gives that sees no key. With "no_nan", so does a row whose softmax is NaN.
OnEmpty = Literal["nan", "zero", "no_nan"]


@dataclass(frozen=True)
class Modifier:
    """A primitive on each score, which is its argument at `position`. Its `count` others are the op's next operands."""

    primitive: str
    position: int
    count: int


def modified(score: PrimExpr, modifiers: Sequence[Modifier], operands: Iterator[PrimExpr]) -> PrimExpr:
    for each in modifiers:
        arguments = [next(operands) for _ in range(each.count)]
        arguments.insert(each.position, score)
        score = tirx.Select(*arguments) if each.primitive == "where" else primitive(each.primitive, *arguments)
    return score


def element_at(x: te.Tensor, index: Indices, space: Sequence[Dim]) -> PrimExpr:
    return x(*broadcast_index(shape_of(x), index, space))


@dataclass(frozen=True)
class Operands:
    """Those of the op, to be read by sequence, head, query and key.

    `query` is [sequences, heads, queries, depth]. `key` and `value` have keys in place of queries, and a head for each
    group of the query's. A query sees the keys from `first` up to `end`, which broadcast to [sequences, heads, queries,
    1]. A head's `sink` is one more score, whose value is 0. The `others`, for the modifiers, broadcast to the scores.
    """

    query: te.Tensor
    key: te.Tensor
    value: te.Tensor
    first: te.Tensor | None
    end: te.Tensor | None
    sink: te.Tensor | None
    others: Sequence[te.Tensor]

    @property
    def space(self) -> tuple[Dim, ...]:
        return (*shape_of(self.query)[:3], shape_of(self.key)[2])

    @property
    def result_shape(self) -> tuple[Dim, ...]:
        """A query's heads lie side by side, as the next layer takes them."""
        sequences, heads, queries, _ = self.space
        return sequences, queries, heads * shape_of(self.value)[3]

    def shared(self, x: te.Tensor, index: Indices, column: PrimExpr) -> PrimExpr:
        """Of the keys or the values."""
        sequence, head, _, key = index
        heads, own = self.space[1], shape_of(x)[1]
        return x(
            sequence, head if heads == own else 0 if own == 1 else in_range(head // (heads // own), own), key, column
        )

    def score(self, product: PrimExpr, index: Indices, modifiers: Sequence[Modifier]) -> PrimExpr:
        return modified(product, modifiers, (element_at(x, index, self.space) for x in self.others))

    def bounds(self, index: Indices) -> list[PrimExpr]:
        pairs = (self.first, 0), (self.end, self.space[3])
        return [as_expr(n) if x is None else element_at(x, index, self.space).astype("int64") for x, n in pairs]

    def sink_of(self, head: PrimExpr) -> PrimExpr:
        return number(-math.inf, "float32") if self.sink is None else self.sink(head)


def operands_of(inputs: Sequence[Any]) -> Operands:
    return Operands(*inputs[:6], others=inputs[6:])  # type: ignore[misc]


def _attention(*inputs: Any, scale: float, modifiers: tuple[Modifier, ...], on_empty: OnEmpty) -> te.Tensor:
    x = operands_of(inputs)
    (d, t), zero = reduce_axes([shape_of(x.query)[3], x.space[3]]), number(0, "float32")
    products = compute(x.space, lambda i: te.sum(x.query(*i[:3], d) * x.shared(x.key, i, d), axis=d))

    def score(i: Indices) -> PrimExpr:
        (first, end), scaled = x.bounds(i), primitive("multiply", products(*i), scale)
        return tirx.Select(
            tirx.all(i[3] >= first, i[3] < end), x.score(scaled, i, modifiers), number(-math.inf, "float32")
        )

    def weight(value: PrimExpr, i: Indices) -> PrimExpr:
        peak = primitive("maximum", peaks(*i[:3], 0), x.sink_of(i[1]))
        return primitive(
            "exp",
            primitive("subtract", value, tirx.Select(primitive("equal", peak, -math.inf, dtype="bool"), zero, peak)),
        )

    peaks = tensors.reduce(scores := compute(x.space, score), "maximum", [3])
    totals = tensors.reduce(weights := compute(x.space, lambda i: weight(scores(*i), i)), "add", [3])
    by_head = (*x.space[:3], shape_of(x.value)[3])
    sums = compute(by_head, lambda i: te.sum(weights(*i[:3], t) * x.shared(x.value, (*i[:3], t), i[3]), axis=t))

    def mean(i: Indices) -> PrimExpr:
        total = primitive("add", totals(*i[:3], 0), weight(x.sink_of(i[1]), i))
        is_seen = primitive("greater" if on_empty == "no_nan" else "not_equal", total, 0, dtype="bool")
        quotient = primitive("divide", sums(*i), total)
        return quotient if on_empty == "nan" else tirx.Select(is_seen, quotient, zero)

    return tensors.reshape(tensors.transpose(compute(by_head, mean), [0, 2, 1, 3]), x.result_shape)


def _visible_keys(*operands: te.Tensor, modifiers: tuple[Modifier, ...]) -> list[te.Tensor]:
    """For modifiers that only mask: the first key of each row that they leave any weight, and the end of those."""
    space = broadcast_shape(*map(shape_of, operands))
    rows, (t,) = (*space[:-1], 1), reduce_axes(space[-1:])

    def mask(row: Indices) -> PrimExpr:
        return modified(number(0, "float32"), modifiers, (element_at(x, (*row[:-1], t.var), space) for x in operands))

    peaks, place = compute(rows, lambda i: te.max(mask(i), axis=t)), t.var.astype("int32")

    def unless_hidden(row: Indices, value: PrimExpr, other: Dim) -> PrimExpr:
        is_hidden = primitive("less", mask(row), primitive("subtract", peaks(*row), HIDING_GAP), dtype="bool")
        return tirx.Select(is_hidden, number(other, "int32"), value)

    return [
        compute(rows, lambda i: te.min(unless_hidden(i, place, space[-1]), axis=t)),
        compute(rows, lambda i: te.max(unless_hidden(i, place + 1, 0), axis=t)),
    ]


def _rotary(
    x: te.Tensor, positions: te.Tensor, cos: te.Tensor, sin: te.Tensor, *, width: int, interleaved: bool
) -> te.Tensor:
    """Turn the first `width` of [sequences, heads, tokens, depth] in pairs, by each token's row of the tables."""
    *rows, depth = shape_of(x)

    def turned(side: int) -> te.Tensor:
        def element(i: Indices) -> PrimExpr:
            columns = (2 * i[3], 2 * i[3] + 1) if interleaved else (i[3], i[3] + width // 2)
            position = element_at(positions, (i[0], i[2]), rows[::2]).astype("int64")
            real, imaginary = (x(*i[:3], column) for column in columns)
            factors = [cos(position, i[3]), sin(position, i[3])][:: -1 if side else 1]
            return primitive("add" if side else "subtract", real * factors[0], imaginary * factors[1])

        return compute((*rows, width // 2), element)

    parts = [turned(0), turned(1)]
    if interleaved:
        pairs = tensors.concat([compute((*rows, width // 2, 1), lambda i, y=y: y(*i[:4])) for y in parts], 4)  # type: ignore[misc]
        parts = [tensors.reshape(pairs, (*rows, width))]
    return tensors.concat([*parts, compute((*rows, depth - width), lambda i: x(*i[:3], i[3] + width))], 3)


def _cache_update(past: te.Tensor, new: te.Tensor, starts: te.Tensor, *, axis: int, length: Dim) -> te.Tensor:
    """Each sequence keeps its past up to its start. The new rows follow, and then zeros."""

    def element(i: Indices) -> PrimExpr:
        row = i[axis] - starts(i[0])
        later = tirx.if_then_else(row < shape_of(new)[axis], new(*replaced(i, axis, row)), number(0, dtype_of(new)))
        return tirx.if_then_else(row < 0, past(*i), later)

    return compute(replaced(shape_of(new), axis, length), element, stored=True)


def _append(new: te.Tensor, starts: te.Tensor | None, *, axis: int, length: Dim, capacity: int) -> te.Tensor:
    """The same in place, in a result that has the past already. Without `starts`, the new rows end at `length`."""
    shape, operands = replaced(shape_of(new), axis, capacity), [new] if starts is None else [new, starts]
    return extern("append", shape, dtype_of(new), *operands, axis=axis, length=length)


ATTENTION = Definition("attention", _attention)
VISIBLE_KEYS = Definition("visible_keys", _visible_keys)
ROTARY = Definition("rotary", _rotary, fails_on={1: "bad_index"})
CACHE_UPDATE = Definition("cache_update", _cache_update, dtypes=DTYPES)
APPEND = Definition("append", _append, dtypes=DTYPES)
