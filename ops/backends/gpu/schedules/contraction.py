"""Matrix products and convolutions in tiles, with what follows them computed from registers.

In each step a work-group fetches the next terms of both operands, multiplies those of the step before from local
memory, and puts the new ones in its other half. So loads overlap arithmetic, and a step has one barrier.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ops.backends.cpu.schedules.loops import ceil_div
from ops.backends.gpu.code import Code
from ops.backends.gpu.emitter import Emitter, Places
from ops.backends.gpu.primitives import Scalar, apply
from ops.backends.gpu.schedules.loops import Packer, in_two_passes, reduced_of, size_of, stride_along, unravel
from ops.backends.gpu.schedules.reduction import reduction
from ops.backends.gpu.schedules.runs import VECTOR, Run, outer_loads
from ops.backends.gpu.schedules.tiles import Product, Tile, best_tiling, terms_a_step
from ops.ir.expressions import Expr
from ops.ir.indices import Axis
from ops.ir.nests import Loop, Nest


def contraction(nest: Nest, product: Product, packer: Packer) -> list[Code]:
    tile, shares = best_tiling(nest, product)
    terms = terms_a_step(product)
    steps = ceil_div(nest.depth, terms * shares)
    shares = ceil_div(nest.depth, terms * steps)
    share = Loop(Axis(shares), shares)
    nest, second = in_two_passes(nest, share)

    code = Code(tile.count(product) * shares, tile.items)
    down = _tiles_over(product.rows, tile.rows)
    across = _tiles_over(product.columns, tile.columns)
    places = unravel(code, "group", [*product.batch, share, down, across])
    first_row, first_column = f"{places[down.axis]} * {tile.rows}", f"{places[across.axis]} * {tile.columns}"

    def operand(value: Expr, lines: list[Loop], first: str, width: int) -> _Operand:
        value = packer.pack(value, [*product.batch, *nest.reduce_loops, *lines])
        return _Operand(code, value, lines, nest.reduce_loops, first, width, terms)

    left = operand(product.left, product.rows, first_row, tile.rows)
    right = operand(product.right, product.columns, first_column, tile.columns)
    sums = _Sums(code, tile, product.left.dtype)
    with code.loop(steps + 1) as step:
        first_term = code.let("int", f"({places[share.axis]} * {steps} + {step}) * {terms}")
        with code.each_item():
            with code.block(f"if ({step} < {steps})"):
                for each in (left, right):
                    each.fetch(places, first_term)
            with code.block(f"if ({step} > 0)"), code.loop(terms, unroll=True) as number:
                sums.add(left, right, f"({step} - 1) % 2", number)
            with code.block(f"if ({step} < {steps})"):
                for each in (left, right):
                    each.publish(places, first_term, f"{step} % 2")
        code.line("LOCAL_BARRIER;")
    with code.each_item():
        sums.store(nest, product, places, first_row, first_column)
    return [code, *(reduction(second, along_terms=False) if second else ())]


def _tiles_over(loops: list[Loop], width: int) -> Loop:
    count = ceil_div(size_of(loops), width)
    return Loop(Axis(count), count)


class _Operand:
    """`width` lines of a matrix, which are rows of the left one or columns of the right, by the `terms` of one step."""

    def __init__(
        self, code: Code, value: Expr, lines: list[Loop], depth: list[Loop], first_line: str, width: int, terms: int
    ) -> None:
        self.code, self.value, self.lines, self.depth = code, value, lines, depth
        self.first_line, self.width, self.terms = first_line, width, terms
        # Neighbouring work-items fetch neighbouring runs, in the direction that the operand is dense in.
        self.along_terms = stride_along(value, depth) < stride_along(value, lines)
        self.count = width * terms // code.items
        self.held = {load: code.private(load.dtype, self.count) for load in outer_loads(value)}
        # The padding spreads a tile's lines over the banks of local memory.
        self.tile = code.local(value.dtype, 2 * terms * (width + VECTOR))

    def at(self, half: str, term: str, line: str) -> str:
        return f"{self.tile}[({half} * {self.terms} + {term}) * {self.width + VECTOR} + {line}]"

    def fetch(self, outer: Places, first_term: str) -> None:
        """Only the loads. To use what they give would be to wait for them."""
        with self._runs(outer, first_term) as (run, slot, _, _):
            for load, array in self.held.items():
                run.load(load, array, slot)

    def publish(self, outer: Places, first_term: str, half: str) -> None:
        code = self.code
        with self._runs(outer, first_term) as (run, slot, line, term), code.loop(run.length, unroll=True) as within:
            loaded = {load: f"{array}[{slot} + {within}]" for load, array in self.held.items()}
            value = Emitter(code, run.at(within), loaded).value(self.value)
            place = (f"{term} + {within}", line) if self.along_terms else (term, f"{line} + {within}")
            code.line(f"{self.at(half, *place)} = {first_term} + {term} < {size_of(self.depth)} ? {value} : 0;")

    @contextmanager
    def _runs(self, outer: Places, first_term: str) -> Iterator[tuple[Run, str, str, str]]:
        """Each run of this work-item, with its start among those that it holds, and its line and term in the tile.

        A run past the end repeats the last one. Such lines are never stored, and such terms count as 0.
        """
        code, side = self.code, self.terms if self.along_terms else self.width
        dense = (self.depth if self.along_terms else self.lines)[-1]
        length = math.gcd(self.count, VECTOR, dense.extent)
        with code.loop(self.count // length, unroll=True) as number:
            start = code.let("uint32", f"({number} * {code.items} + item) * {length}")
            slow, fast = code.let("int", f"{start} / {side}"), code.let("int", f"{start} % {side}")
            line, term = (slow, fast) if self.along_terms else (fast, slow)
            places = dict(outer)
            for wanted, loops in ((f"{self.first_line} + {line}", self.lines), (f"{first_term} + {term}", self.depth)):
                last = size_of(loops) - (length if loops[-1] is dense else 1)
                places |= unravel(code, code.let("int", f"min({wanted}, {last})"), loops)
            yield Run(code, places, dense.axis, length), f"{number} * {length}", line, term


class _Sums:
    """A work-item's block of the tile."""

    def __init__(self, code: Code, tile: Tile, dtype: str) -> None:
        self.code, self.tile, self.dtype = code, tile, dtype
        items_across = tile.columns // tile.item_columns
        self.row = f"item / {items_across} * {tile.item_rows}"
        self.column = f"item % {items_across} * {tile.item_columns}"
        self.sums = code.kept(dtype, tile.item_rows * tile.item_columns)
        with code.each_item(), code.loop(tile.item_rows * tile.item_columns, unroll=True) as number:
            code.line(f"{self.sums}[{number}] = 0;")

    def add(self, left: _Operand, right: _Operand, half: str, term: str) -> None:
        code, tile = self.code, self.tile
        with code.loop(tile.item_rows, unroll=True) as row, code.loop(tile.item_columns, unroll=True) as column:
            factors = left.at(half, term, f"{self.row} + {row}"), right.at(half, term, f"{self.column} + {column}")
            total = self._sum(row, column)
            result = apply("multiply_add", self.dtype, *(Scalar(code, each, self.dtype) for each in factors), total)
            code.line(f"{total} = {result};")

    def store(self, nest: Nest, product: Product, outer: Places, first_row: str, first_column: str) -> None:
        code, tile, dense = self.code, self.tile, product.columns[-1]
        length = math.gcd(tile.item_columns, dense.extent)
        with code.loop(tile.item_rows, unroll=True) as row, code.loop(tile.item_columns, "0", length, True) as column:
            at_row = code.let("int", f"{first_row} + {self.row} + {row}")
            at_column = code.let("int", f"{first_column} + {self.column} + {column}")
            with code.block(f"if ({at_row} < {size_of(product.rows)} && {at_column} < {size_of(product.columns)})"):
                places = {**outer, **unravel(code, at_row, product.rows), **unravel(code, at_column, product.columns)}
                self._finish(nest, Run(code, places, dense.axis, length), row, column)

    def _finish(self, nest: Nest, run: Run, row: str, column: str) -> None:
        code, results = self.code, self.code.private(nest.value.dtype, run.length)
        arrays = {load: code.private(load.dtype, run.length) for load in outer_loads(nest.value)}
        for load, array in arrays.items():
            run.load(load, array)
        with code.loop(run.length, unroll=True) as within:
            known = {load: f"{array}[{within}]" for load, array in arrays.items()}
            known[reduced_of(nest)] = self._sum(row, f"{column} + {within}").text
            code.line(f"{results}[{within}] = {Emitter(code, run.at(within), known).value(nest.value)};")
        run.store(nest.output, results)

    def _sum(self, row: str, column: str) -> Scalar:
        return Scalar(self.code, f"{self.sums}[{row} * {self.tile.item_columns} + {column}]", self.dtype)
