"""Ops that read a shape, change one, or make a tensor of one."""

import math
from collections.abc import Sequence

import numpy as np

from opforge.errors import InputError
from workers.converters.tensorflow import maps, operands
from workers.converters.tensorflow.complex_numbers import Complex, partwise
from workers.converters.tensorflow.operands import axis_of, ints, vector
from workers.graph.builder import GraphBuilder, Value


@maps("Shape", "VariableShape")
def shape(g: GraphBuilder, x: Value | Complex, *, out_type: str = "int32") -> Value:
    return g.cast(g.Shape(x.real if isinstance(x, Complex) else x), out_type)


def _element_count(x: Value) -> int | None:
    return None if x.shape is None or None in x.shape else math.prod(map(x.dim, range(x.rank)))


@maps("Reshape")
@partwise
def reshape(g: GraphBuilder, x: Value, shape: Value) -> Value:
    result = operands.reshaped(g, x, [shape])
    before, after = _element_count(x), _element_count(result)
    if before is not None and after is not None and before != after:
        problem = f'{list(x.dims)} does not reshape to {list(result.dims)}; check the shapes in "inputs"'
        raise InputError("bad_shape", problem)
    return result


@maps("ExpandDims")
@partwise
def expand_dims(g: GraphBuilder, x: Value, axis: Value) -> Value:
    return g.Unsqueeze(x, ints(axis, "axis"))


@maps("Squeeze")
@partwise
def squeeze(g: GraphBuilder, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    if squeeze_dims:
        return g.Squeeze(x, sorted({axis_of(axis, x.rank) for axis in squeeze_dims}))
    axes = [axis for axis in range(x.rank) if x.dim(axis) == 1]
    return g.Squeeze(x, axes) if axes else x


@maps("Transpose")
@partwise
def transpose(g: GraphBuilder, x: Value, perm: Value) -> Value:
    order = ints(perm, "perm")
    return operands.transposed(g, x, [axis_of(axis, len(order)) for axis in order])


@maps("ConcatV2")
@partwise
def concat(g: GraphBuilder, *parts_and_axis: Value) -> Value:
    *parts, axis = parts_and_axis
    return g.Concat(*parts, axis=axis_of(axis, parts[0].rank))


@maps("Pack")
@partwise
def pack(g: GraphBuilder, *parts: Value, axis: int = 0) -> Value:
    layers = [g.Unsqueeze(part, [axis]) for part in parts]
    return g.Concat(*layers, axis=axis) if len(layers) > 1 else layers[0]


@maps("Tile")
@partwise
def tile(g: GraphBuilder, x: Value, multiples: Value) -> Value:
    repeats = operands.known_sizes(multiples)
    if all(count == 1 for count in repeats):
        return x
    result = g.Tile(x, g.cast(multiples, "int64"))
    return operands.keeping_sizes(result, x, [axis for axis, count in enumerate(repeats) if count != 1])


@maps("BroadcastTo")
def broadcast_to(g: GraphBuilder, x: Value, shape: Value) -> Value:
    sizes = vector(g, [shape])
    result = g.Expand(x, sizes)
    if result.value is None and sizes.shape not in (None, (None,)):
        result.shape = operands.known_sizes(sizes)
    return result


@maps("Fill")
def fill(g: GraphBuilder, shape: Value, value: Value) -> Value:
    return broadcast_to(g, operands.scalar(g, value), shape)


@maps("ZerosLike")
def zeros_like(g: GraphBuilder, x: Value) -> Value:
    return fill(g, g.Shape(x), g.constant(0, x.dtype))


@maps("OnesLike")
def ones_like(g: GraphBuilder, x: Value) -> Value:
    return fill(g, g.Shape(x), g.constant(1, x.dtype))


@maps("BroadcastArgs")
def broadcast_shapes(g: GraphBuilder, first: Value, second: Value) -> Value:
    length = max(first.dim(0), second.dim(0))
    first, second = (g.Pad(each, [length - each.dim(0), 0], 1) for each in (first, second))
    return g.Where(g.Equal(first, 1), second, first)


@maps("LinSpace")
def linspace(g: GraphBuilder, start: Value, stop: Value, count: Value) -> Value:
    step = (stop - start) / g.cast(g.Max(count - 1, 1), start.dtype)
    return start + step * g.cast(operands.positions(g, count), start.dtype)


@maps("ListDiff")
def list_difference(g: GraphBuilder, x: Value, y: Value, *, out_idx: str = "int32") -> list[Value]:
    kept = np.flatnonzero(~np.isin(x.known("x"), y.known("y")))
    return [g.constant(x.known("x")[kept]), g.constant(kept, out_idx)]


maps("ShapeN")(lambda g, *tensors, out_type="int32": [shape(g, x, out_type=out_type) for x in tensors])
maps("Size")(lambda g, x, *, out_type="int32": g.cast(g.Size(x), out_type))
maps("Rank")(lambda g, x: g.constant(x.rank, "int32"))
maps("Concat")(lambda g, axis, *parts: concat(g, *parts, axis))
maps("Range")(lambda g, *start_limit_delta: g.Range(*(operands.scalar(g, each) for each in start_limit_delta)))
maps("InvertPermutation")(lambda g, order: g.constant(np.argsort(order.known("x")), order.dtype))
