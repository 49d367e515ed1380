"""TensorLists exist only while converting: what remains is the tensors that they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from opforge.errors import InputError
from ops.library.onnx import unsupported
from workers.converters.common.loop_nodes import Scanned
from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import ints, known_sizes, malformed, size_of, sliced, vector
from workers.converters.tensorflow.shapes import fill, pack, zeros_like
from workers.graph.builder import GraphBuilder, Value
from workers.graph.types import Dims

MAX_LENGTH = 100_000


class _Rows(tuple[Value, ...]):
    """Elements that are still those of one tensor."""

    whole: Value


@dataclass(frozen=True, eq=False)
class TensorList:
    """An element that is None has not been written, and reads as zeros."""

    elements: tuple[Value | None, ...]
    dtype: str | None
    element_shape: Dims | None = None
    grows: bool = False

    def blank(self, g: GraphBuilder, like: Value | None = None) -> Value:
        like = like or next(filter(None, self.elements), None)
        if like:
            return zeros_like(g, like)
        if self.element_shape is None or None in self.element_shape:
            raise InputError("open_shape", "it reads an element that was never written, and whose shape is open")
        return fill(g, g.constant(self.element_shape, "int64"), g.constant(0, self.dtype))

    def read(self, g: GraphBuilder, indices: Sequence[int]) -> Value:
        if not all(0 <= index < len(self.elements) for index in indices):
            raise malformed(f"it reads past the end of a list of {len(self.elements)}")
        if isinstance(self.elements, _Rows) and list(indices) == list(range(len(self.elements))):
            return self.elements.whole
        if not indices:
            return g.Slice(g.Unsqueeze(self.blank(g), [0]), [0], [0])
        return pack(g, *(self.elements[index] or self.blank(g) for index in indices))

    def written(self, indices: Sequence[int], values: Sequence[Value], grows: bool = False) -> "TensorList":
        elements = list(self.elements)
        if grows or self.grows:
            elements += unwritten(max(indices, default=0) + 1)[len(elements) :] if indices else ()
        for index, value in zip(indices, values, strict=True):
            if not 0 <= index < len(elements):
                raise malformed(f"it writes past the end of a list of {len(elements)}")
            elements[index] = value
        if isinstance(values, _Rows) and list(indices) == list(range(len(elements))):
            return replace(self, elements=values)
        return replace(self, elements=tuple(elements))

    def with_rows(self, g: GraphBuilder, rows: Value, first: int, stride: int) -> "TensorList":
        """After a loop that wrote one of these in each pass."""
        items = _rows(g, rows)
        return self.written([first + stride * number for number in range(len(items))], items)


def unwritten(length: int) -> tuple[None, ...]:
    if length > MAX_LENGTH:
        raise InputError("too_large", f'its list has {length} tensors; give a shorter sequence in "inputs"')
    return (None,) * length


def _rows(g: GraphBuilder, x: Value) -> _Rows:
    rows = _Rows(g.Gather(x, index) for index, _ in enumerate(unwritten(x.dim(0))))
    rows.whole = x
    return rows


def _dims(shape: Value) -> Dims | None:
    """A scalar stands for any shape, and -1 for any size."""
    return tuple(None if size == -1 else size for size in known_sizes(shape)) if shape.shape else None


def shaped(tensors: TensorList, element_shape: Dims | None) -> TensorList:
    return tensors if element_shape is None or None in element_shape else replace(tensors, element_shape=element_shape)


def item_of(g: GraphBuilder, tensors: TensorList, index: Value) -> Value:
    if index.value is None:
        return g.Gather(tensors.read(g, range(len(tensors.elements))), index)
    (position,) = ints(index, "index")
    if not 0 <= position < len(tensors.elements):
        raise malformed(f"it reads entry {position} of a list of {len(tensors.elements)}")
    return tensors.elements[position] or tensors.blank(g)


@maps("TensorListReserve")
def reserve(g: GraphBuilder, element_shape: Value, length: Value, *, element_dtype: str) -> TensorList:
    return TensorList(unwritten(*ints(length, "num_elements")), element_dtype, _dims(element_shape))


@maps("EmptyTensorList")
def empty(g: GraphBuilder, element_shape: Value, max_length: Value, *, element_dtype: str) -> TensorList:
    return TensorList((), element_dtype, _dims(element_shape))


@maps("TensorListFromTensor", ignores=["element_dtype"])
def from_tensor(g: GraphBuilder, x: Value, element_shape: Value) -> TensorList:
    return TensorList(_rows(g, x), x.dtype, x.dims[1:])


@maps("TensorListGetItem", ignores=["element_dtype"])
def get_item(g: GraphBuilder, tensors: TensorList, index: Value, element_shape: Value) -> Value:
    return item_of(g, shaped(tensors, _dims(element_shape)), index)


@maps("TensorListSetItem", ignores=["element_dtype"])
def set_item(
    g: GraphBuilder,
    tensors: TensorList | Scanned,
    index: Value,
    item: Value,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> TensorList | Scanned:
    if isinstance(tensors, Scanned):
        return Scanned(tensors, index, item)
    return tensors.written(ints(index, "index"), [item], resize_if_index_out_of_bounds)


@maps("TensorListPushBack", ignores=["element_dtype"])
def push(g: GraphBuilder, tensors: TensorList, item: Value) -> TensorList:
    return tensors.written([len(tensors.elements)], [item], grows=True)


@maps("TensorListPopBack", ignores=["element_dtype"])
def pop(g: GraphBuilder, tensors: TensorList, element_shape: Value) -> list[Any]:
    last = get_item(g, tensors, g.constant(len(tensors.elements) - 1), element_shape)
    return [replace(tensors, elements=tensors.elements[:-1]), last]


@maps("TensorListResize")
def resize(g: GraphBuilder, tensors: TensorList, size: Value) -> TensorList:
    (length,) = ints(size, "size")
    return replace(tensors, elements=(tensors.elements + unwritten(length))[:length])


@maps("TensorListScatterIntoExistingList", ignores=["element_dtype"])
def scatter(g: GraphBuilder, tensors: TensorList, x: Value, indices: Value) -> TensorList:
    return tensors.written(ints(indices, "indices"), _rows(g, x), grows=True)


@maps("TensorListLength")
def length_of(g: GraphBuilder, tensors: TensorList) -> Value:
    return g.constant(len(tensors.elements), "int32")


@maps("TensorListStack", ignores=["element_dtype", "num_elements"])
def stack(g: GraphBuilder, tensors: TensorList, element_shape: Value) -> Value:
    return shaped(tensors, _dims(element_shape)).read(g, range(len(tensors.elements)))


@maps("TensorListGather", ignores=["element_dtype"])
def gather(g: GraphBuilder, tensors: TensorList, indices: Value, element_shape: Value) -> Value:
    return shaped(tensors, _dims(element_shape)).read(g, ints(indices, "indices"))


@maps("TensorListScatter", "TensorListScatterV2", ignores=["element_dtype"])
def scatter_new(
    g: GraphBuilder, x: Value, indices: Value, element_shape: Value, length: Value | None = None
) -> TensorList:
    elements = unwritten(*ints(length, "num_elements")) if length else ()
    return scatter(g, TensorList(elements, x.dtype, x.dims[1:]), x, indices)


@maps("TensorListSplit", ignores=["element_dtype"])
def split(g: GraphBuilder, x: Value, element_shape: Value | None, lengths: Value) -> TensorList:
    ends = list(accumulate(ints(lengths, "lengths"), initial=0))
    return TensorList(tuple(sliced(g, x, [start], [end], [0]) for start, end in pairwise(ends)), x.dtype)


@maps("TensorListConcatV2", ignores=["element_dtype"])
def concat(g: GraphBuilder, tensors: TensorList, *shapes: Value) -> list[Value]:
    parts = [each for each in tensors.elements if each]
    if not parts or len(parts) < len(tensors.elements):
        raise unsupported("joining a list that is empty, or not wholly written")
    return [g.Concat(*parts, axis=0), vector(g, [size_of(g, part, 0) for part in parts])]
