"""What each expression means, in NumPy."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opforge.dtypes import DType
from opforge.graph import Tensor
from ops.dsl.traced import COMPARISONS, OF_BOOLS, OF_FLOATS, OF_INTEGERS, OF_NUMBERS, ROUNDINGS
from ops.ir.expressions import Expr
from ops.ir.indices import Axis
from ops.library import reproducible
from ops.library.elementwise import BINARY

Grid = Mapping[Axis, np.ndarray]

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "erf": np.vectorize(math.erf, otypes=["float64"]),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "power": lambda x, y: BINARY["pow"][1](x, y).reshape(np.broadcast_shapes(x.shape, y.shape)),
    "maximum": BINARY["maximum"][1],
    "minimum": BINARY["minimum"][1],
}
_NAMES = OF_FLOATS | OF_NUMBERS | OF_INTEGERS | OF_BOOLS | ROUNDINGS | COMPARISONS | {"isnan", "where"}
FUNCTIONS |= {name: getattr(np, name) for name in _NAMES - FUNCTIONS.keys()}
# Of floats, these are not correctly rounded. They are taken in float64, so that their own error does not count.
INEXACT = OF_FLOATS - {"divide", "sqrt"} | {"power"}


class OutOfRange(IndexError):
    """The data gives an index that does not fit its tensor, so the run fails."""


def grid_over(axes: Sequence[Axis], ranges: Sequence[range] | None = None) -> dict[Axis, np.ndarray]:
    spans = ranges or [range(axis.extent) for axis in axes]
    return dict(zip(axes, np.ix_(*(np.arange(span.start, span.stop) for span in spans)), strict=True))


def convert(x: np.ndarray, dtype: str) -> np.ndarray:
    """NumPy leaves a float that an integer cannot hold undefined. Ours saturates at 32 or 64 bits, and NaN gives 0."""
    if x.dtype.kind == "f" and DType(dtype).is_integer:
        limits = np.iinfo(dtype if DType(dtype).itemsize >= 4 else "int32")
        x = x.astype(np.result_type(x.dtype, "float32"))
        most = np.nextafter(x.dtype.type(limits.max + 1.0), x.dtype.type(0))
        x = np.nan_to_num(x).clip(limits.min, most).astype(limits.dtype)
    return np.asarray(x).astype(dtype, copy=False)


def apply(node: Expr, operands: Sequence[np.ndarray], grid: Grid, tensors: Mapping[Tensor, np.ndarray]) -> np.ndarray:
    """A node's values, from those of its arguments. They broadcast to the grid."""
    match node.op:
        case "constant":
            return np.array(node.data, node.dtype)
        case "axis":
            return grid[node.data]
        case "read":
            return gather(tensors.get(node.data, node.data.value), operands)
        case "clamp" | "checked":
            held = np.asarray(operands[0].clip(0, max(node.data - 1, 0)))
            if node.op == "checked" and (held != operands[0]).any():
                raise OutOfRange(f"the data gives an index outside 0 to {node.data - 1}")
            return held
        case "cast":
            return convert(operands[0], node.dtype)
    if node.op in INEXACT and operands[0].dtype.kind == "f":
        operands = [operand.astype("float64") for operand in operands]
    return np.asarray(FUNCTIONS[node.op](*operands)).astype(node.dtype, copy=False)


def gather(array: np.ndarray, index: Sequence[np.ndarray]) -> np.ndarray:
    """`array[index]`. Where each index runs along an axis of its own, slices stand for it, and nothing is copied."""
    shape, slices, targets = np.broadcast_shapes(*(each.shape for each in index)), list[Any](), list[int]()
    for each in index:
        flat = each.ravel()
        if flat.size == 1:
            slices.append(int(flat[0]))
        elif flat.size > 1 and flat.size in each.shape and (np.diff(flat) == 1).all():
            slices.append(slice(flat[0], flat[-1] + 1))
            targets.append(each.shape.index(flat.size))
    if len(slices) < len(index) or len(set(targets)) < len(targets):
        return np.asarray(array[tuple(index)])
    return np.asarray(array[tuple(slices)]).transpose(np.argsort(targets).tolist()).reshape(shape)


@np.errstate(all="ignore")
def values_of(root: Expr, grid: Grid, tensors: Mapping[Tensor, np.ndarray] | None = None) -> np.ndarray:
    """For what is computed when compiling, so the same on every CPU."""
    known: dict[Expr, np.ndarray] = {}

    def value(node: Expr) -> np.ndarray:
        if node not in known:
            operands = [value(arg) for arg in node.args]
            if node.op in INEXACT and operands[0].dtype.kind == "f":
                known[node] = reproducible.FUNCTIONS[node.op](*operands).astype(node.dtype, copy=False)
            else:
                known[node] = apply(node, operands, grid, tensors or {})
        return known[node]

    try:
        return value(root)
    finally:
        known.clear()
