"""Read a .tflite file."""

from collections import Counter
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeVar

import numpy as np

from opforge.plugin import Format
from opforge.specs import ConvertOptions, output_kind
from workers.converters.common.source import SourceModel
from workers.converters.common.uploads import Uploads
from workers.converters.tflite.flatbuffer import Fields, Malformed, TooLarge, decode, flexible_map
from workers.converters.tflite.flex import flex_node
from workers.converters.tflite.floats import on_floats
from workers.converters.tflite.quantization import ACTIVATION_DTYPES, Quantization, quantization_of
from workers.converters.tflite.schema import MODEL, OPERATORS
from workers.converters.tflite.variables import as_resources, with_variables
from workers.converters.tflite.weights import Buffers, dtype_of
from workers.graph.origins import SourceNode
from workers.graph.refusals import bad_file, damaged
from workers.graph.types import TensorType
from workers.registry import registry

IDENTIFIER, SCHEMA_VERSION = b"TFL3", 3
ABSENT = -1
SUBGRAPH_OPTION = "_subgraph_index"
MAX_CUSTOM_OPTION_BYTES = 2**14

Item = TypeVar("Item")


def read(uploads: Uploads, options: ConvertOptions) -> SourceModel:
    file = uploads.lone("the model", *FORMAT.endings)
    data = uploads.path(file).read_bytes()
    if data[4:8] != IDENTIFIER:
        raise bad_file(file, "is no TFLite model, since it lacks the mark TFL3; send what the TFLite converter wrote")
    try:
        model = decode(data, MODEL)
        if model["version"] != SCHEMA_VERSION:
            raise Malformed(f"has the schema version {model['version']}, not {SCHEMA_VERSION}")
        buffers = Buffers(data, model["buffers"])
        graphs = [_Subgraph(each, model["operator_codes"], buffers) for each in model["subgraphs"]]
        keeps = options.state == "variables"
        # Within one run, a loop's body sees what its last pass left.
        sources = [graph.source(file, at, keeps or at > 0) for at, graph in enumerate(graphs)]
        _link(sources)
        entry_point = _entry_point(graphs, sources, model["signature_defs"], options)
        has_variables = any(node.type == "VAR_HANDLE" for source in sources for node in source.nodes)
        return with_variables(entry_point, sources, keeps) if has_variables else entry_point
    except RecursionError:
        raise bad_file(file, "nests its subgraphs too deeply; export a flatter model", "too_large") from None
    except Malformed as problem:
        raise damaged(file, str(problem)) from None
    except TooLarge as problem:
        raise bad_file(file, f"{problem}, which is our limit; export it with dense weights", "too_large") from None


def _item(items: list[Item], index: int, role: str) -> Item:
    if not 0 <= index < len(items):
        raise Malformed(f"lacks the {role} {index}")
    return items[index]


class _Subgraph:
    def __init__(self, table: Fields, codes: list[Fields], buffers: Buffers) -> None:
        self.table, self.codes, self.buffers = table, codes, buffers
        self.tensors: dict[str, Fields] = {}
        for index, tensor in enumerate(table["tensors"]):
            # The file goes by index, so its names may repeat or be stripped.
            name = tensor["name"] or f"tensor_{index}"
            while name in self.tensors:
                name += f"_{index}"
            self.tensors[name] = tensor
        self.names = list(self.tensors)

    def source(self, file: str, number: int, writes_variable_tensors: bool) -> SourceModel:
        inputs, outputs = ([self.name(index) for index in self.table[side].tolist()] for side in ("inputs", "outputs"))
        nodes = [self._node(operator) for operator in self.table["operators"]]
        made = {*inputs, *(name for node in nodes for name in node.outputs)}
        uses = Counter([*outputs, *(name for node in nodes for name in node.reads())])
        weights, variables = {}, set()
        for name in (name for name in uses if name not in made):
            tensor = self.tensors[name]
            if kind := self.buffers.special_kind(tensor):
                attrs = {"value": self.buffers.array(tensor)} if kind == "COMPLEX64_CONSTANT" else {}
                nodes.append(SourceNode(name, kind, [], [name], attrs))
            elif tensor["is_variable"] and uses[name] > 1:
                # One op would have to see what another wrote into it.
                nodes.append(SourceNode(name, "SHARED_VARIABLE", [], [name]))
            elif tensor["is_variable"]:
                weights[name] = self.buffers.initial_state(tensor)
                variables.add(name)
            elif len(self.buffers.stored(tensor)) or 0 in tensor["shape"] or tensor["sparsity"]:
                weights[name] = self.buffers.array(tensor)
        used = {name: tensor for name, tensor in self.tensors.items() if name in made or name in uses}
        quantizations = {name: found for name, tensor in used.items() if (found := quantization_of(tensor))}
        tensors = {name: _described(tensor, quantizations.get(name)) for name, tensor in used.items()}
        source = SourceModel(file, nodes, inputs, outputs, weights, tensors)
        if writes_variable_tensors:
            source, copies = as_resources(source, variables, number)
            quantizations |= {name: quantizations[each] for name, each in copies.items() if each in quantizations}
        return on_floats(source, quantizations)

    def name(self, index: int) -> str:
        return _item(self.names, index, "tensor")

    def _node(self, operator: Fields) -> SourceNode:
        code = _item(self.codes, operator["opcode_index"], "operator code")
        number = max(code["builtin_code"], code["deprecated_builtin_code"])
        node_type = OPERATORS.get(number, f"BUILTIN_{number}")
        options = (operator["builtin_options"] or {}) | (operator["builtin_options_2"] or {})
        attrs = {name: each.tolist() if isinstance(each, np.ndarray) else each for name, each in options.items()}
        inputs = ["" if index == ABSENT else self.name(index) for index in operator["inputs"].tolist()]
        outputs = [self.name(index) for index in operator["outputs"].tolist()]
        if node_type == "CUSTOM":
            node_type, attrs = self._custom(code["custom_code"], operator, [*filter(None, inputs), *outputs])
        if outputs:
            attrs["output_dtype"] = dtype_of(self.tensors[outputs[-1]])
        return SourceNode(outputs[0] if outputs else node_type, node_type, inputs, outputs, attrs)

    def _custom(self, code: str, operator: Fields, tensors: list[str]) -> tuple[str, dict[str, Any]]:
        place = operator["large_custom_options_offset"], operator["large_custom_options_size"]
        options = self.buffers.bytes_at(operator["custom_options"], *place)
        # What is written to a resource is no output, so the writer would be lost.
        has_state = any(self.tensors[name]["type"] == "resource" for name in tensors)
        if not has_state and (flex := flex_node(code, options.tobytes())):
            return flex
        entries = flexible_map(options.tobytes()) if len(options) <= MAX_CUSTOM_OPTION_BYTES else None
        return code, {"custom_options": options} if entries is None and len(options) else entries or {}


def _described(tensor: Fields, quantization: Quantization | None) -> TensorType:
    sizes = tensor["shape_signature"] if len(tensor["shape_signature"]) else tensor["shape"]
    described = TensorType(dtype_of(tensor), tuple(None if size < 0 else size for size in sizes.tolist()))
    # A wide integer is an index or a size, even if it was given a scale.
    if quantization is None or quantization.axis is not None or described.dtype not in ACTIVATION_DTYPES:
        return described
    return replace(described, scale=quantization.scale.item(), zero_point=quantization.zero_point.item())


def _link(sources: list[SourceModel]) -> None:
    """Give nodes the subgraphs that they call: `body_subgraph_index` becomes `body_graph`."""
    calls: dict[int, set[int]] = {index: set() for index in range(len(sources))}
    for caller, source in enumerate(sources):
        for node in (node for node in source.nodes if node.type in OPERATORS.values()):
            for option in [name for name in node.attrs if name.endswith(SUBGRAPH_OPTION)]:
                callee = node.attrs.pop(option)
                node.attrs[f"{option.removesuffix(SUBGRAPH_OPTION)}_graph"] = _item(sources, callee, "subgraph")
                calls[caller].add(callee)
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as cycle:
        raise Malformed(f"has a cycle: its subgraph {cycle.args[1][0]} calls itself") from None


def _entry_point(
    graphs: list[_Subgraph], sources: list[SourceModel], signatures: list[Fields], options: ConvertOptions
) -> SourceModel:
    """The first subgraph, unless only another signature has the tensors that the request names."""
    unsigned: Fields = {"inputs": [], "outputs": []}
    by_subgraph = {0: unsigned} | {each["subgraph_index"]: each for each in signatures}
    wanted = {*(entry.name for entry in options.inputs), *options.outputs}
    candidates = [
        _with_ports(_item(sources, index, "subgraph"), graphs[index], signature, options)
        for index, signature in by_subgraph.items()
    ]
    return next((each for each in candidates if wanted <= {*each.tensors, *each.aliases}), candidates[0])


def _with_ports(source: SourceModel, graph: _Subgraph, signature: Fields, options: ConvertOptions) -> SourceModel:
    """Ports keep the subgraph's order, and take the signature's names where those mean nothing else."""
    aliases: dict[str, str] = {}
    for port in (*signature["inputs"], *signature["outputs"]):
        if port["name"] and port["name"] not in graph.tensors:
            aliases.setdefault(port["name"], graph.name(port["tensor_index"]))
    public = {name: alias for alias, name in aliases.items()}
    tensors = dict(source.tensors)
    for name in source.inputs:
        shape, usual = tensors[name].shape, tuple(graph.tensors[name]["shape"].tolist())
        # A library needs a batch size, and LiteRT too runs with the one in the file until it is told another.
        needs_sizes = output_kind(options.to) in ("native", "check")
        if needs_sizes and shape and usual and shape == (None, *usual[1:]) and usual[0] > 0:
            tensors[name] = replace(tensors[name], shape=usual)
    inputs = [public.get(name, name) for name in dict.fromkeys(source.inputs)]
    outputs = [public.get(name, name) for name in dict.fromkeys(source.outputs)]
    return replace(source, inputs=inputs, outputs=outputs, tensors=tensors, aliases=aliases)


FORMAT = Format(
    "tflite",
    "TensorFlow Lite (LiteRT), float or quantised",
    (".tflite", ".lite"),
    read,
    signature=b".{4}" + IDENTIFIER,
    ignores=frozenset({"output_dtype"}),
    channels_last=True,
)
registry.add(FORMAT)
