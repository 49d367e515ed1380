"""Read an ONNX file, and cut it."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from opforge.errors import invalid
from opforge.plugin import DTYPES, Format
from opforge.specs import MIN_OPSET, ConvertOptions
from ops.dimension_ranges import with_fixed_sizes
from ops.requests import DEFAULT_OPSET
from workers.converters.common.source import SourceModel, numbered_outputs
from workers.converters.common.subgraph_extraction import extract_subgraph, nodes_between, refusing_cycles
from workers.converters.common.uploads import Uploads
from workers.converters.onnx.raw_data import parse_model
from workers.converters.onnx.weights import dense_weights, weights_of
from workers.graph.dead_code import live_nodes
from workers.graph.model import STANDARD_DOMAINS, Model, constant_of, described, every_node, reads, subgraphs
from workers.graph.origins import SourceNode
from workers.graph.refusals import bad_file, damaged, listed
from workers.graph.saving import annotated, types_in
from workers.graph.types import TensorType
from workers.registry import registry


@dataclass
class OnnxSource(SourceModel):
    """Each node has its NodeProto as the attr `proto`."""

    opsets: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)


def read(uploads: Uploads, options: ConvertOptions) -> OnnxSource:
    file = uploads.lone("the model", ".onnx")
    proto = _parse(uploads, file)
    opsets = {"" if each.domain in STANDARD_DOMAINS else each.domain: each.version for each in proto.opset_import}
    # A graph with no standard node needs no standard opset, though its functions may.
    if opsets and "" not in opsets and _domains(proto.graph.node).isdisjoint(STANDARD_DOMAINS):
        imports = (each for function in proto.functions for each in function.opset_import)
        opsets[""] = max((each.version for each in imports if each.domain in STANDARD_DOMAINS), default=DEFAULT_OPSET)
        proto.opset_import.add(version=opsets[""])
    if not proto.graph.output or "" not in opsets:
        raise damaged(file, "is cut short or not ONNX: it lacks outputs or the standard opset")
    newest = onnx.defs.onnx_opset_version()
    if not MIN_OPSET <= opsets[""] <= newest:
        problem = f"has opset {opsets['']}; export it with one from {MIN_OPSET} to {newest}"
        raise bad_file(file, problem, "unsupported_opset")

    weights = {tensor.name: weights_of(tensor, uploads, file) for tensor in proto.graph.initializer}
    weights |= {tensor.values.name: dense_weights(tensor, uploads, file) for tensor in proto.graph.sparse_initializer}
    # Some exporters write every weight as a Constant node.
    for node in filter(_holds_weights, proto.graph.node):
        weights[node.output[0]] = weights_of(node.attribute[0].t, uploads, file)
        node.attribute[0].ClearField("t")
    del proto.graph.initializer[:], proto.graph.sparse_initializer[:]
    # A message frees its memory only as a whole.
    proto = onnx.load_model_from_string(proto.SerializeToString())
    if proto.functions:
        try:
            proto = onnx.inliner.inline_local_functions(proto, convert_version=True)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            problem = f"has functions that cannot be inlined ({str(error)[:200]})"
            raise bad_file(file, f"{problem}; export it without functions, in one opset", "unsupported_ops") from None
        others = {each.domain: each.version for each in proto.opset_import if each.domain not in STANDARD_DOMAINS}
        opsets = others | opsets
    graph = proto.graph
    _prepare_nodes(graph, uploads, file)
    nodes = [node for node in graph.node if not (_holds_weights(node) and node.output[0] in weights)]
    metadata = {each.key: each.value for each in proto.metadata_props if isinstance(each.key, str)}
    source = OnnxSource(
        file,
        list(map(_source_node, nodes)),
        [port.name for port in graph.input if port.name not in weights],
        [port.name for port in graph.output],
        weights,
        {port.name: described(port.type) for port in (*graph.value_info, *graph.output, *graph.input)},
        opsets=opsets,
        metadata={key: value for key, value in metadata.items() if isinstance(value, str)},
    )
    for name, tensor in numbered_outputs(source.nodes, [*source.inputs, *weights], options.outputs).items():
        source.nodes.append(_source_node(onnx.helper.make_node("Identity", [tensor], [name], name)))
    return source


def _source_node(node: onnx.NodeProto) -> SourceNode:
    return SourceNode(node.name, node.op_type, list(reads(node)), list(node.output), {"proto": node})


def _holds_weights(node: onnx.NodeProto) -> bool:
    is_constant = node.op_type == "Constant" and node.domain in STANDARD_DOMAINS and len(node.output) == 1
    return is_constant and [each.name for each in node.attribute] == ["value"]


def _parse(uploads: Uploads, file: str) -> onnx.ModelProto:
    try:
        proto = parse_model(uploads.path(file), posixpath.basename(file))
    except DecodeError:
        raise damaged(file, "is cut short, damaged or not ONNX") from None
    if not all(isinstance(name, str) for name in _names(proto)):  # Protobuf gives bytes for broken UTF-8.
        problem = "holds a name that is not UTF-8 text, which is not supported"
        raise bad_file(file, f"{problem}; rename it, or check that the file uploads whole")
    return proto


def _names(proto: onnx.ModelProto) -> Iterator[str | bytes]:
    yield from (each.domain for each in proto.opset_import)
    yield from _names_in(proto.graph)
    for function in proto.functions:
        yield from (each.domain for each in function.opset_import)
        yield from _names_of(function.node)


def _names_of(nodes: Iterable[onnx.NodeProto]) -> Iterator[str | bytes]:
    for node in nodes:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (each.name for each in node.attribute)
        yield from (name for inner in subgraphs(node) for name in _names_in(inner))


def _names_in(graph: onnx.GraphProto) -> Iterator[str | bytes]:
    yield from _names_of(graph.node)
    yield from (port.name for port in (*graph.input, *graph.output))
    yield from (tensor.name for tensor in graph.initializer)
    yield from (entry.value for tensor in graph.initializer for entry in tensor.external_data)


def _prepare_nodes(graph: onnx.GraphProto, uploads: Uploads, file: str) -> None:
    """One spelling of the standard domain, no cycle in a subgraph, and no tensor that is damaged or in a file."""
    tensors = list(graph.initializer)
    for node in graph.node:
        if node.domain in STANDARD_DOMAINS:
            node.ClearField("domain")
        if not _holds_weights(node):
            _check_constant(node, file)
        for each in node.attribute:
            sparse = (part for s in (each.sparse_tensor, *each.sparse_tensors) for part in (s.values, s.indices))
            tensors += [each.t, *each.tensors, *sparse]
        for inner in subgraphs(node):
            _prepare_nodes(inner, uploads, file)
            producers = {name: each for each in inner.node for name in each.output if name}
            with refusing_cycles(file):
                live_nodes(list(producers), producers, reads)
    tensors += (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    for tensor in filter(onnx.TensorProto.ByteSize, tensors):
        array = weights_of(tensor, uploads, file)
        if external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _check_constant(node: onnx.NodeProto, file: str) -> None:
    try:
        constant_of(node)
    except (ValueError, TypeError, OverflowError):
        raise damaged(file, f'has a constant "{node.output[0]}" that holds no numbers') from None


def cut_model(source: OnnxSource, options: ConvertOptions) -> Model:
    part = extract_subgraph(source, options, lambda names: _inferred(source, options, names))
    nodes = [node.attrs["proto"] for node in part.nodes]
    values = part.fixed.values
    starts = part.inputs | {name: TensorType(array.dtype.name, array.shape) for name, array in values.items()}
    for node in nodes:  # A cut may replace some of a node's outputs.
        node.output[:] = [f"{name}#unused" if name in starts else name for name in node.output]
    used = {*part.outputs, *(name for node in part.nodes for name in node.inputs)} - part.inputs.keys()
    weights = {name: array for name, array in {**source.weights, **values}.items() if name in used}
    domains = {"", *_domains(nodes)}
    opsets = {domain: version for domain, version in source.opsets.items() if domain in domains}
    # The sizes that the file states may not hold for the inputs that were asked for.
    same_shapes = all(_is_as_stated(source.tensors.get(name), tensor) for name, tensor in starts.items())
    tensors = {name: each if same_shapes else _without_sizes(each) for name, each in source.tensors.items()}
    model = Model(
        part.inputs, nodes, part.outputs, weights, opsets, tensors, metadata=source.metadata, fixed=part.fixed
    )
    model.state = part.state
    model.source_types = Counter(model.origin(node)[1] for node in nodes)
    _require_tensor_outputs(model)
    return model


def _is_as_stated(stated: TensorType | None, tensor: TensorType) -> bool:
    return stated is not None and stated == tensor and stated.named_shape == tensor.named_shape


def _require_tensor_outputs(model: Model) -> None:
    kinds = {name: model.tensors.get(name, TensorType()).dtype for name in model.outputs}
    if None in kinds.values():
        inferred = types_in(annotated(model))
        kinds = {name: kind or inferred.get(name, TensorType()).dtype for name, kind in kinds.items()}
    for name in (name for name, kind in kinds.items() if kind in ("sequence", "map", "optional", "sparse_tensor")):
        problem = f'the output "{name}" is no tensor but an ONNX {kinds[name]}, which is not supported'
        operands = [each for node in model.nodes if name in node.output for each in reads(node)]
        advice = 'name other "outputs"' + (f". It is made from {listed(operands)}" if operands else "")
        raise invalid("unsupported_ops", "options.outputs", f"{problem}; {advice}")


def _domains(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    return {node.domain for node in every_node(nodes)}


def _without_sizes(tensor: TensorType) -> TensorType:
    return TensorType(tensor.dtype, tensor.shape and (None,) * len(tensor.shape))


def _inferred(source: OnnxSource, options: ConvertOptions, names: Sequence[str]) -> dict[str, TensorType]:
    shapes: dict[str, Sequence[Any]] = {
        entry.name: np.shape(entry.value) for entry in options.inputs if entry.value is not None
    }
    shapes |= {entry.name: tuple(entry.shape) for entry in options.inputs if entry.shape is not None}
    inputs = {name: source.tensors[name] for name in source.inputs if source.tensors[name].dtype in DTYPES}
    for name, tensor in inputs.items():
        if name in shapes or tensor.shape:
            inputs[name] = tensor.with_shape(with_fixed_sizes(shapes.get(name, tensor.named_shape), options.dims))
    nodes = [node.attrs["proto"] for node in nodes_between(source, (), names)[0]]
    found = types_in(annotated(Model(inputs, nodes, [], dict(source.weights), source.opsets)))
    return {name: found[name] for name in names if name in found}


registry.add(Format("onnx", "ONNX, opset 7 and later", (".onnx",), read, signature=rb"\x08[\x03-\x1f]"))
