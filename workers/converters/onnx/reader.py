"""Load an ONNX file, and cut out the part between the requested inputs and outputs, with static input shapes."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper

from opforge.errors import InputError, invalid, nearest
from opforge.plugin import DTYPES
from opforge.specs import MIN_OPSET, ConvertOptions, ModelInput


def damaged(problem: str) -> InputError:
    return invalid("bad_model", "files", f"{problem}; export the model again, and check that it uploads whole")


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def load_model(folder: Path, model_name: str, file_names: Sequence[str]) -> onnx.ModelProto:
    path = folder / model_name
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise damaged(f'"{model_name}" is damaged or not ONNX, the one format that can be read') from None
    if not model.graph.output or not opset_of(model):
        raise damaged(f'"{model_name}" is empty, cut short or not ONNX: it lacks outputs or the standard opset')
    if not all(isinstance(name, str) for name in _names(model.graph)):  # Protobuf gives bytes for broken UTF-8.
        raise damaged(f'"{model_name}" holds a name that is not UTF-8 text')
    newest = onnx.defs.onnx_opset_version()
    if not MIN_OPSET <= opset_of(model) <= newest:
        problem = f"the model has opset {opset_of(model)}; export it with one from {MIN_OPSET} to {newest}"
        raise invalid("unsupported_opset", "files", problem)

    external = filter(external_data_helper.uses_external_data, model.graph.initializer)
    needed = {
        path.parent / entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"
    }
    if unused := [name for name in file_names if folder / name not in {path, *needed}]:
        raise invalid("unused_file", "files", f'the model does not use "{unused[0]}"; leave it out')
    if missing := sorted(file.name for file in needed - {folder / name for name in file_names}):
        raise invalid("missing_file", "files", f'the model keeps its weights in "{missing[0]}"; send that file too')
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, ValueError, OSError):
        raise damaged("the model's external data cannot be read") from None
    return model


def _names(graph: onnx.GraphProto) -> Iterator[str | bytes]:
    for node in graph.node:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
    yield from (port.name for port in (*graph.input, *graph.output))
    yield from (tensor.name for tensor in graph.initializer)
    yield from (entry.value for tensor in graph.initializer for entry in tensor.external_data)


def cut_model(model: onnx.ModelProto, options: ConvertOptions) -> onnx.ModelProto:
    """The nodes that the outputs need, in an order that they can run in."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    declared = {port.name: port for port in graph.input if port.name not in weights}
    producers = {name: node for node in graph.node for name in node.output if name}
    given = {entry.name: entry for entry in options.inputs}
    outputs = options.outputs or [port.name for port in graph.output]
    for side, names in (("inputs", list(given)), ("outputs", options.outputs)):
        for position, name in enumerate(names):
            if name not in declared and name not in producers and name not in weights:
                guesses = (
                    nearest(name, [*declared, *producers]) or [port.name for port in getattr(graph, side[:-1])][:5]
                )
                problem = f'the model has no tensor "{name[:100]}"; did you mean {", ".join(guesses)}?'
                raise invalid("unknown_tensor", f"options.{side}[{position}]", problem, nearest=guesses)

    nodes, leaves = _needed(outputs, {name: node for name, node in producers.items() if name not in given})
    if dangling := [name for name in leaves if name not in given and name not in declared and name not in weights]:
        raise damaged(f'nothing in the model makes the tensor "{dangling[0]}"')
    if twice := [name for node in nodes for name in node.output if name in given]:
        raise invalid(
            "bad_request", "options.inputs", f'the node that makes "{twice[0]}" is still needed; cut at all its outputs'
        )
    is_cut = any(name not in declared for name in given) or set(outputs) != {port.name for port in graph.output}
    names = [*given, *(name for name in declared if name not in given and (name in leaves or not is_cut))]

    @cache
    def inner_types() -> dict[str, onnx.TypeProto]:
        inferred = onnx.shape_inference.infer_shapes(model).graph
        types = {name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims) for name, tensor in weights.items()}
        return types | {port.name: port.type for port in (*inferred.output, *inferred.value_info)}

    types = (declared[name].type if name in declared else inner_types().get(name, onnx.TypeProto()) for name in names)
    ports = [
        _static_input(given.get(name) or ModelInput(name=name), kind) for name, kind in zip(names, types, strict=True)
    ]
    kept = [weights[name] for name in leaves if name in weights and name not in given]
    cut = helper.make_graph(
        nodes, "model", ports, [helper.make_empty_tensor_value_info(name) for name in outputs], kept
    )
    # Before IR version 4, weights had to be listed as inputs too.
    return helper.make_model(cut, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4))


def _needed(
    outputs: Sequence[str], producers: dict[str, onnx.NodeProto]
) -> tuple[list[onnx.NodeProto], dict[str, None]]:
    """The nodes behind the outputs, depth first, and the tensors that no node makes."""
    nodes, leaves = [], dict[str, None]()
    started, made = set[str](), set[str]()
    pending = [(name, False) for name in reversed(outputs)]
    while pending:
        name, inputs_are_made = pending.pop()
        if name not in producers:
            leaves[name] = None
        elif inputs_are_made:
            nodes.append(producers[name])
            made.update(producers[name].output)
        elif name not in made:
            if name in started:
                raise damaged(f'the tensor "{name}" depends on itself')
            started.add(name)
            pending += [(name, True), *((source, False) for source in reversed(producers[name].input) if source)]
    return nodes, leaves


def dtype_name(element_type: int) -> str:
    """NumPy's name for an ONNX element type."""
    known = element_type in helper.get_all_tensor_dtypes()
    return helper.tensor_dtype_to_np_dtype(element_type).name if known else "unknown"


def _static_input(entry: ModelInput, kind: onnx.TypeProto) -> onnx.ValueInfoProto:
    tensor, field = kind.tensor_type, "options.inputs"
    dtype = dtype_name(tensor.elem_type) if tensor.elem_type else entry.dtype
    if dtype not in DTYPES:
        raise invalid(
            "bad_dtype",
            field,
            f'input "{entry.name}" has the type {dtype or "unknown"}; it must be a tensor of {", ".join(DTYPES)}',
        )
    if entry.dtype not in (None, dtype):
        raise invalid(
            "bad_dtype", field, f'input "{entry.name}" is {dtype} in the model, not {entry.dtype}; leave the dtype out'
        )
    sizes = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in tensor.shape.dim]
    if entry.shape is None and (None in sizes or not tensor.HasField("shape")):
        guess = [size or (1 if axis == 0 else 224) for axis, size in enumerate(sizes)] or [1, 3, 224, 224]
        fault = f"the open dimension {sizes.index(None)}" if sizes else "no shape"
        example = json.dumps([{"name": entry.name, "shape": guess}])
        raise invalid(
            "open_shape", field, f'input "{entry.name}" has {fault}; give its shape, for example "inputs": {example}'
        )
    if entry.shape is not None and sizes and len(entry.shape) != len(sizes):
        raise invalid(
            "bad_shape",
            field,
            f'input "{entry.name}" has {len(sizes)} dimensions, not {len(entry.shape)}; give a size for each',
        )
    if any(size >= 2**63 for size in entry.shape or ()):
        raise invalid("tensor_too_large", field, f'input "{entry.name}" is too large; use a smaller shape')
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(entry.name, element_type, sizes if entry.shape is None else entry.shape)
