"""Join a prototxt and a caffemodel into one graph, in which each tensor has one writer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opforge.errors import InputError
from opforge.plugin import Format
from opforge.specs import ConvertOptions
from ops.library.signatures import keywords_of
from workers.converters.caffe.caffemodel import Blobs, Stored, read_caffemodel
from workers.converters.caffe.net import Layer, input_shapes, is_solver, parse_net
from workers.converters.caffe.prototxt import Message, read_prototxt
from workers.converters.common.source import SourceModel, mapped_types, numbered_outputs
from workers.converters.common.uploads import Uploads
from workers.graph.origins import SourceNode
from workers.graph.refusals import bad_file, listed
from workers.graph.types import TensorType
from workers.registry import registry

PROTOTXT = (".prototxt", ".prototxt.txt")
# What training leaves behind, by its ending.
NOT_MODELS = {
    (".solverstate", ".solverstate.h5"): "is a solver's state, which holds no weights; send the .caffemodel beside it",
    (".caffemodel.h5",): "is a snapshot in HDF5; load it in Caffe, and save it as a .caffemodel",
}
# The layers whose block of parameters is not named after their type.
CONVOLUTIONS = ("ConvolutionDepthwise", "Deconvolution", "DepthwiseConvolution", "Im2col")
BLOCKS = dict.fromkeys(CONVOLUTIONS, "convolution_param") | dict.fromkeys(("LSTM", "RNN"), "recurrent_param")
BLOCKS |= {"Normalize": "norm_param", "SpatialTransformer": "st_param"}
# These steer training or pick a library, and no result at inference depends on them.
IGNORED = frozenset(
    {"phase", "loss_weight", "propagate_down", "blobs_lr", "weight_decay", "blob_share_mode", "transform_param"}
    | {"engine", "filler", "weight_filler", "bias_filler", "scale_filler"}
)


def read(uploads: Uploads, options: ConvertOptions) -> SourceModel:
    weights_file = uploads.optional("the weights", ".caffemodel")
    if weights_file is None:
        _refuse_snapshots(uploads)
    file, message = _prototxt(uploads, weights_file)
    net = parse_net(message, file)
    shapes = input_shapes(net, file)
    layers = [layer for layer in net.running_layers() if layer.type != "Input"]
    if net.layers:
        _rename_enum_types(layers)
    source = _wired(layers, list(shapes), file)
    source.aliases = {**numbered_outputs(source.nodes, source.inputs, options.outputs), **source.aliases}
    names = [*shapes, *(name for node in source.nodes for name in node.outputs)]
    source.tensors = {name: TensorType("float32", shapes.get(name)) for name in names}

    stored = read_caffemodel(uploads.path(weights_file), weights_file) if weights_file else Stored()
    mapped = mapped_types(options, "caffe")
    for node, arrays in zip(source.nodes, _weights(layers, stored), strict=True):
        mapping = None if node.type in mapped else registry.mappings.get(("caffe", node.type))
        takes_blobs = mapping is not None and "blobs" in keywords_of(mapping)[0]
        if arrays and mapping and not takes_blobs:
            problem = f'has weights for "{node.name}", and a {node.type} layer takes none'
            raise bad_file(str(weights_file), f'{problem}; send the caffemodel that was trained with "{file}"')
        if arrays or takes_blobs:
            node.attrs["blobs"] = Blobs(arrays, weights_file)
    source.missing_for = partial(_missing_weights, file)
    return source


def _missing_weights(file: str, nodes: Sequence[SourceNode]) -> InputError | None:
    names = [node.name for node in nodes if isinstance(blobs := node.attrs.get("blobs"), Blobs) and blobs.are_missing]
    problem = f"comes without the weights of {listed(names)}; send the .caffemodel with it"
    return bad_file(file, problem, "missing_file") if names else None


def _refuse_snapshots(uploads: Uploads) -> None:
    for endings, problem in NOT_MODELS.items():
        if names := uploads.ending(*endings):
            raise bad_file(names[0], problem, "unsupported_format")


def _prototxt(uploads: Uploads, weights_file: str | None) -> tuple[str, Message]:
    """A zipped training folder also has a solver and a training net. Beside the weights, any name will do."""
    others = [name for name in uploads.paths if name != weights_file]
    names = uploads.ending(*PROTOTXT) or (others if len(others) == 1 else [])
    if not names:
        problem = "comes without the net's definition; send the deploy .prototxt with it"
        raise bad_file(weights_file or others[0], problem, "missing_file")
    names = [name for name in names if "deploy" in name.rpartition("/")[2].lower()] or names
    messages = {name: read_prototxt(uploads.path(name), name) for name in names}
    nets = [name for name in names if not is_solver(messages[name])] or names[:1]
    if len(nets) > 1:
        raise bad_file(nets[0], f'and "{nets[1]}" could each be the net; send one of them', "ambiguous_files")
    return nets[0], messages[nets[0]]


def _squashed(name: str) -> str:
    return name.replace("_", "").lower()


def _rename_enum_types(layers: Sequence[Layer]) -> None:
    """INNER_PRODUCT becomes InnerProduct."""
    types = {_squashed(name): name for kind, name in registry.mappings if kind == "caffe"}
    for layer in layers:
        layer.type = types.get(_squashed(layer.type), layer.type)


def _attrs(layer: Layer) -> dict[str, Any]:
    """The fields in the layer's own block of parameters, and any others that it has."""
    own_blocks = (_squashed(f"{layer.type}_param"), _squashed(BLOCKS.get(layer.type, "")))
    # A plugin's layer may call its block anything.
    is_foreign = ("caffe", layer.type) not in registry.mappings
    fields, others = dict[str, Any](), {}
    for name, value in (layer.model_extra or {}).items():
        is_own = _squashed(name) in own_blocks or (is_foreign and name.endswith("_param") and name not in IGNORED)
        if is_own and isinstance(value, dict):
            fields |= value
        else:
            others[name] = value
    return others | fields


def _wired(layers: Sequence[Layer], inputs: list[str], file: str) -> SourceModel:
    """A blob's last writer keeps its name, and an earlier one makes `blob@layer`. An input keeps its name too."""
    last_writers = {top: layer for layer in layers for top in layer.top}
    taken = {*inputs, *last_writers}
    current = {name: name for name in inputs}
    unread, nodes = set[str](), list[SourceNode]()
    for layer in layers:
        _check_blobs(layer, current, file)
        bottoms = [current[name] for name in layer.bottom]
        for top in layer.top:
            current[top] = top
            if top in inputs or last_writers[top] is not layer:
                current[top] = f"{top}@{layer.name}"
                if current[top] in taken:
                    current[top] += f"@{len(nodes)}"
                taken.add(current[top])
        unread.difference_update(layer.bottom)
        unread.update(layer.top)
        tops = [current[name] for name in layer.top]
        nodes.append(SourceNode(layer.name or next(iter(tops), ""), layer.type, bottoms, tops, _attrs(layer)))
    aliases = {node.name: node.outputs[0] for node in nodes if node.outputs and node.name not in taken}
    rewritten = {name: current[name] for name in inputs}
    return SourceModel(file, nodes, inputs, sorted(unread), aliases=aliases, output_aliases=rewritten)


def _check_blobs(layer: Layer, written: dict[str, str], file: str) -> None:
    for name in layer.bottom:
        if name not in written:
            problem = f'has the layer "{layer.name}" read "{name}" before anything writes it'
            raise bad_file(file, f"{problem}; correct the name, or the order of the layers, which can have no cycle")
    for name in layer.top:
        if (name in written and name not in layer.bottom) or layer.top.count(name) > 1:
            raise bad_file(file, f'has the layer "{layer.name}" make "{name}" a second time; rename its top')


def _weights(layers: Sequence[Layer], stored: Stored) -> list[list[np.ndarray]]:
    """Each layer's blobs. Those that layers share by name need be stored for only one of them."""
    own = [stored[layer.name].popleft() if stored.get(layer.name) else [] for layer in layers]
    shared: dict[str, np.ndarray] = {}
    for layer, arrays in zip(layers, own, strict=True):
        shared |= {name: array for name, array in zip(layer.shared_names(), arrays, strict=False) if name}
    for layer, arrays in zip(layers, own, strict=True):
        for position, name in enumerate(layer.shared_names()):
            if name in shared and position < len(arrays):
                arrays[position] = shared[name]
            elif name in shared and position == len(arrays):
                arrays.append(shared[name])
    return own


registry.add(
    Format(
        "caffe",
        "Caffe: a deploy prototxt and its caffemodel",
        (".caffemodel", *PROTOTXT),
        read,
        weak_endings=tuple(ending for endings in NOT_MODELS for ending in endings),
        signature=rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*(name|input|layers?)\s*[:{]",
        ignores=IGNORED,
    )
)
