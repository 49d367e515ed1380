"""Calls of standard ONNX ops, such as `onnx.Softmax(x, axis=1)`. ONNX's own rules give their shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from opforge.errors import InputError
from opforge.graph import Tensor
from opforge.specs import MAX_INPUTS, MAX_RANK
from ops.dsl.builder import Builder
from ops.dsl.functions.registered import as_refusal, attr_value, required_call, whole_tensor
from ops.dsl.operands import as_array, is_weak, operand
from ops.dsl.refusals import Refusal, suggestion
from ops.dsl.sizes import OPEN, as_size
from ops.dsl.traced import OnnxNode, constant
from ops.dsl.values import DTYPES, Array, DTypeValue, integer
from ops.ir.dimensions import Dim, is_static
from ops.ir.sizes import SizeTensor
from ops.library.signatures import node_context
from ops.opsets import first_opset_with

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
SIZED_BY_DATA = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
Schema = onnx.defs.OpSchema


def call_onnx(name: str, b: Builder, values: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """A keyword names an attribute or an input. `outputs` says how many results to give."""
    op_type, given = name.removeprefix("onnx."), dict(keywords)
    schema = onnx.defs.get_schema(op_type, opset := first_opset_with(op_type, b.opset))
    if op_type in RANDOM:
        raise Refusal(f"{name} is random, and a library is not; pass the random numbers as an input")
    if schema.max_input > MAX_INPUTS and len(values) == 1 and isinstance(values[0], tuple | list):
        values = values[0]
    values = [*values, *(given.pop(each.name, None) for each in schema.inputs[len(values) :])]
    while values and values[-1] is None:
        values.pop()
    if not schema.min_input <= len(values) <= min(schema.max_input, MAX_INPUTS):
        problem = f"{name} takes the inputs ({', '.join(each.name for each in schema.inputs)}) but got {len(values)}"
        raise Refusal(f"{problem}; give one for each, and its attributes by name", code="wrong_arity")
    inputs = _inputs(b, schema, values)
    count = integer(given.pop("outputs"), "outputs") if "outputs" in given else _usual_outputs(schema, inputs, given)
    names = [f"input_{at}" if each else "" for at, each in enumerate(inputs)]
    node = helper.make_node(op_type, names, [f"output_{n}" for n in range(min(count, MAX_INPUTS))])
    node.attribute.extend(_attribute(b, schema, key, value) for key, value in given.items() if value is not None)
    outputs = tuple(b.tensor(*each) for each in _output_types(b, schema, node, inputs, opset))
    b.add(OnnxNode(outputs, node, inputs, opset))
    return tuple(map(Array.of, outputs)) if len(outputs) > 1 else Array.of(outputs[0])


def _inputs(b: Builder, schema: Schema, values: Sequence[Any]) -> tuple[Tensor | None, ...]:
    """A number or a list takes the dtype that ONNX wants of it."""
    ports = [schema.inputs[min(at, len(schema.inputs) - 1)] for at in range(len(values))]
    pairs = list(zip(ports, values, strict=True))
    bound = {port.type_str: value.dtype for port, value in pairs if isinstance(value, Array) and not value.weak}

    def tensor(port: Any, value: Any) -> Tensor:
        wanted = bound.get(port.type_str, "float32" if set(port.types) == {"tensor(float)"} else None)
        is_literal = isinstance(value, tuple | list) or is_weak(operand(b, value))
        array = as_array(b, value, wanted if is_literal else None)
        return _size_tensor(array) or whole_tensor(b, array, f"onnx.{schema.name}")

    return tuple(None if value is None else tensor(port, value) for port, value in pairs)


def _size_tensor(array: Array) -> SizeTensor | None:
    """If it is a short list of integers, of which some are symbolic sizes."""
    if not (array.body.has_sizes and array.dtype == "int64" and is_static(array.size) and array.size <= 2 * MAX_RANK):
        return None
    elements = [as_size(array.at(list(map(constant, index)))) for index in np.ndindex(array.shape)]
    if None in elements:
        return None
    listed = np.array(elements, object).reshape(array.shape)
    return SizeTensor("sizes", array.shape, array.dtype, elements=listed, limit=OPEN)


def _usual_outputs(schema: Schema, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any]) -> int:
    if schema.name == "Split":
        return inputs[1].size if inputs[1:] and inputs[1] else integer(attrs.get("num_outputs", 1), "num_outputs")
    return schema.min_output or schema.max_output


def _attribute(b: Builder, schema: Schema, name: str, value: Any) -> AttributeProto:
    if name not in schema.attributes:
        fix = suggestion(name, set(schema.attributes), f"use {', '.join(sorted(schema.attributes)) or 'none'}")
        raise Refusal(f'onnx.{schema.name} has no attribute "{name[:100]}"; {fix}', code="bad_attr")
    kind: Any = schema.attributes[name].type
    if isinstance(value, DTypeValue):
        value = int(helper.np_dtype_to_tensor_dtype(np.dtype(str(value))))
    try:
        if kind.value == AttributeProto.TENSOR:
            return helper.make_attribute(name, numpy_helper.from_array(whole_tensor(b, as_array(b, value), name).value))  # type: ignore[arg-type]
        plain = attr_value(name, value)
        is_float = kind.value in (AttributeProto.FLOAT, AttributeProto.FLOATS)
        return helper.make_attribute(name, np.array(plain, float).tolist() if is_float else plain, attr_type=kind.value)
    except (TypeError, ValueError, OverflowError, AttributeError):
        raise Refusal(f'the attribute "{name}" is of ONNX\'s type {kind.name}; give one', code="bad_attr") from None


def _output_types(
    b: Builder, schema: Schema, node: onnx.NodeProto, inputs: Sequence[Tensor | None], opset: int
) -> list[tuple[tuple[Any, ...], str]]:
    present = {name: each for name, each in zip(node.input, inputs, strict=True) if each}
    symbolic = {repr(size): size for each in present.values() for size in each.shape if not is_static(size)}
    ports = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(np.dtype(each.dtype)),
            [n if is_static(n) else repr(n) for n in each.shape],
        )
        for name, each in present.items()
    ]
    known = [numpy_helper.from_array(each.value, name) for name, each in present.items() if each.value is not None]
    graph = helper.make_graph([node], "call", ports, [], known)
    try:
        onnx.checker.check_node(node, _context(opset))
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        infos = onnx.shape_inference.infer_shapes(model, True, True).graph.value_info
        inferred = {each.name: each.type.tensor_type for each in infos}
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).strip().splitlines()[0].rpartition("Error] ")[2][:300].rstrip(".")
        problem = f"onnx.{schema.name} refuses this call ({cause}); check its inputs and attributes"
        raise Refusal(problem, code="bad_shape") from None
    found, kinds = [], [inferred.get(name) for name in node.output]
    shapes = [
        kind and kind.HasField("shape") and [_size_of(size, symbolic) for size in kind.shape.dim] for kind in kinds
    ]
    if (symbolic or any(isinstance(each, SizeTensor) for each in inputs)) and b.registry.knows(f"onnx.{schema.name}"):
        shapes = _defined_shapes(b, node, inputs, opset) or shapes
    for kind, sizes in zip(kinds, shapes, strict=True):
        if not kind or not isinstance(sizes, list) or None in sizes:
            problem = f"the shape that onnx.{schema.name} gives is not known when compiling; give it constant sizes"
            raise Refusal(problem, code="bad_shape")
        if (dtype := helper.tensor_dtype_to_np_dtype(kind.elem_type).name) not in DTYPES:
            raise Refusal(f"onnx.{schema.name} would give {dtype}; use one of {', '.join(DTYPES)}", code="bad_dtype")
        b.check_size(shape := tuple(size for size in sizes if size is not None), dtype)
        found.append((shape, dtype))
    return found


def _size_of(size: Any, symbolic: Mapping[str, Dim]) -> Dim | None:
    return size.dim_value if size.HasField("dim_value") else symbolic.get(size.dim_param)


def _defined_shapes(b: Builder, node: onnx.NodeProto, inputs: Sequence[Tensor | None], opset: int) -> list[Any] | None:
    """ONNX's rules do no arithmetic on symbolic sizes, and the op's own definition does."""
    definition = b.registry.definition(f"onnx.{node.op_type}")
    if node.op_type in SIZED_BY_DATA:
        return None
    values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    attrs = {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}
    try:
        call = required_call(definition, inputs, attrs | node_context(definition, node, opset), node.output)
    except InputError as error:
        raise as_refusal(definition.name, error) from None
    return [list(each.shape) for each in call.outputs]


def _context(opset: int) -> Any:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    return context
