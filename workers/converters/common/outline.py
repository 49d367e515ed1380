"""`graph.json`: the whole source model in its own framework's names, whatever part of it a request takes."""

from collections.abc import Container, Iterable, Mapping
from numbers import Integral
from pathlib import Path

import onnx

from opforge.manifest import OUTLINE_FILE, Outline, OutlineNode, OutlineTensor
from workers.converters.common.source import SourceModel
from workers.graph.dataflow import Dataflow, Origin
from workers.graph.model import every_node, name_and_type
from workers.graph.origins import SourceNode
from workers.graph.types import TensorType

MAX_NODES = 50_000


def outline_of(source: SourceModel, types: Mapping[str, TensorType], flow: Dataflow | None = None) -> Outline:
    """Weights are left out. A model of more nodes than can be drawn keeps only its ports."""
    drawn = source.nodes if len(source.nodes) <= MAX_NODES else []
    members = {tuple(node.writes): node.origins for node in flow.nodes} if flow else {}
    nodes = [_node(node, members.get(tuple(node.outputs), ()), source.weights) for node in drawn]
    known = {**source.tensors, **{source.resolve_output(name): each for name, each in types.items()}, **types}
    names = [*map(source.resolve, source.inputs), *(name for node in drawn for name in node.outputs if name)]
    return Outline(
        inputs=list(map(_text, source.inputs)),
        outputs=list(map(_text, source.outputs)),
        nodes=nodes,
        tensors={_text(name): _described(known[name]) for name in names if name in known},
        aliases={_text(name): _text(each) for name, each in source.aliases.items() if drawn and name != each},
        output_aliases={_text(name): _text(each) for name, each in source.output_aliases.items()},
    )


def _node(node: SourceNode, members: Iterable[Origin], weights: Container[str]) -> OutlineNode:
    name, kind = node.name, node.type
    if isinstance(proto := node.attrs.get("proto"), onnx.NodeProto):
        (name, kind), *members = map(name_and_type, every_node([proto]))
    return OutlineNode(
        name=_text(name).removesuffix("#unused"),
        type=_text(kind),
        inputs=[_text(each) for each in dict.fromkeys(node.reads()) if each not in weights],
        outputs=[_text(each) for each in node.outputs if each],
        inner=sorted({_text(each) for each, _ in members if each != name}) or None,
    )


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for broken UTF-8."""
    return (name if isinstance(name, bytes) else str(name).encode(errors="replace")).decode(errors="replace")


def _described(tensor: TensorType) -> OutlineTensor:
    sizes = [
        int(n) if isinstance(n, Integral) else _text(n) if isinstance(n, str) else None for n in tensor.named_shape
    ]
    return OutlineTensor(dtype=tensor.dtype, shape=None if tensor.shape is None else sizes)


def write_outline(outline: Outline, folder: Path) -> None:
    (folder / OUTLINE_FILE).write_bytes(outline.model_dump_json(exclude_none=True).encode())
