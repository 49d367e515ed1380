"""Read a nest as a product of matrices, and choose its tiles."""

from dataclasses import dataclass

from ops.backends.cpu.schedules.loops import ceil_div
from ops.backends.gpu.schedules.loops import size_of
from ops.ir.expressions import Expr, varies_with
from ops.ir.nests import Loop, Nest

# With fewer rows, columns or terms, a tile would be mostly empty.
MIN_SIDE = 8
# A large GPU, in round numbers: its cores, each one's multiply-adds a cycle, and the cycles of a load and a launch.
CORES, LANES, LOAD_CYCLES, LAUNCH_CYCLES = 108, 64, 500, 4000
BYTES_A_CYCLE = 1000
SHARES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
STEP_BYTES = 64


@dataclass(frozen=True)
class Product:
    """`output[batch, rows, columns] = sum(left[batch, rows, depth] * right[batch, depth, columns])`

    A convolution is one too: its rows are pixels, and its `left` reads the image where the window lies.
    """

    left: Expr
    right: Expr
    batch: list[Loop]
    rows: list[Loop]
    columns: list[Loop]


def as_product(nest: Nest) -> Product | None:
    if nest.source is None or (nest.combine, nest.source.op) != ("add", "multiply") or not nest.loops:
        return None
    # The columns are densest in the output.
    left, right = sorted(nest.source.args, key=lambda operand: varies_with(operand, nest.loops[-1].axis))
    rows = [loop for loop in nest.loops if not varies_with(right, loop.axis)]
    batch = [loop for loop in nest.loops if loop not in rows and varies_with(left, loop.axis)]
    columns = [loop for loop in nest.loops if loop not in rows + batch]
    is_wide = min(size_of(rows), size_of(columns), nest.depth) >= MIN_SIDE
    return Product(left, right, batch, rows, columns) if is_wide else None


@dataclass(frozen=True)
class Tile:
    """The outputs of a work-group, and those of each work-item."""

    rows: int
    columns: int
    item_rows: int
    item_columns: int

    @property
    def items(self) -> int:
        return self.rows // self.item_rows * self.columns // self.item_columns

    def count(self, product: Product) -> int:
        across = ceil_div(size_of(product.rows), self.rows) * ceil_div(size_of(product.columns), self.columns)
        return size_of(product.batch) * across


TILES = (
    Tile(128, 64, 8, 4),
    Tile(64, 64, 4, 4),
    Tile(64, 32, 4, 4),
    Tile(32, 64, 4, 4),
    Tile(128, 16, 4, 4),
    Tile(32, 32, 2, 4),
    Tile(16, 64, 2, 4),
)


def terms_a_step(product: Product) -> int:
    """The largest tile then stays within the 32 KiB of local memory that OpenCL promises."""
    return STEP_BYTES // max(product.left.dtype.itemsize, 4)


def best_tiling(nest: Nest, product: Product) -> tuple[Tile, int]:
    """The tile, and how many work-groups share its terms. Late layers have too few tiles to fill a GPU otherwise."""
    terms = terms_a_step(product)

    def cycles(tiling: tuple[Tile, int]) -> float:
        tile, shares = tiling
        local_reads = tile.items * (tile.item_rows + tile.item_columns) / 2
        step = terms * (tile.rows * tile.columns + local_reads) / LANES
        busiest = ceil_div(tile.count(product) * shares, CORES)
        second_pass = LAUNCH_CYCLES + 2 * 4 * shares * nest.points / BYTES_A_CYCLE
        return ceil_div(nest.depth, terms * shares) * (LOAD_CYCLES + busiest * step) + second_pass * (shares > 1)

    return min(((tile, shares) for shares in SHARES for tile in TILES), key=cycles)
