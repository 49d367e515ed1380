"""Round the left operand of a product to int8, with a scale for each block of a row."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from opforge.graph import Tensor
from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter
from ops.backends.cpu.gemm.products import Product
from ops.backends.cpu.maths.bits import rounded
from ops.backends.cpu.schedules.loops import WORK_PER_TASK, fold, lanes_from, places_of, unflatten
from ops.library.panel_weights import LEAST_RANGE, STEPS

# Beside this number, a small whole one is the last bits.
WHOLE = 1.5 * 2**23


@dataclass(frozen=True)
class RoundedBlocks:
    """`sums` has a multiple of each block's sum, with which a zero point leaves the product's inner loop."""

    integers: Tensor
    scales: Tensor
    sums: Tensor


def round_blocks(code: Code, product: Product, block_size: int, factor: int, interleaves: bool) -> RoundedBlocks:
    """If it `interleaves`, the even terms of each eight come first, as the low halves of a word's bytes hold them."""
    loops, (along,), lanes = [*product.outer_rows, product.row], product.depth, code.lanes("float32")
    rows, blocks = math.prod(loop.extent for loop in loops), int(along.extent) // block_size
    result = RoundedBlocks(
        Tensor("rounded blocks", (rows, blocks, block_size), "int8"),
        Tensor("scales of blocks", (rows, blocks), "float32"),
        Tensor("sums of blocks", (rows, blocks), "float32"),
    )
    order = np.arange(block_size).reshape(-1, 4, 2).swapaxes(1, 2).ravel() if interleaves else np.arange(block_size)
    start, end = code.share(rows, 16 * rows * int(along.extent) // lanes // WORK_PER_TASK)
    with code.loop(end, start) as row, code.loop(blocks) as block:
        at = places_of(loops, unflatten(row, [loop.extent for loop in loops]))
        parts = [
            Emitter(code, at | {along.axis: lanes_from(block * block_size + first, lanes)}).value(product.left)
            for first in range(0, block_size, lanes)
        ]
        parts = [each.spread(lanes) for each in parts]
        size, place = _largest_size(parts).at_least(LEAST_RANGE), row * blocks + block
        inverse = STEPS / size
        steps = [(rounded(each * inverse, "rint") + WHOLE).view("int32") << 24 >> 24 for each in parts]
        code.memory(result.integers).store(place * block_size, code.join(steps).cast("int8").pick(order.tolist()))
        code.memory(result.scales).store(place, size / STEPS)
        code.memory(result.sums).store(place, (fold(reduce(Value.__add__, steps), "add") * factor).cast("float32"))
    return result


def _largest_size(parts: list[Value]) -> Value:
    """By their bits, so that NaN is the largest."""
    bits = reduce(Value.at_least, (each.view("int32") & 0x7FFFFFFF for each in parts))
    return fold(bits, "maximum").view("float32")
