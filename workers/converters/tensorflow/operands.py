"""Sizes, axes and indices, which TensorFlow passes as tensors and which may be open until the model runs."""

from collections.abc import Sequence

import numpy as np

from opforge.dtypes import DType
from opforge.errors import InputError
from workers.converters.common.attributes import Ints
from workers.graph.builder import DYNAMIC, GraphBuilder, Value
from workers.graph.types import Dims

# A number, or a tensor that holds one.
Size = int | Value
# Past any axis's end. OpenVINO computes indices in 32 bits.
FAR = 2**31 - 1


def malformed(problem: str) -> InputError:
    return InputError("bad_model", f'{problem}; check the shapes in "inputs", or export the model again')


def is_float(x: Value) -> bool:
    return DType(x.dtype).is_float


def ints(operand: Value, role: str) -> list[int]:
    return operand.known(role).ravel().tolist()


def axis_of(axis: Size, rank: int) -> int:
    """Counted from the front."""
    (number,) = ints(axis, "axis") if isinstance(axis, Value) else (axis,)
    if not -rank <= number < rank:
        raise malformed(f"it has the axis {number} for {rank} dimensions")
    return number % rank


def size_of(g: GraphBuilder, x: Value, axis: int) -> Value:
    axis = axis_of(axis, x.rank)
    return g.Shape(x, start=axis, end=axis + 1)


def sizes_of(g: GraphBuilder, x: Value) -> list[Value]:
    return [size_of(g, x, axis) for axis in range(x.rank)]


def known_sizes(shape: Value) -> Dims:
    """The entries of a vector, with None for those that are not known yet."""
    sizes = shape.sizes if shape.value is None else shape.value
    if sizes is None:
        return (None,) * shape.dim(0)
    return tuple(None if size == DYNAMIC else size for size in sizes.tolist())


def entry(g: GraphBuilder, numbers: Value, position: int) -> Size:
    size = known_sizes(numbers)[position]
    return g.Gather(g.cast(numbers, "int64"), [position]) if size is None else size


def scalar(g: GraphBuilder, x: Value) -> Value:
    return x if x.shape == () else g.Reshape(x, [])


def vector(g: GraphBuilder, parts: Sequence[Size]) -> Value:
    """Numbers, scalars and vectors, joined as int64."""
    if not any(isinstance(part, Value) for part in parts):
        return g.constant(parts, "int64")
    values = [g.cast(part, "int64") if isinstance(part, Value) else g.constant([part], "int64") for part in parts]
    vectors = [g.Unsqueeze(value, [0]) if value.shape == () else value for value in values]
    return vectors[0] if len(vectors) == 1 else g.Concat(*vectors, axis=0)


def reshaped(g: GraphBuilder, x: Value, parts: Sequence[Size]) -> Value:
    shape = vector(g, parts)
    may_have_zero = shape.value is None or not shape.value.all()
    return g.Reshape(x, shape, allowzero=1 if may_have_zero else None)


def transposed(g: GraphBuilder, x: Value, order: Ints) -> Value:
    return x if list(order) == sorted(order) else g.Transpose(x, perm=order)


def moved(g: GraphBuilder, x: Value, axis: int, to: int) -> Value:
    order = list(range(x.rank))
    order.insert(to % x.rank, order.pop(axis))
    return transposed(g, x, order)


def along(g: GraphBuilder, values: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor."""
    later_axes = rank - 1 - axis % rank
    return g.Reshape(values, [-1] + [1] * later_axes) if later_axes else values


def positions(g: GraphBuilder, count: Value) -> Value:
    return g.Range(np.int64(0), scalar(g, g.cast(count, "int64")), np.int64(1))


def keeping_sizes(result: Value, x: Value, changed_axes: Ints) -> Value:
    """ONNX infers no size at all from operands that are open, although the other axes stay as they are."""
    if result.dtype and x.shape is not None:
        inferred = result.shape or (None,) * x.rank
        result.shape = tuple(inferred[axis] if axis in changed_axes else size for axis, size in enumerate(x.shape))
    return result


def sliced(
    g: GraphBuilder, x: Value, starts: Sequence[Size], ends: Sequence[Size], axes: Ints, steps: Ints | None = None
) -> Value:
    if not axes:
        return x
    return keeping_sizes(g.Slice(x, vector(g, starts), vector(g, ends), list(axes), steps), x, axes)
