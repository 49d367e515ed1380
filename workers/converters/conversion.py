"""From uploads to the one ONNX model that every output is made of."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import onnx
from onnx import helper

from opforge.errors import InputError, invalid
from opforge.plugin import Format, Registry
from opforge.specs import ConvertOptions, Limits, output_kind
from ops.formats import formats_named_by
from workers.converters.common.outline import outline_of
from workers.converters.common.pytorch_weights import refuse_pytorch_weights
from workers.converters.common.requested_state import with_requested_pairs, with_state_dims
from workers.converters.common.translation import translate
from workers.converters.common.uploads import EXPORT_FROM_KERAS, NOT_WEIGHTS, Uploads
from workers.converters.onnx.reader import OnnxSource, cut_model
from workers.graph.model import Model, every_node, subgraphs
from workers.graph.node_count import check_node_count
from workers.graph.refusals import bad_file
from workers.graph.saving import annotated, types_in
from workers.graph.specialization import specialized

CHECKPOINT = re.compile(r"\.(ckpt|meta|index|data-\d+-of-\d+|pdparams|pdopt|solverstate)$", re.I)
# Caffe's snapshots may be HDF5 too.
KERAS = re.compile(r"(\.keras|(?<!\.caffemodel)(?<!\.solverstate)\.(h5|hdf5))$", re.I)
MAX_NODES_IN_AN_ERROR = 2000

log = logging.getLogger(__name__)


def read_model(uploads: Uploads, options: ConvertOptions, registry: Registry, limits: Limits) -> tuple[Format, Model]:
    _refuse_keras(uploads, registry)
    refuse_pytorch_weights(uploads, registry)
    kind = registry.formats[options.format] if options.format else _tell_format(uploads, registry)
    try:
        source = kind.read(uploads, options)
    except InputError as error:
        raise _with_likely_format(error, uploads, kind, registry) from None
    log.info("read %s as %s: %d nodes", source.file, kind.name, len(source.nodes))
    check_node_count(len(source.nodes), limits)
    if unused := sorted(uploads.paths.keys() - uploads.used):
        log.info("not used: %s", ", ".join(unused[:20]))
    source = with_requested_pairs(source, options)
    is_onnx = isinstance(source, OnnxSource)
    try:
        model = (
            cut_model(source, options)
            if isinstance(source, OnnxSource)
            else translate(source, kind.name, options, registry)
        )
    except InputError as error:
        # Some models can be checked only once they are cut, and their graph shows where.
        if options.to == "check" and len(source.nodes) <= MAX_NODES_IN_AN_ERROR:
            error.details["graph"] = outline_of(source, {}).model_dump(exclude_none=True)
        raise
    inferred = types_in(annotated(model)) if is_onnx and options.to == "check" else {}
    outline = outline_of(source, model.tensors | inferred | model.inputs, model.flow)
    model = (
        model if is_onnx else specialized(model, registry, is_export=output_kind(options.to) not in ("native", "check"))
    )
    check_node_count(sum(1 for _ in every_node(model.nodes)), limits, "once converted")
    _name_repeated_outputs(model)
    model.channels_last, model.assumptions, model.outline = kind.channels_last, source.assumptions, outline
    ranged = options.model_copy(update={"dims": {**(options.dims or {}), **source.dims}})
    return kind, with_state_dims(model, source, ranged)


def _refuse_keras(uploads: Uploads, registry: Registry) -> None:
    """Unless it only lies beside a model. Its JSON files would be taken for Paddle's."""
    if not any(uploads.ending(*each.endings) for each in registry.formats.values()):
        for name in filter(KERAS.search, uploads.paths):
            uploads.check(name, NOT_WEIGHTS)
            raise bad_file(name, f"is a Keras model, {EXPORT_FROM_KERAS}", "unsupported_format")


def _name_repeated_outputs(model: Model) -> None:
    """Each port needs a name of its own, so the second `y` is a copy named `y_2`."""
    taken = {*model.inputs, *model.weights, *(name for node in every_node(model.nodes) for name in node.output)}

    def copies(names: list[str]) -> Iterator[tuple[int, onnx.NodeProto]]:
        seen = set[str]()
        for position, name in enumerate(names):
            if name in seen:
                taken.add(copy := next(each for number in count(2) if (each := f"{name}_{number}") not in taken))
                yield position, helper.make_node("Identity", [name], [copy], copy)
            seen.add(name)

    # In a subgraph, ONNX Runtime leaves the second unwritten.
    for graph in [graph for node in every_node(model.nodes) for graph in subgraphs(node)]:
        for position, node in copies([port.name for port in graph.output]):
            graph.node.append(node)
            graph.output[position].name = node.name
    for position, node in copies(list(model.outputs)):
        model.nodes.append(node)
        model.outputs[position] = node.name
        if node.input[0] in model.tensors:
            model.tensors[node.name] = model.tensors[node.input[0]]
    updates = model.outputs[len(model.given_outputs) :]
    model.state = [replace(pair, output=name) for pair, name in zip(model.state, updates, strict=True)]


def _by_signature(uploads: Uploads, name: str, registry: Registry) -> list[Format]:
    head = uploads.head(name)
    return [each for each in registry.formats.values() if each.signature and re.match(each.signature, head, re.S)]


def _tell_format(uploads: Uploads, registry: Registry) -> Format:
    names = list(uploads.paths)
    found = formats_named_by(names, registry)
    if not found and len(names) == 1:
        uploads.check(names[0])
        found = _by_signature(uploads, names[0], registry)
    if len(found) == 1:
        return found[0]
    if found:
        kinds = " and ".join(sorted(each.name for each in found))
        problem = f'there are {kinds} files; send one model, or name its "format"'
        raise invalid("ambiguous_files", "files", problem)
    if checkpoints := list(filter(CHECKPOINT.search, names)):
        problem = "is a training checkpoint, not a model for inference; export a frozen graph, a SavedModel, "
        raise bad_file(checkpoints[0], problem + "a Paddle inference model or ONNX", "unsupported_format")
    endings = ", ".join(ending for each in registry.formats.values() for ending in each.endings)
    problem = f'is of no known format; send files that end in {endings}, or name the "format"'
    raise bad_file(names[0], problem, "unsupported_format")


def _with_likely_format(error: InputError, uploads: Uploads, kind: Format, registry: Registry) -> InputError:
    name = error.details.get("file")
    likely = _by_signature(uploads, name, registry) if error.code == "bad_model" and name in uploads.paths else []
    if not likely or kind in likely:
        return error
    problem = f'is no {kind.name} file, and looks like {likely[0].name}; rename it, or add "format": "{likely[0].name}"'
    return bad_file(str(name), problem, "wrong_format")
