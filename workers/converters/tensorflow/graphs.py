"""From a GraphDef and its library of functions to nodes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workers.converters.tensorflow.attributes import value_of
from workers.converters.tensorflow.dependencies import with_dependencies
from workers.converters.tensorflow.frames import fold_frames
from workers.converters.tensorflow.nodes import CALLS, RETURN, Graph, Node, tensor_name
from workers.graph.dead_code import Cycle, live_nodes
from workers.graph.refusals import bad_file, damaged
from workers.registry import registry

MAX_OUTPUTS = 20_000
RECURSION = "which is not supported; export a model without one"
MAX_INLINED_NODES = 2_000_000
BATCH_NORM_OUTPUTS = ("y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2")
# A function refers to an output by its label, and the file does not say in which order the labels come.
OUTPUT_LABELS = {
    **dict.fromkeys(("BlockLSTM", "BlockLSTMV2", "LSTMBlockCell"), ("i", "cs", "f", "o", "ci", "co", "h")),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2"), BATCH_NORM_OUTPUTS),
    **dict.fromkeys(("Switch", "RefSwitch"), ("output_false", "output_true")),
    **dict.fromkeys(("TopK", "TopKV2"), ("values", "indices")),
    "CTCGreedyDecoder": ("decoded_indices", "decoded_values", "decoded_shape", "log_probability"),
    "CombinedNonMaxSuppression": ("nmsed_boxes", "nmsed_scores", "nmsed_classes", "valid_detections"),
    "DecodeWav": ("audio", "sample_rate"),
    "FusedBatchNormV3": (*BATCH_NORM_OUTPUTS, "reserve_space_3"),
    "GRUBlockCell": ("r", "u", "c", "h"),
    "ListDiff": ("out", "idx"),
    "MaxPoolWithArgmax": ("output", "argmax"),
    "Merge": ("output", "value_index"),
    "NonMaxSuppressionV4": ("selected_indices", "valid_outputs"),
    "NonMaxSuppressionV5": ("selected_indices", "selected_scores", "valid_outputs"),
    "TensorArrayConcatV3": ("value", "lengths"),
    "TensorArrayV3": ("handle", "flow"),
    "TensorListConcatV2": ("tensor", "lengths"),
    "TensorListPopBack": ("output_handle", "tensor"),
    "Unique": ("y", "idx"),
    "UniqueWithCounts": ("y", "idx", "count"),
}
# The attribute that counts the outputs, or lists their types.
OUTPUT_COUNTS = {
    **dict.fromkeys(("Split", "SplitV"), "num_split"),
    **dict.fromkeys(("IdentityN", "While", "StatelessWhile"), "T"),
    **dict.fromkeys((*CALLS, "If", "StatelessIf", "Case", "StatelessCase"), "Tout"),
    "DynamicPartition": "num_partitions",
    "ShapeN": "N",
    "Unpack": "num",
}


def read_graph(file: str, graph_def: Any) -> list[Node]:
    """The main graph's nodes. Attributes that name a function hold it as a Graph."""
    functions: dict[str, Graph] = {}
    for proto in _functions_in_order(file, graph_def):
        functions[proto.signature.name.decode()] = _function(file, proto, functions)
    return _structured(file, [_node(file, proto, functions) for proto in graph_def.node])


def _functions_in_order(file: str, graph_def: Any) -> list[Any]:
    """Those that the main graph leads to, each after the ones that it calls."""
    library = {proto.signature.name.decode(): proto for proto in graph_def.library.function}

    def called(nodes: Sequence[Any]) -> Iterator[str]:
        for node in nodes:
            if node.op.decode() in library:
                yield node.op.decode()
            for attr in (entry.value for entry in node.attr if not entry.key.startswith(b"_")):
                yield from (each.name.decode() for each in ([attr.func] if attr.HasField("func") else attr.list.func))

    try:
        functions, missing = live_nodes(list(called(graph_def.node)), library, lambda proto: called(proto.node_def))
    except Cycle as cycle:
        raise bad_file(file, f'has a cycle: the function "{cycle}" calls itself, {RECURSION}') from None
    if missing:
        raise damaged(file, f'is incomplete: it calls the function "{next(iter(missing))}", and does not hold it')
    sizes: dict[str, int] = {}
    for proto in functions:
        sizes[proto.signature.name.decode()] = len(proto.node_def) + sum(sizes[name] for name in called(proto.node_def))
    if sum(sizes[name] for name in called(graph_def.node)) > MAX_INLINED_NODES:
        problem = f"has over {MAX_INLINED_NODES} nodes once its functions are inlined; export a smaller model"
        raise bad_file(file, problem, "too_large")
    return functions


def _function(file: str, proto: Any, functions: Mapping[str, Graph]) -> Graph:
    returned = {entry.key: entry.value.decode() for entry in proto.ret}
    results = [returned[argument.name] for argument in proto.signature.output_arg]
    effects = [entry.value.decode() for entry in proto.control_ret]
    end = Node(RETURN, "IdentityN", results, [], {"T": results}, controls=effects)
    nodes = _structured(file, [*(_node(file, each, functions) for each in proto.node_def), end])
    inputs = [argument.name.decode() for argument in proto.signature.input_arg]
    labels = [argument.name.decode() for argument in proto.signature.output_arg]
    return Graph(file, nodes, inputs, end.outputs, labels=labels)


def _node(file: str, proto: Any, functions: Mapping[str, Graph]) -> Node:
    name, node_type, sources = proto.name.decode(), proto.op.decode(), [each.decode() for each in proto.input]
    if not name or not node_type or "" in sources:
        raise damaged(file, "is damaged or no TensorFlow graph: a node lacks its name, its op or an input")
    node = Node(name, node_type, [each for each in sources if not each.startswith("^")], [])
    node.controls = [each.removeprefix("^") for each in sources if each.startswith("^")]
    node.labels = functions[node_type].labels if node_type in functions else OUTPUT_LABELS.get(node_type, ())
    if node_type in functions:
        node.type, node.attrs = "PartitionedCall", {"f": functions[node_type], "Tout": functions[node_type].outputs}
        return node
    for entry in proto.attr:
        # An underscore marks a note for TensorFlow's own runtime.
        if entry.key == b"_output_shapes" or not entry.key.startswith(b"_"):
            try:
                node.attrs[entry.key.decode()] = value_of(entry.value, functions)
            except OverflowError as error:
                problem = f'has a node "{name}" in which {error}; export a smaller one'
                raise bad_file(file, problem, "too_large") from None
            except ValueError as error:
                raise damaged(file, f'has a node "{name}" whose values do not match their shape ({error})') from None
    return node


def _structured(file: str, nodes: list[Node]) -> list[Node]:
    _connect(file, nodes)
    outer, bodies = fold_frames(file, nodes)
    for body in bodies:
        body.nodes = with_dependencies(body.nodes)
    return with_dependencies(outer)


def _connect(file: str, nodes: Sequence[Node]) -> None:
    """Give each tensor one spelling, and each node its outputs."""
    labelled = {node.name: node.labels for node in nodes}
    counts = {node.name: _stated_output_count(node) for node in nodes}
    foreign = _label_foreign_outputs(nodes)
    for node in nodes:
        for position, reference in enumerate(node.inputs):
            name, *path = reference.split(":")
            labels = labelled.get(name)
            index = labels.index(path[0]) if labels and len(path) == 2 else int(path[-1]) if path else 0
            if name in foreign and len(path) == 2:
                index += foreign[name].index(path[0])
            node.inputs[position] = tensor_name(name, index)
            counts[name] = max(counts.get(name, 0), index + 1)
    for node in nodes:
        if counts[node.name] > MAX_OUTPUTS:
            problem = f'has a node "{node.name}" with {counts[node.name]} outputs, and our limit is {MAX_OUTPUTS}'
            raise bad_file(file, f"{problem}; export it for a shorter sequence", "too_large")
        node.outputs = [tensor_name(node.name, index) for index in range(max(counts[node.name], 1))]


def _label_foreign_outputs(nodes: Sequence[Node]) -> dict[str, Sequence[str]]:
    """Of an op that we do not know, only the labels that are read show. Each becomes an output, or a run of them."""
    unlabelled = (node for node in nodes if not node.labels)
    foreign = {node.name: node for node in unlabelled if ("tensorflow", node.type) not in registry.mappings}
    counts: dict[str, dict[str, int]] = {}
    for name, *path in (reference.split(":") for node in nodes for reference in node.inputs):
        if name in foreign and len(path) == 2:
            labels = counts.setdefault(name, {})
            labels[path[0]] = min(max(labels.get(path[0], 0), int(path[1]) + 1), MAX_OUTPUTS)
    for name, labels in counts.items():
        foreign[name].output_labels = [label for label in sorted(labels) for _ in range(labels[label])]
    return {name: foreign[name].output_labels for name in counts}


def _stated_output_count(node: Node) -> int:
    stated = node.labels or node.attrs.get(OUTPUT_COUNTS.get(node.type, ""), 1)
    return stated if isinstance(stated, int) else len(stated)
