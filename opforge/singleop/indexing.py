"""Ascend's ops that take or give positions."""

from typing import Literal

from opforge.errors import invalid
from opforge.singleop.entries import OPEN, TensorDesc
from opforge.singleop.rules import Spec, call, dtype_of, integers, one, rule, written

POSITION = "def {0}_along(x, *, axis: int, dtype: str): return {0}(x, axis=axis).astype(dtype)"
# A call whose slice is not of the stated shape reads past the end, and so fails.
SLICE = """
def slice_at(x, offsets, size, *, shape: list[int]):
    def start(axis):
        at, count = offsets[axis], shape[axis]
        fits = (size[axis] == count) | ((size[axis] == -1) & (at == x.shape[axis] - count))
        return where(fits & (at >= 0), minimum(at, x.shape[axis]), x.shape[axis])

    return compute(tuple(shape), lambda *i: x[tuple([start(axis) + i[axis] for axis in range(x.ndim)])])
"""


@rule("GatherV2D")
def gather_by_attr(x: TensorDesc, indices: TensorDesc, *, axis: int) -> Spec:
    return call("onnx.Gather", x, indices, axis=axis)


@rule("GatherV2")
def gather(
    x: TensorDesc,
    indices: TensorDesc,
    axis: TensorDesc,
    *,
    batch_dims: Literal[0] = 0,
    is_preprocessed: Literal[False] = False,
    negative_index_support: bool = False,
) -> Spec:
    """A negative index counts from the end in either case."""
    return gather_by_attr(x, indices, axis=one(integers(axis, "axis"), "axis"))


def _add_position(function: str, name: str, name_by_attr: str) -> None:
    """Huawei's samples leave out `dtype` and state an output of int32."""

    @rule(name_by_attr)
    def by_attr(x: TensorDesc, *, output: TensorDesc, dimension: int, dtype: int | str | None = None) -> Spec:
        if (kind := output.type if dtype is None else dtype_of("dtype", dtype)) not in ("int32", "int64"):
            raise invalid("bad_dtype", "output_desc[0].type", f"a position is no {kind}; use int32 or int64")
        return written(POSITION.format(function), x, axis=dimension, dtype=kind)

    @rule(name)
    def by_input(x: TensorDesc, dimension: TensorDesc, *, output: TensorDesc, dtype: int | str | None = None) -> Spec:
        return by_attr(x, output=output, dimension=one(integers(dimension, "dimension"), "dimension"), dtype=dtype)


_add_position("argmax", "ArgMaxV2", "ArgMaxD")
_add_position("argmin", "ArgMin", "ArgMinD")


@rule("SliceD")
def slice_by_attr(x: TensorDesc, *, offsets: list[int], size: list[int]) -> Spec:
    """A size of -1 is the rest. ONNX would shorten a slice that passes the end, which Ascend refuses."""
    if not len(offsets) == len(size) == len(x.shape) or OPEN in x.shape:
        raise invalid("bad_shape", "input_desc", "Slice needs a fixed shape, and an offset and a size for each axis")
    ends = [whole if count == -1 else at + count for at, count, whole in zip(offsets, size, x.shape, strict=True)]
    if not all(0 <= at <= end <= whole for at, end, whole in zip(offsets, ends, x.shape, strict=True)):
        raise invalid("bad_shape", "input_desc", f"{size} from {offsets} is not inside {x.shape}; correct them")
    return call("onnx.Slice", x, offsets, ends)


@rule("Slice")
def slice_(x: TensorDesc, offsets: TensorDesc, size: TensorDesc, *, output: TensorDesc) -> Spec:
    if offsets.is_const and size.is_const:
        return slice_by_attr(x, offsets=integers(offsets, "offsets"), size=integers(size, "size"))
    if not offsets.shape == size.shape == [len(x.shape)] or len(output.shape) != len(x.shape):
        raise invalid("bad_shape", "input_desc", "Slice needs an offset, a size and an output size for each axis")
    if not all(0 <= count <= whole for count, whole in zip(output.shape, x.shape, strict=True)):
        raise invalid("bad_shape", "output_desc[0].shape", f"must be fixed, and fit inside {x.shape}; correct it")
    return written(SLICE, x, offsets, size, shape=output.shape)
