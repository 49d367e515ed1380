"""What mappings, rewrites and decompositions all write ONNX with: `g.Conv(x, w, pads=[1, 1, 1, 1])`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ops.opsets import DEFAULT_OPSET
from workers.graph.model import dtype_name

Result = TypeVar("Result")
PLAIN = (np.ndarray, np.generic, Sequence, int, float)


class OpBuilder(ABC, Generic[Result]):
    """Writes ONNX of the default opset. A subclass says what becomes of each node.

    An operand may be a result, None, an array, or plain numbers, which take the dtype that the op wants there.
    An attribute that is None is left out.
    """

    @abstractmethod
    def ops(self, op_type: str, output_count: int, /, *operands: Any, **attrs: Any) -> list[Result]: ...

    @abstractmethod
    def constant(self, value: Any, dtype: str | None = None) -> Result: ...

    def op(self, op_type: str, /, *operands: Any, **attrs: Any) -> Result:
        return self.ops(op_type, 1, *operands, **attrs)[0]

    def __getattr__(self, op_type: str) -> Callable[..., Result]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.op, op_type)

    def inputs_of(self, op_type: str, operands: Sequence[Any]) -> list[Any]:
        """With constants for the plain ones, and without the absent ones at the end."""
        inputs = list(operands)
        if any(isinstance(each, PLAIN) for each in inputs):
            listed = onnx.defs.get_schema(op_type, DEFAULT_OPSET).inputs
            pairs = [(listed[min(at, len(listed) - 1)], each) for at, each in enumerate(operands)]
            bound = {formal.type_str: x.dtype for formal, x in pairs if x is not None and not isinstance(x, PLAIN)}
            inputs = [
                self.constant(x, bound.get(formal.type_str) or _plain_dtype(formal, x)) if isinstance(x, PLAIN) else x
                for formal, x in pairs
            ]
        while inputs and inputs[-1] is None:
            inputs.pop()
        return inputs

    def node_of(self, op_type: str, inputs: list[str], outputs: list[str], attrs: Mapping[str, Any]) -> onnx.NodeProto:
        node, schema = helper.make_node(op_type, inputs, outputs), onnx.defs.get_schema(op_type, DEFAULT_OPSET)
        node.attribute.extend(_attribute(schema, name, value) for name, value in attrs.items() if value is not None)
        return node


def _plain_dtype(formal: Any, operand: Any) -> str | None:
    if len(formal.types) == 1:
        return dtype_name(getattr(onnx.TensorProto, next(iter(formal.types))[len("tensor(") : -1].upper()))
    if isinstance(operand, np.ndarray | np.generic):
        return None
    return "int64" if not np.size(operand) else "float32" if np.asarray(operand).dtype.kind == "f" else None


def _attribute(schema: onnx.defs.OpSchema, name: str, value: Any) -> onnx.AttributeProto:
    formal: Any = schema.attributes[name]
    kind = formal.type.value
    if kind == onnx.AttributeProto.TENSOR:
        value = numpy_helper.from_array(np.asarray(value))
    elif kind in (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS):
        value = np.asarray(value, "float64").tolist()
    elif kind in (onnx.AttributeProto.INT, onnx.AttributeProto.INTS):
        value = np.asarray(value, "int64").tolist()
    return helper.make_attribute(name, value, attr_type=kind)
