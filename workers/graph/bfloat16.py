"""A bfloat16 node computes in float32, and its results are rounded. Few runtimes have arithmetic on bfloat16."""

from copy import deepcopy
from dataclasses import replace

import onnx
from onnx import helper

from opforge.errors import InputError
from ops.dsl.tracing import gives_bfloat16
from workers.graph.builder import BFLOAT16_MOVERS, Value
from workers.graph.custom.open_sizes import outputs_of
from workers.graph.custom.uses import Use, use_of
from workers.graph.folding import is_standard
from workers.graph.model import Model, every_node
from workers.graph.rewriting import Rewriter
from workers.graph.types import TensorType

BFLOAT16, FLOAT32 = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT


def mentions(model: Model, *element_types: int) -> bool:
    """Whether a tensor may have one of these types. It is far quicker to tell than by inference."""
    dtypes = {helper.tensor_dtype_to_np_dtype(each).name for each in element_types}
    if dtypes & {*(port.dtype for port in model.inputs.values()), *(a.dtype.name for a in model.weights.values())}:
        return True
    attrs = [each for node in every_node(model.nodes) for each in node.attribute]
    found = {each.i for each in attrs if each.name in ("to", "dtype", "output_dtype")}
    found.update(tensor.data_type for each in attrs for tensor in (each.t, *each.g.initializer))
    return not found.isdisjoint(element_types)


def with_bfloat16_widened(model: Model) -> Model:
    """The model itself if it has no such node. Weights and ports stay bfloat16."""
    if model.refused or not mentions(model, BFLOAT16):
        return model
    g, widened = Rewriter(model), list[onnx.NodeProto]()

    def cast(source: str, result: str, to: int) -> onnx.NodeProto:
        name = g.tensor(TensorType()).name
        g.origins[name] = g.origin
        return helper.make_node("Cast", [source], [result], name, to=to)

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        operands = g.operands(g.typed([node], model.opsets[""])[0])
        results = [g.values[name] if name else None for name in node.output]
        if use := use_of(node, model.uses):
            if not _learn_types(use, operands, results):
                # Its trace casts at its ports, once a build or an export knows more of its inputs.
                return [node]
        elif not is_standard(node) and operands and _is_bfloat16(operands[0]) and results[0]:
            results[0].dtype = results[0].dtype or "bfloat16"
        is_container = any(x and x.dtype in ("optional", "sequence") for x in operands + results)
        if node.op_type in BFLOAT16_MOVERS or is_container or not any(map(_is_bfloat16, operands + results)):
            return [node]
        twin, before, after = deepcopy(node), [], []
        twin.name = node.name or g.tensor(TensorType()).name
        g.origins[twin.name] = g.origin
        for position, x in enumerate(operands):
            if _is_bfloat16(x):
                twin.input[position] = g.tensor(TensorType("float32", x.shape), x.name).name
                before.append(cast(x.name, twin.input[position], FLOAT32))
        for position, y in enumerate(results):
            if y and _is_bfloat16(y):
                twin.output[position] = g.tensor(TensorType("float32", y.shape), y.name).name
                after.append(cast(twin.output[position], y.name, BFLOAT16))
        for each in (each for each in twin.attribute if each.name in ("dtype", "output_dtype") and each.i == BFLOAT16):
            each.i = FLOAT32
        widened.append(node)
        return [*before, twin, *after]

    rewritten = g.rewrite(step)
    return rewritten if widened else model


def _learn_types(use: Use, operands: list[Value], results: list[Value | None]) -> bool:
    """Of a custom node's results, where the model does not state them. False if it cannot be traced yet."""
    if any(x.dtype is None or x.shape is None for x in operands):
        return False
    wide = [
        replace(x, dtype="float32", value=None if x.value is None else x.value.astype("float32"))
        if _is_bfloat16(x)
        else x
        for x in operands
    ]
    try:
        found = outputs_of(use, wide)
    except InputError:
        return False
    rounds = gives_bfloat16(str(x.dtype) for x in operands)
    for y, traced in zip(results, found, strict=False):
        if y:
            y.dtype = y.dtype or ("bfloat16" if rounds and traced.dtype == "float32" else traced.dtype)
            y.shape = traced.shape if y.shape is None else y.shape
    return True


def _is_bfloat16(x: Value | None) -> bool:
    return x is not None and x.dtype == "bfloat16"
