"""Put users' functions in the place of nodes, in one conversion."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import onnx

from opforge.errors import InputError
from opforge.manifest import RefusedNode
from opforge.plugin import Format, NodeMapping
from opforge.specs import Limits
from ops.library.onnx import unsupported
from ops.mappings import PADDLE_DIALECTS, Key, at_mapping, names_for
from workers.converters.caffe.caffemodel import Blobs
from workers.converters.common.translation import Translator
from workers.converters.custom.binding import bound_attrs, bound_inputs, bound_outputs
from workers.converters.custom.files import Functions
from workers.converters.custom.stubs import stub
from workers.graph.builder import Value
from workers.graph.custom.open_sizes import outputs_of
from workers.graph.custom.tvm_uses import TvmUse
from workers.graph.custom.uses import DOMAIN, Use, custom_node
from workers.graph.model import Model, attributes, every_node
from workers.graph.origins import SourceNode
from workers.graph.refusals import NodesRefused, refused_node
from workers.graph.types import TensorType
from workers.tvm_code.tracing import Tracer

MAX_STUBS, MAX_STUBS_IN_MESSAGE = 20, 2

log = logging.getLogger(__name__)


class Mapper:
    """`registry` has the functions' mappings in it."""

    def __init__(self, functions: Functions, limits: Limits, tracer: Tracer) -> None:
        self.functions, self.limits, self._tracer = functions, limits, tracer
        self.uses: list[Use] = []
        self.matched: Counter[Key] = Counter()
        own = list[NodeMapping]()
        for kind, name in sorted(functions.keys):
            for node_type in (name, *(dialect + name for dialect in PADDLE_DIALECTS)):
                if kind != "onnx" and (key := functions.key_for(kind, node_type)):
                    own.append(NodeMapping(kind, node_type, partial(self._as_node, key)))
        self.mapped_types = frozenset((each.format, each.node_type) for each in own)
        mappings = functions.registry.mappings | {(each.format, each.node_type): each for each in own}
        self.registry = replace(functions.registry, mappings=mappings)

    def finish(self, model: Model, kind: Format) -> None:
        """Once the model is read."""
        if kind.name == "onnx":
            self._map_onnx(model, kind)
        if self.uses:
            model.uses, model.opsets = self.uses, model.opsets | {DOMAIN: 1}
        spelled = {name.lower(): name for each in model.source_types for name in names_for(kind.name, each)}
        for key, function in self.functions.uploaded.items():
            is_near_miss = key[0] == kind.name and spelled.get(key[1].lower(), key[1]) != key[1]
            if is_near_miss and not (self.matched[key] or self.functions.key_for(kind.name, spelled[key[1].lower()])):
                raise at_mapping(function, f'the model spells this node type "{spelled[key[1].lower()]}"; write that')
            log.info("%s maps %d %s nodes of the type %s", function.name, self.matched[key], *key)
        for name in self.functions.saved_in_use:
            log.info("the saved op %s is used", name)

    def _use(self, key: Key, node: SourceNode, kind: Format, operands: Sequence[Any]) -> tuple[Use, list[Any]]:
        """A new last one of `uses`, and the operands that are present, in its order."""
        self.matched[key] += 1
        function = self.functions.function(key)
        inputs, attrs = bound_inputs(function, node, operands), bound_attrs(function, node, kind)
        absent = [at for at, each in enumerate(inputs) if each is None]
        make = partial(TvmUse, tracer=self._tracer) if function.source.language else Use
        self.uses.append(make(function, attrs, absent, self.functions.registry, self.limits))
        return self.uses[-1], [each for each in inputs if each is not None]

    def _as_node(self, key: Key, g: Translator, /, *operands: Any, node: SourceNode, **_: Any) -> list[Any]:
        if isinstance(blobs := node.attrs.get("blobs"), Blobs):
            operands += tuple(map(g.constant, blobs.arrays))
        if not all(isinstance(each, Value | None) for each in operands):
            raise unsupported("an input that is no tensor")
        use, inputs = self._use(key, node, g.format, operands)
        results: Sequence[Value]
        if any(each.dtype is None for each in inputs):
            return [g.tensor(TensorType()) for _ in node.outputs]
        if all(each.value is not None for each in inputs):
            results = list(map(g.constant, use.evaluate([each.value for each in inputs], [True] * len(inputs))))
        else:
            results = list(map(g.tensor, outputs_of(use, inputs)))
            read, made = ([each.name for each in side] for side in (inputs, results))
            g.nodes.append(custom_node(len(self.uses) - 1, read, made, made[0]))
            g.origins[results[0].name] = g.origin
        return bound_outputs(use.function, node, results)

    def _map_onnx(self, model: Model, kind: Format) -> None:
        """An ONNX model is not translated, so its nodes are replaced where they are, in subgraphs too."""
        types: dict[Key, str] = {}
        for proto in list(every_node(model.nodes)) if self.functions.keys else ():
            node = _as_source_node(model, proto, with_attrs=False)
            if key := self.functions.key_for("onnx", node.type):
                if types.setdefault(key, node.type) != node.type:
                    problem = f'"{key[1]}" could mean {types[key]} or {node.type}; add the domain, or "ai.onnx."'
                    raise at_mapping(self.functions.function(key), problem)
                try:
                    _, inputs = self._use(key, _as_source_node(model, proto), kind, [n or None for n in node.inputs])
                except InputError as error:
                    model.refused.append(refused_node(node.name, node.type, error))
                    continue
                proto.CopyFrom(custom_node(len(self.uses) - 1, inputs, node.outputs, f"{node.name}#{len(self.uses)}"))
                model.origins[proto.name] = node.name, node.type

    @contextmanager
    def explaining(self, model: Model, kind: Format) -> Iterator[None]:
        """Add to a refusal of nodes the place in a source that is at fault, and a stub for each unknown type."""
        try:
            yield
        except NodesRefused as refusal:
            for error in (use.refusal for use in self.uses if use.refusal):
                if any(error.message[:100] in node.reason for node in refusal.nodes):
                    refusal.details |= error.details | {"field": "files", "file": error.details.get("field")}
                    break
            if stubs := self.stubs(model, kind, refusal.nodes):
                refusal.details["stub"] = "\n\n".join(stubs)
                for name in self.functions.without_mappings[:1]:
                    refusal.message += f'. "{name}" has no @maps, so it was not read'
                refusal.message += ". To map a type yourself, fill this in and send it as a .py file with the model:\n"
                refusal.message += "\n".join(stubs[:MAX_STUBS_IN_MESSAGE])
            raise

    def stubs(self, model: Model, kind: Format, refused: Sequence[RefusedNode]) -> list[str]:
        unknown = unsupported("this node type").message
        types = dict.fromkeys(node.type for node in refused if node.reason.endswith(unknown))
        nodes = model.unmapped
        if kind.name == "onnx":
            nodes = [_as_source_node(model, each) for each in every_node(model.nodes) if model.origin(each)[1] in types]
        stubs = []
        for node_type in list(types)[:MAX_STUBS]:
            # A malformed node's own refusal says more than a stub would.
            with suppress(InputError, IndexError):
                stubs.append(stub(kind, [node for node in nodes if node.type == node_type]))
        return stubs


def _as_source_node(model: Model, proto: onnx.NodeProto, with_attrs: bool = True) -> SourceNode:
    attrs = attributes(proto) if with_attrs else {}
    return SourceNode(*model.origin(proto), list(proto.input), list(proto.output), attrs)
