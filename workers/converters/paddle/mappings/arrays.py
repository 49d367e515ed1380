"""Lists of tensors, which exist only while converting: every index into one must be a constant."""

from dataclasses import dataclass

from opforge.errors import InputError
from workers.converters.paddle.operands import Integers, integer
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value


@dataclass(frozen=True)
class TensorArray:
    items: tuple[Value, ...] = ()


@maps("create_array", "", ignores=["dtype"])
def create_array(g: GraphBuilder) -> TensorArray:
    return TensorArray()


@maps("array_write", "write_to_array", inputs="Array X I", moves=True)
def write(g: GraphBuilder, array: TensorArray, x: Value, index: Value) -> TensorArray:
    at = integer(g, index, "index")
    if at not in range(len(array.items) + 1):
        raise InputError("bad_model", f"it writes item {at} of a list of {len(array.items)}")
    return TensorArray((*array.items[:at], x, *array.items[at + 1 :]))


@maps("array_read slice_array_dense", "read_from_array", inputs="X I")
def read(g: GraphBuilder, array: TensorArray, index: Value) -> Value:
    return array.items[integer(g, index, "index")]


@maps("slice_array", "")
def sliced_array(g: GraphBuilder, array: TensorArray, starts: Integers, ends: Integers) -> TensorArray:
    start, end = integer(g, starts, "starts"), integer(g, ends, "ends")
    return TensorArray(array.items[start : None if (start, end) == (-1, 0) else end])


@maps("array_length", "lod_array_length")
def length(g: GraphBuilder, array: TensorArray) -> Value:
    return g.constant([len(array.items)], "int64")


@maps("array_to_tensor", "tensor_array_to_tensor", outputs="Out OutIndex")
def joined(g: GraphBuilder, array: TensorArray, *, axis: int = 0, use_stack: bool = False) -> list[Value]:
    parts = [g.Unsqueeze(each, [axis]) for each in array.items] if use_stack else array.items
    sizes = g.Concat(*(g.Gather(g.Shape(each), [axis]) for each in parts), axis=0)
    return [g.Concat(*parts, axis=axis), g.cast(sizes, "int32")]
