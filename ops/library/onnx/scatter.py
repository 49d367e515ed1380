"""ONNX ops that write elements where their indices say."""

import math
from collections.abc import Sequence

from tvm import te, tirx

from opforge.dtypes import DType
from opforge.errors import invalid
from ops.ir.dimensions import Dim
from ops.library import computes, extern, tensors
from ops.library.computes import PrimExpr, compute, dtype_of, elementwise, number, primitive, replaced, shape_of
from ops.library.onnx import Operand, listed_sizes, onnx_op, unsupported

COMBINES = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
ON_BOOLS = {"add": "max", "mul": "min"}


def _flat_position(coordinates: Sequence[PrimExpr], shape: Sequence[Dim]) -> PrimExpr:
    """Negative coordinates count from the end. -1 if any is outside its axis."""
    position, inside = number(0, "int64"), tirx.const(True, "bool")
    for coordinate, extent in zip((each.astype("int64") for each in coordinates), shape, strict=True):
        inside = tirx.all(inside, coordinate >= -extent, coordinate < extent)
        position = primitive("add", primitive("multiply", position, extent), primitive("mod", coordinate, extent))
    return tirx.Select(inside, position, number(-1, "int64"))


def _averaged(rows: te.Tensor, targets: te.Tensor, updates: te.Tensor) -> te.Tensor:
    dtype = dtype_of(rows)
    wide = "float64" if DType(dtype).is_float else "uint64" if dtype == "uint64" else "int64"
    rows, updates = (elementwise(lambda value: value.astype(wide), each) for each in (rows, updates))
    row_ones, update_ones = (compute([shape_of(each)[0], 1], lambda _: number(1, wide)) for each in (rows, updates))
    counts = extern.scatter(row_ones, targets, update_ones, "add")
    if wide == "float64":
        totals = extern.scatter(rows, targets, updates, "add")
        return elementwise(lambda total, count: (total / count).astype(dtype), totals, counts)

    def summed(operation: str) -> te.Tensor:
        of_rows = elementwise(lambda value, count: primitive(operation, value, count), rows, counts)
        of_updates = compute(shape_of(updates), lambda i: primitive(operation, updates(*i), counts(targets(i[0]), 0)))
        return extern.scatter(of_rows, targets, of_updates, "add")

    # The sum itself could overflow, so each term is divided first.
    parts = summed("floor_divide"), summed("mod"), counts
    return elementwise(
        lambda whole, rest, n: primitive("add", whole, primitive("floor_divide", rest, n)).astype(dtype), *parts
    )


def _scattered(data: te.Tensor, depth: int, targets: te.Tensor, updates: te.Tensor, reduction: str) -> te.Tensor:
    """Each target is a flat position within the first `depth` axes."""
    shape, count = shape_of(data), math.prod(shape_of(targets))
    width = math.prod(shape[depth:])
    rows = tensors.reshape(data, [math.prod(shape[:depth]), width])
    operands = rows, tensors.reshape(targets, [count]), tensors.reshape(updates, [count, width])
    if dtype_of(data) == "bool":
        reduction = ON_BOOLS.get(reduction, reduction)
    elif reduction == "mean":
        return tensors.reshape(_averaged(*operands), shape)
    if reduction not in COMBINES:
        raise unsupported(f'the reduction "{reduction}" of {dtype_of(data)}')
    return tensors.reshape(extern.scatter(*operands, COMBINES[reduction]), shape)


def _require_shape(role: str, tensor: te.Tensor, shape: Sequence[Dim]) -> None:
    if not computes.fits(shape_of(tensor), shape):
        raise invalid("bad_shape", role, f"{list(shape_of(tensor))} does not fit the other inputs; give {list(shape)}")


@onnx_op("Scatter", fails_on={1: "bad_index"})
@onnx_op("ScatterElements", fails_on={1: "bad_index"})
def scatter_elements(
    data: te.Tensor, indices: te.Tensor, updates: te.Tensor, *, axis: int = 0, reduction: str = "none"
) -> te.Tensor:
    axis = computes.normalize_axis(axis, data.ndim)
    _require_shape("updates", updates, shape_of(indices))
    targets = compute(shape_of(indices), lambda i: _flat_position(replaced(i, axis, indices(*i)), shape_of(data)))
    return _scattered(data, data.ndim, targets, updates, reduction)


@onnx_op("ScatterND", fails_on={1: "bad_index"})
def scatter_nd(data: te.Tensor, indices: te.Tensor, updates: te.Tensor, *, reduction: str = "none") -> te.Tensor:
    *leading, depth = shape_of(indices)
    _require_shape("updates", updates, [*leading, *shape_of(data)[depth:]])
    targets = compute(leading, lambda i: _flat_position([indices(*i, n) for n in range(depth)], shape_of(data)[:depth]))
    return _scattered(data, depth, targets, updates, reduction)


@onnx_op("MaxUnpool", fails_on={1: "bad_index"}, sizing=(2,))
def max_unpool(
    x: te.Tensor,
    indices: te.Tensor,
    output_shape: Operand = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> te.Tensor:
    _require_shape("indices", indices, shape_of(x))
    rank = len(kernel_shape)
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    windows = zip(shape_of(x)[2:], strides, kernel_shape, pads[:rank], pads[rank:], strict=True)
    extents = [(extent - 1) * stride + size - before - after for extent, stride, size, before, after in windows]
    shape = listed_sizes(output_shape, "output_shape") or [*shape_of(x)[:2], *extents]
    return _scattered(compute(shape, lambda _: number(0, dtype_of(x))), len(shape), indices, x, "none")
