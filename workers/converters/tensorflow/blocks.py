"""Moves between a tensor's space and its batch or its depth."""

import math
from functools import partial

from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import ints, reshaped, size_of, sizes_of, sliced
from workers.converters.tensorflow.slicing import pad
from workers.converters.tensorflow.windows import channels_first, in_format
from workers.graph.builder import GraphBuilder, Value


def _rearranged(op_type: str, g: GraphBuilder, x: Value, *, block_size: int, data_format: str = "NHWC") -> Value:
    return in_format(g, g.op(op_type, channels_first(g, x, data_format), blocksize=block_size), data_format)


for op_type in ("DepthToSpace", "SpaceToDepth"):
    maps(op_type)(partial(_rearranged, op_type))


@maps("SpaceToBatchND")
def space_to_batch(g: GraphBuilder, x: Value, block_shape: Value, paddings: Value) -> Value:
    blocks = ints(block_shape, "block_shape")
    count, others = len(blocks), x.rank - len(blocks) - 1
    batch, *sizes = sizes_of(g, x)
    x = pad(g, x, g.Pad(paddings, [1, 0, others, 0]))
    cells = [size_of(g, x, axis) / block for axis, block in enumerate(blocks, 1)]
    pairs = [size for pair in zip(cells, blocks, strict=True) for size in pair]
    x = reshaped(g, x, [batch, *pairs, *sizes[count:]])
    cell_axes, block_axes = range(1, 2 * count, 2), range(2, 2 * count + 1, 2)
    x = g.Transpose(x, perm=[*block_axes, 0, *cell_axes, *range(2 * count + 1, x.rank)])
    return reshaped(g, x, [batch * math.prod(blocks), *cells, *sizes[count:]])


@maps("BatchToSpaceND")
def batch_to_space(g: GraphBuilder, x: Value, block_shape: Value, crops: Value) -> Value:
    blocks = ints(block_shape, "block_shape")
    count = len(blocks)
    stacked, *sizes = sizes_of(g, x)
    batch = stacked / math.prod(blocks)
    x = reshaped(g, x, [*blocks, batch, *sizes])
    pairs = [axis for block_axis in range(count) for axis in (count + 1 + block_axis, block_axis)]
    x = g.Transpose(x, perm=[count, *pairs, *range(2 * count + 1, x.rank)])
    whole = [size * block for size, block in zip(sizes[:count], blocks, strict=True)]
    x = reshaped(g, x, [batch, *whole, *sizes[count:]])
    starts, margins = (g.cast(g.Gather(crops, side, axis=1), "int64") for side in (0, 1))
    return sliced(g, x, [starts], [g.Concat(*whole, axis=0) - margins], range(1, count + 1))


maps("SpaceToBatch")(lambda g, x, pads, *, block_size: space_to_batch(g, x, g.constant([block_size] * 2), pads))
maps("BatchToSpace")(lambda g, x, crops, *, block_size: batch_to_space(g, x, g.constant([block_size] * 2), crops))
