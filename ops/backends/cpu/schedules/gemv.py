"""GEMV: a few rows times a large matrix. Memory is the limit, so the matrix is read once, along its rows."""

from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.gemm.contraction import contraction
from ops.backends.cpu.gemm.products import as_product
from ops.backends.cpu.maths.arithmetic import add, multiply_add
from ops.backends.cpu.schedules.loops import ceil_div, lanes_from, serial, strip_start, worthwhile_tasks
from ops.ir.dimensions import is_static
from ops.ir.nests import Nest

# Rows of the matrix that are read side by side, for each visit to the running sums.
STREAMS = 4
VECTORS_PER_STEP = 4


def gemv(codes: list[Code], nest: Nest) -> None:
    code, product = codes[-1], as_product(nest)
    if (
        product is None
        or len(product.depth) != 1
        or not is_static(nest.depth, product.row.extent, product.column.extent)
        or product.column.extent < code.lanes(product.right.dtype) * VECTORS_PER_STEP
    ):
        contraction(codes, nest)
        return
    dtype, (along,), rows, columns = product.right.dtype, product.depth, product.row, product.column
    lanes = code.lanes(dtype) * VECTORS_PER_STEP
    # The sums of this many vectors stay in the first cache.
    block = max(1, code.target.l1_bytes // 2 // (code.target.vector_bytes * VECTORS_PER_STEP) // rows.extent)
    sums = code.scratch(dtype, block * rows.extent * lanes)
    start, end = code.share(ceil_div(columns.extent, lanes), worthwhile_tasks(code, nest))

    with (
        serial(code, product.batch + product.outer_rows) as outer,
        code.loop((end - start + (block - 1)) / block) as number,
    ):
        first = start + number * block
        count = (end - first).at_most(block)

        def cells(vector: Value) -> list[tuple[Places, Value]]:
            """Each row's places for a vector, and where its sum is kept."""
            column = {columns.axis: lanes_from(strip_start(first + vector, lanes, columns.extent), lanes)}
            return [
                (outer | column | {rows.axis: Place().shifted(n)}, (vector * rows.extent + n) * lanes)
                for n in range(rows.extent)
            ]

        def take(top: Place, terms: int) -> None:
            depths = [{along.axis: top.shifted(n)} for n in range(terms)]
            with code.loop(count) as vector:
                for places, address in cells(vector):
                    part = code.as_value(0, dtype)
                    for emitter in (Emitter(code, places | depth) for depth in depths):
                        part = multiply_add(emitter.value(product.left), emitter.value(product.right), part)
                    sums.store(address, add(sums.load(address, lanes), part))

        with code.loop(count * rows.extent) as cell:
            sums.store(cell * lanes, code.as_value(0, dtype).spread(lanes))
        steps, tail = divmod(along.extent, STREAMS)
        with code.loop(steps) as step:
            take(Place(step * STREAMS), STREAMS)
        take(Place().shifted(steps * STREAMS), int(tail))
        with code.loop(count) as vector:
            for places, address in cells(vector):
                Emitter(code, places, sums.load(address, lanes)).store(nest.output, nest.value)
