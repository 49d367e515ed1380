"""Read a frozen graph or a SavedModel, binary or text."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from opforge.plugin import Format
from opforge.specs import ConvertOptions
from workers.converters.common.uploads import Uploads
from workers.converters.tensorflow.graphs import read_graph
from workers.converters.tensorflow.inlining import without_calls
from workers.converters.tensorflow.messages import MESSAGES
from workers.converters.tensorflow.nodes import Graph, Node, producers_of
from workers.converters.tensorflow.quantization import check_quantized_inputs
from workers.converters.tensorflow.saved_model import init_ops, restore_variables, serving_graph, with_signature
from workers.converters.tensorflow.tables import INITIALIZERS, TABLES, with_filled_tables
from workers.converters.tensorflow.variables import FREEZE, VARIABLES, check_frozen, refuse_overwritten, with_variables
from workers.graph.dead_code import Cycle
from workers.graph.refusals import bad_file, damaged, not_understood
from workers.graph.types import TensorType
from workers.registry import registry

TEXT_START = rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*"
TEXT_GRAPH = TEXT_START + rb"(node|library|versions)\s*[:{]"
TEXT_SAVED_MODEL = TEXT_START + rb"(saved_model_schema_version|meta_graphs)\s*[:{]"
# A node, with its name and then its op.
BINARY_GRAPH = rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n.[\w./-]+\x12.[A-Z]"
BINARY_SAVED_MODEL = rb"\x08\x01\x12"
# Files of a SavedModel's folder that are not the model.
SIDE_FILE = re.compile(r"(^|/)(fingerprint\.pb$|keras_metadata\.pb$|(assets|assets\.extra|debug)/)")
CHECKPOINT = re.compile(r"\.(ckpt|meta|index|data-\d+-of-\d+)$")

# Until this version of the format, a placeholder's empty shape meant any shape.
SCALAR_PLACEHOLDERS_SINCE = 22
# Where nothing reads one of these it is a leftover, not an output.
NEVER_OUTPUTS = {"Assert", "Const", "NoOp", "Placeholder", "PlaceholderWithDefault", "Switch", "While", *VARIABLES}
NEVER_OUTPUTS |= {"AssignVariableOp", *TABLES, *INITIALIZERS}
# Their other outputs are for training or for TensorFlow itself.
ONE_OUTPUT = ("FusedBatchNorm", "Merge")
# What the operands show anyway, and notes to the runtime.
IGNORED_ATTRS = frozenset(
    {"N", "T", "U", "SrcT", "Index", "index_type", "Taxis", "Tblock_shape", "Tcrops", "Tdim", "Tidx", "Tin", "Tindices"}
    | {"Tlen", "Tmultiples", "Tout", "Tpaddings", "Tparams", "Tperm", "Tshape", "Tshift", "shape_type"}
    | {"_output_shapes", "output_shapes", "after"}
)


def read(uploads: Uploads, options: ConvertOptions) -> Graph:
    file = _model_file(uploads)
    try:
        model = _flattened(*_read_model(uploads, file, options), options)
        check_frozen(model, options)
        check_quantized_inputs(model, options)
        return model
    except Cycle as cycle:
        raise damaged(file, f'has a cycle: the tensor "{cycle}" depends on itself') from None
    except text_format.ParseError as error:
        raise damaged(file, f"is cut short, damaged or no TensorFlow graph ({str(error)[:200]})") from None
    except (DecodeError, UnicodeError):
        raise damaged(file, "is cut short, damaged or no TensorFlow graph") from None
    # Nodes lack the inputs and attributes that we have always seen TensorFlow write.
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise not_understood(file, "TensorFlow", error) from None


def _model_file(uploads: Uploads) -> str:
    candidates = Uploads({name: path for name, path in uploads.paths.items() if not SIDE_FILE.search(name)})
    # Beside a binary graph, a text file is a copy of it or a label map.
    file = candidates.optional("the model", ".pb") or candidates.optional("the model", ".pbtxt")
    if file is None:
        for name in filter(CHECKPOINT.search, uploads.paths):
            if not posixpath.basename(name).startswith("variables."):
                raise bad_file(name, f"is a training checkpoint, not a model for inference; {FREEZE}")
    return file or uploads.lone("the graph", ".pb", ".pbtxt")


def _parse(uploads: Uploads, file: str, message_type: str) -> Any:
    path, message = uploads.path(file), MESSAGES[message_type]()
    # TensorFlow writes text by default, whatever the file is called.
    is_text = any(re.match(start, uploads.head(file)) for start in (TEXT_GRAPH, TEXT_SAVED_MODEL))
    if is_text or file.lower().endswith(".pbtxt"):
        return text_format.Parse(path.read_text(encoding="utf-8-sig"), message, allow_unknown_field=True)
    return message.FromString(path.read_bytes())


def _read_model(uploads: Uploads, file: str, options: ConvertOptions) -> tuple[Graph, int]:
    """The main graph, and the version of its format."""
    if not any(re.match(start, uploads.head(file)) for start in (BINARY_SAVED_MODEL, TEXT_SAVED_MODEL)):
        graph_def = _parse(uploads, file, "GraphDef")
        return _main_graph(file, read_graph(file, graph_def)), graph_def.versions.producer
    meta_graph = serving_graph(file, _parse(uploads, file, "SavedModel"))
    nodes = read_graph(file, meta_graph.graph_def)
    restore_variables(nodes, meta_graph, uploads, file)
    refuse_overwritten(nodes, init_ops(meta_graph))
    return with_signature(_main_graph(file, nodes), meta_graph, options), meta_graph.graph_def.versions.producer


def _main_graph(file: str, nodes: list[Node]) -> Graph:
    if not nodes:
        raise damaged(file, "is cut short or no TensorFlow graph: it holds no nodes")
    # Freezing a function leaves placeholders where its loops and branches took variables.
    placeholders = [node.name for node in nodes if node.type == "Placeholder"]
    inputs = [name for name in placeholders if "unused_control_flow_input" not in name]
    return Graph(file, nodes, inputs, _loose_ends(nodes), aliases=_first_outputs(nodes))


def _first_outputs(nodes: Sequence[Node]) -> dict[str, str]:
    return {f"{node.name}:0": node.name for node in nodes if node.name in node.outputs and ":" not in node.name}


def _flattened(model: Graph, version: int, options: ConvertOptions) -> Graph:
    model = with_variables(model, options)
    nodes = with_filled_tables(without_calls(model.nodes))
    tensors: dict[str, TensorType] = {}
    for node in nodes:
        stated = node.attrs.get("_output_shapes", [])
        tensors |= {name: TensorType(None, shape) for name, shape in zip(node.outputs, stated, strict=False)}
        if node.type.startswith("Placeholder"):
            shape = node.attrs.get("shape")
            is_legacy = shape == () and node.type == "Placeholder"
            if is_legacy and version < SCALAR_PLACEHOLDERS_SINCE:
                shape = None
            if not isinstance(shape, tuple | None):
                raise damaged(model.file, f'has a placeholder "{node.name}" whose shape is of the wrong type')
            tensors[node.name] = TensorType(str(node.attrs["dtype"]), shape)
    aliases = {**_first_outputs(nodes), **model.aliases}
    return replace(model, nodes=nodes, tensors={**tensors, **model.tensors}, aliases=aliases)


def _loose_ends(nodes: Sequence[Node]) -> list[str]:
    producers = producers_of(nodes)
    read = {producers[name] for node in nodes for name in node.waits_for() if name in producers}
    outputs = []
    for node in nodes:
        source = producers.get(node.inputs[0]) if node.type == "Identity" and node.inputs else node
        is_leftover = node.type in NEVER_OUTPUTS or (source is not None and source.type == "Switch")
        if node not in read and not is_leftover:
            outputs += node.outputs[:1] if node.type.startswith(ONE_OUTPUT) else node.outputs
    return outputs


registry.add(
    Format(
        "tensorflow",
        "A frozen GraphDef, binary or text, or a zipped SavedModel",
        (".pb", ".pbtxt"),
        read,
        signature=b"|".join((BINARY_GRAPH, BINARY_SAVED_MODEL, TEXT_GRAPH, TEXT_SAVED_MODEL)),
        ignores=IGNORED_ATTRS,
        channels_last=True,
    )
)
