"""TensorFlow 1's TensorArrays, as lists. The handle is the same throughout, so the contents travel as the flow."""

from dataclasses import replace
from typing import Any

from workers.converters.tensorflow import maps
from workers.converters.tensorflow.lists import (
    TensorList,
    concat,
    item_of,
    length_of,
    scatter,
    set_item,
    shaped,
    split,
    unwritten,
)
from workers.converters.tensorflow.operands import ints
from workers.graph.builder import GraphBuilder, Value
from workers.graph.types import Dims

ARRAY_ATTRS = ["clear_after_read", "identical_element_shapes", "tensor_array_name"]


@maps("TensorArrayV3", ignores=ARRAY_ATTRS)
def array(
    g: GraphBuilder, size: Value, *, dtype: str, element_shape: Dims | None = None, dynamic_size: bool = False
) -> list[TensorList]:
    return [TensorList(unwritten(*ints(size, "size")), dtype, element_shape, dynamic_size)] * 2


@maps("TensorArrayReadV3", ignores=["dtype"])
def array_read(g: GraphBuilder, handle: TensorList, index: Value, flow: TensorList) -> Value:
    return item_of(g, flow, index)


@maps("TensorArrayWriteV3")
def array_write(g: GraphBuilder, handle: TensorList, index: Value, item: Value, flow: TensorList) -> Any:
    return set_item(g, flow, index, item)


@maps("TensorArrayScatterV3")
def array_scatter(g: GraphBuilder, handle: TensorList, indices: Value, x: Value, flow: TensorList) -> TensorList:
    return scatter(g, flow, x, indices)


@maps("TensorArrayGatherV3", ignores=["dtype"])
def array_gather(
    g: GraphBuilder, handle: TensorList, indices: Value, flow: TensorList, *, element_shape: Dims | None = None
) -> Value:
    return shaped(flow, element_shape).read(g, ints(indices, "indices"))


@maps("TensorArraySizeV3")
def array_size(g: GraphBuilder, handle: TensorList, flow: TensorList) -> Value:
    return length_of(g, flow)


@maps("TensorArraySplitV3")
def array_split(g: GraphBuilder, handle: TensorList, x: Value, lengths: Value, flow: TensorList) -> TensorList:
    return replace(flow, elements=split(g, x, None, lengths).elements)


@maps("TensorArrayConcatV3", ignores=["dtype", "element_shape_except0"])
def array_concat(g: GraphBuilder, handle: TensorList, flow: TensorList) -> list[Value]:
    return concat(g, flow)
