"""Attention, a block of keys at a time, so that no score leaves the cache.

Many queries go in register tiles against packed keys and values. A few go one by one, and read those where they lie.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import get_args

import numpy as np

from ops.backends.cpu.code import Code, Register, Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.schedules.loops import (
    WORK_PER_TASK,
    ceil_div,
    fold_each,
    lanes_from,
    places_of,
    power_of_two_within,
    unflatten,
    unrolled,
    versions,
)
from ops.backends.cpu.schedules.online_softmax import OnlineSoftmax
from ops.backends.cpu.schedules.packing import transposed
from ops.ir.dimensions import Dim, at_most, maximum, minimum, most
from ops.ir.expressions import Expr, expr, rewritten
from ops.ir.nests import Nest
from ops.library.attention import OnEmpty

# The leaf that stands for a scaled product, in the expression of a score.
SCORE = "score"
BLOCK_KEYS = 256
# The queries that share one packing of the keys. With fewer heads than MIN_UNITS, they may be as few as the least.
MAX_CHUNK, LEAST_CHUNK, MIN_UNITS = 288, 48, 8
# Up to this many do not pay for packing.
FEW_QUERIES = 5
# Vectors of one query's result that are summed at once.
MAX_ROW_VECTORS = 8


def attention(codes: list[Code], nest: Nest) -> None:
    for are_few in versions(codes[-1], at_most(nest.loops[1].extent, FEW_QUERIES)):
        (_Rows if are_few else _Tiles)(codes[-1], nest).emit()


def _starts(extent: int, lanes: int) -> list[int]:
    """Of the vectors that cover it. The last overlaps the one before."""
    return [min(start, extent - lanes) for start in range(0, extent, lanes)]


class _Attention:
    """It holds `rows` queries at a time, each with the undivided sum of its values."""

    def __init__(self, code: Code, nest: Nest, rows: int, height: int, vectors: int) -> None:
        assert nest.source is not None
        self.code, self.nest, self.lanes = code, nest, code.lanes("float32")
        self.sequence, self.query, self.column = nest.loops
        self.head, self.key, self.depth, self.width = nest.reduce_loops
        self.query_term, self.key_term, self.value_term, score, *others = nest.source.args
        self.first_term, self.end_term, self.sink_term, self.scale_term, on_empty = others
        self.on_empty = get_args(OnEmpty)[on_empty.data]
        self.score = rewritten(score, lambda node: expr("reduced", node.dtype) if node.op == SCORE else None)
        self.terms, columns = int(self.depth.extent), int(self.width.extent)
        self.value_lanes = min(self.lanes, power_of_two_within(columns))
        self.value_starts = _starts(columns, self.value_lanes)
        self.strip = vectors * self.lanes
        self.block = min(BLOCK_KEYS, ceil_div(max(most(self.key.extent), 1), self.strip) * self.strip)
        self.softmax = OnlineSoftmax(code, rows, height, self.block, self.strip, self.key.extent)
        self.queries = code.scratch("float32", rows * self.terms)
        self.sums = code.scratch("float32", rows * len(self.value_starts) * self.value_lanes)
        self.keys = code.as_value(self.key.extent, "int64")

    def share(self, units: Dim) -> tuple[Value, Value]:
        pairs = math.prod(loop.extent for loop in (self.sequence, self.head, self.query, self.key))
        return self.code.share(units, pairs * (self.terms + self.width.extent) // self.lanes // WORK_PER_TASK)

    def read(self, term: Expr, at: Places, **more: Place) -> Value:
        return Emitter(self.code, at | {getattr(self, name).axis: place for name, place in more.items()}).value(term)

    def key_at(self, number: Value) -> Place:
        """Past the end, the last one stands in."""
        return Place(number.at_most(self.keys - 1))

    def sum_at(self, row: Value, vector: Value | int) -> Value:
        return (row * len(self.value_starts) + vector) * self.value_lanes

    def begin(self, row: Value, at: Places) -> tuple[Value, Value]:
        """It gives the first key that the query sees, and their end."""
        code, lanes = self.code, min(self.lanes, power_of_two_within(self.terms))
        for start in _starts(self.terms, lanes):
            terms = self.read(self.query_term, at, depth=Place(None, np.arange(start, start + lanes))).spread(lanes)
            self.queries.store(row * self.terms + start, terms * self.read(self.scale_term, at))
        with code.loop(len(self.value_starts)) as vector:
            self.sums.store(self.sum_at(row, vector), code.as_value(0, "float32").spread(self.value_lanes))
        self.softmax.begin(row, self.read(self.sink_term, at))
        end = self.read(self.end_term, at).at_most(self.keys).at_least(0)
        return self.read(self.first_term, at).at_least(0).at_most(end), end

    def weigh(
        self,
        row: Value,
        line: Value | int,
        at: Places,
        origin: Value,
        strips: tuple[Value, Value],
        seen: Sequence[Value],
    ) -> Value:
        def modify(place: Value, scores: Value) -> Value:
            keys = {self.key.axis: lanes_from(origin + place, scores.lanes)}
            return Emitter(self.code, at | keys, scores).value(self.score)

        within = seen[0] - origin, seen[1] - origin
        return self.softmax.weigh(row, line, strips, within, None if self.score.op == "reduced" else modify)

    def values_at(self, at: Places, key: Value, start: int) -> Value:
        columns = Place(None, np.arange(start, start + self.value_lanes))
        return self.read(self.value_term, at, key=Place(key), width=columns).spread(self.value_lanes)

    def add_to_sums(self, row: Value, first_vector: Value | int, factor: Value, more: Sequence[Register]) -> None:
        for n, register in enumerate(more):
            place = self.sum_at(row, first_vector + n)
            self.sums.store(place, self.sums.load(place, self.value_lanes).fma(factor, register.get()))

    def finish(self, row: Value, at: Places) -> None:
        total, head = self.softmax.totals.load(row), at[self.head.axis].base
        assert head is not None
        is_seen = total > 0 if self.on_empty == "no_nan" else ~total.equals(0)
        # With no key at all, the sum has no terms.
        is_seen = self.keys > 0 if self.on_empty == "nan" else is_seen
        inverse = 1 / total
        for vector, start in enumerate(self.value_starts):
            means = is_seen.where(self.sums.load(self.sum_at(row, vector), self.value_lanes) * inverse, 0)
            columns = {self.column.axis: lanes_from(head * self.width.extent, self.value_lanes).shifted(start)}
            Emitter(self.code, at | columns, means).store(self.nest.output, self.nest.value)


class _Rows(_Attention):
    def __init__(self, code: Code, nest: Nest) -> None:
        super().__init__(code, nest, 1, 1, 1)

    def emit(self) -> None:
        code, loops = self.code, (self.sequence, self.head, self.query)
        extents, row = [loop.extent for loop in loops], code.as_value(0, "int64")
        start, end = self.share(math.prod(extents))
        with code.loop(end, start) as unit:
            seen = self.begin(row, at := places_of(loops, unflatten(unit, extents)))
            with code.loop((seen[1] - seen[0] + (self.block - 1)) / self.block) as number:
                origin = seen[0] + number * self.block
                count = (seen[1] - origin).at_most(self.block)
                strips = (count + (self.strip - 1)) / self.strip
                with code.loop(strips) as strip:
                    place = strip * self.strip
                    self.softmax.scores.store(self.softmax.start_of(0) + place, self._dots(at, origin + place))
                factor = self.weigh(row, 0, at, origin, (row, strips), seen)
                for first in range(0, len(self.value_starts), MAX_ROW_VECTORS):
                    self.add_to_sums(row, first, factor, self._weighted(at, origin, count, first))
            self.finish(row, at)

    def _dots(self, at: Places, first_key: Value) -> Value:
        code, lanes = self.code, math.gcd(self.lanes, self.terms)
        keys = [self.key_at(first_key + n) for n in range(self.strip)]
        totals = [code.register("float32", lanes, 0) for _ in keys]
        with code.loop(self.terms // lanes) as step:
            terms = self.queries.load(step * lanes, lanes)
            for key, total in zip(keys, totals, strict=True):
                total.set(
                    terms.fma(self.read(self.key_term, at, key=key, depth=lanes_from(step * lanes, lanes)), total.get())
                )
        return fold_each([total.get() for total in totals], "add")

    def _weighted(self, at: Places, origin: Value, count: Value, first_vector: int) -> list[Register]:
        starts = self.value_starts[first_vector : first_vector + MAX_ROW_VECTORS]
        totals = [self.code.register("float32", self.value_lanes, 0) for _ in starts]
        with self.code.loop(count) as key:
            weight = self.softmax.scores.load(self.softmax.start_of(0) + key)
            for start, total in zip(starts, totals, strict=True):
                total.set(weight.fma(self.values_at(at, origin + key, start), total.get()))
        return totals


class _Tiles(_Attention):
    VECTORS = 2

    def __init__(self, code: Code, nest: Nest) -> None:
        self.height = 12 if code.target.vector_registers > 16 else 6
        rows = min(ceil_div(most(nest.loops[1].extent), self.height) * self.height, MAX_CHUNK)
        super().__init__(code, nest, rows, self.height, self.VECTORS)
        self.firsts, self.ends = code.scratch("int64", rows), code.scratch("int64", rows)
        self.factors = code.scratch("float32", self.height)
        self.packed_keys = code.scratch("float32", self.block * self.terms)
        self.panels = ceil_div(len(self.value_starts), self.VECTORS)
        self.packed_values = code.scratch("float32", self.panels * self.block * self.VECTORS * self.value_lanes)

    def emit(self) -> None:
        code, height, queries = self.code, self.height, self.query.extent
        heads = maximum(self.sequence.extent * self.head.extent, 1)
        for_threads = minimum(ceil_div(MIN_UNITS, heads), queries // LEAST_CHUNK)
        chunks, tiles = maximum(maximum(ceil_div(queries, MAX_CHUNK), for_threads), 1), ceil_div(queries, height)
        extents = [self.sequence.extent, self.head.extent, chunks]
        start, end = self.share(math.prod(extents))
        with code.loop(end, start) as unit:
            *outer, turn = unflatten(unit, extents)
            # Early and late chunks alternate, since under a causal mask the late ones take longer.
            chunk = (turn % 2).equals(0).where(turn / 2, (chunks - 1) - turn / 2)
            first_tile, end_tile = chunk * tiles / chunks, (chunk + 1) * tiles / chunks
            self._chunk(places_of((self.sequence, self.head), outer), first_tile * height, end_tile - first_tile)

    def _chunk(self, head: Places, first_query: Value, tiles: Value) -> None:
        code, rows = self.code, tiles * self.height

        def at(row: Value) -> Places:
            """The last tile is filled up with the last query."""
            return head | {self.query.axis: Place((first_query + row).at_most(self.query.extent - 1))}

        with code.loop(rows) as row:
            for table, bound in zip((self.firsts, self.ends), self.begin(row, at(row)), strict=True):
                table.store(row, bound)
        first, end = self._seen_by(code.as_value(0, "int64"), rows)
        with code.loop((end - first + (self.block - 1)) / self.block) as number:
            origin = first + number * self.block
            count = (end - origin).at_most(self.block)
            self._pack_keys(head, origin, count)
            self._pack_values(head, origin, count)
            with code.loop(tiles) as tile:
                top = tile * self.height
                low, high = (each - origin for each in self._seen_by(top, self.height))
                low, high = low.at_least(0), high.at_most(count)
                with code.when(low < high):
                    strips = low / self.strip, (high + (self.strip - 1)) / self.strip
                    with code.loop(strips[1], strips[0]) as strip:
                        self._scores(top, strip)
                    with code.loop(self.height) as line:
                        seen = [table.load(top + line) for table in (self.firsts, self.ends)]
                        self.factors.store(line, self.weigh(top + line, line, at(top + line), origin, strips, seen))
                    weighted = partial(self._weighted, top, low, high)
                    with code.loop(len(self.value_starts) // self.VECTORS) as panel:
                        weighted(panel, self.VECTORS)
                    if rest := len(self.value_starts) % self.VECTORS:
                        weighted(code.as_value(self.panels - 1, "int64"), rest)
        with code.loop(rows.at_most(code.as_value(self.query.extent, "int64") - first_query)) as row:
            self.finish(row, at(row))

    def _seen_by(self, top: Value, rows: Value | int) -> tuple[Value, Value]:
        first, end = self.code.register("int64", 1, self.keys), self.code.register("int64", 1, 0)
        with self.code.loop(rows) as line:
            first.set(first.get().at_most(self.firsts.load(top + line)))
            end.set(end.get().at_least(self.ends.load(top + line)))
        return first.get(), end.get()

    def _pack_keys(self, head: Places, origin: Value, count: Value) -> None:
        """As [strips, depth, keys of a strip]."""
        code, lanes = self.code, self.lanes
        with code.loop((count + (self.strip - 1)) / self.strip * self.VECTORS) as vector:
            place = vector / self.VECTORS * (self.terms * self.strip) + vector % self.VECTORS * lanes
            keys = [self.key_at(origin + vector * lanes + n) for n in range(lanes)]
            side = lanes if self.terms >= lanes else 1
            with code.loop(ceil_div(self.terms, side)) as step:
                start = (step * side).at_most(self.terms - side)
                rows = [
                    self.read(self.key_term, head, key=key, depth=lanes_from(start, side)).spread(side) for key in keys
                ]
                for n, terms in enumerate(transposed(rows) if side > 1 else [code.join(rows)]):
                    self.packed_keys.store(place + (start + n) * self.strip, terms)

    def _pack_values(self, head: Places, origin: Value, count: Value) -> None:
        with self.code.loop(count) as key:
            for number, start in enumerate(self.value_starts):
                panel, vector = divmod(number, self.VECTORS)
                place = ((key + panel * self.block) * self.VECTORS + vector) * self.value_lanes
                self.packed_values.store(place, self.values_at(head, origin + key, start))

    def _registers(self, vectors: int, lanes: int) -> list[list[Register]]:
        return [[self.code.register("float32", lanes, 0) for _ in range(vectors)] for _ in range(self.height)]

    def _scores(self, top: Value, strip: Value) -> None:
        totals, lanes = self._registers(self.VECTORS, self.lanes), self.lanes
        queries, keys = top * self.terms, strip * (self.terms * self.strip)
        for term in unrolled(self.code, self.terms):
            right = [self.packed_keys.load(keys + term * self.strip + n * lanes, lanes) for n in range(self.VECTORS)]
            for line, registers in enumerate(totals):
                _take(registers, self.queries.load(queries + term + line * self.terms), right)
        for line, registers in enumerate(totals):
            for n, register in enumerate(registers):
                self.softmax.scores.store(self.softmax.start_of(line) + strip * self.strip + n * lanes, register.get())

    def _weighted(self, top: Value, low: Value, high: Value, panel: Value, vectors: int) -> None:
        totals, lanes = self._registers(vectors, self.value_lanes), self.value_lanes
        for key in unrolled(self.code, high, low):
            place = (panel * self.block + key) * (self.VECTORS * lanes)
            right = [self.packed_values.load(place + n * lanes, lanes) for n in range(vectors)]
            for line, registers in enumerate(totals):
                _take(registers, self.softmax.scores.load(key + self.softmax.start_of(line)), right)
        for line, registers in enumerate(totals):
            self.add_to_sums(top + line, panel * self.VECTORS, self.factors.load(line), registers)


def _take(totals: Sequence[Register], left: Value, right: Sequence[Value]) -> None:
    for total, each in zip(totals, right, strict=True):
        total.set(left.fma(each, total.get()))
