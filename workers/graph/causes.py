"""From all that failed in a conversion to its root causes, and to the inputs that would settle them."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opforge.errors import InputError
from opforge.manifest import RefusedNode
from workers.graph.dataflow import Dataflow, FlowNode, Origin
from workers.graph.folding import SHAPE_READERS
from workers.graph.model import Model, every_node, reads
from workers.graph.open_shapes import OpenShapes, is_open
from workers.graph.ports import unbounded_inputs
from workers.graph.refusals import NodesRefused, Refusal, listed, without_advice
from workers.graph.saving import annotated, types_in
from workers.graph.types import TensorType

# An input of more elements is the model's data, and no setting that a request would spell out.
MAX_EXAMPLE_ELEMENTS = 8


@dataclass
class Diagnosis:
    """`source` is the model as it was read, and `model` has the ports that the request asks for."""

    source: Model
    model: Model
    to: str
    channels_last: bool

    @contextmanager
    def raising_root_causes(self) -> Iterator[None]:
        try:
            yield
        except (NodesRefused, OpenShapes) as error:
            raise self.root_causes(error)[0] from None

    def root_causes(self, error: InputError) -> list[InputError]:
        """Refused nodes, open inputs or both, in that order."""
        if not isinstance(error, NodesRefused | OpenShapes):
            return [error]
        refused = error.nodes if isinstance(error, NodesRefused) else []
        # A library needs a bound on every size, and an export every rank.
        ports = self.source.inputs
        is_native = self.to == "native"
        wanted = {name for name, port in ports.items() if port.shape is None}
        wanted.update(unbounded_inputs(self.source) if is_native else ())
        roots, needy = list[RefusedNode](), list[RefusedNode]()
        for node in self._without_knock_ons(refused):
            deciders, shapes = self._deciding_inputs(node)
            if shapes and not deciders:
                wanted.update(shapes)
                needy.append(node)
            else:
                outputs = self._outputs_after.get(_origin(node))
                roots.append(node.model_copy(update={"reason": self._reason(node, deciders), "outputs": outputs}))
        causes: list[InputError] = [NodesRefused(roots)] if roots else []
        if wanted:
            inputs = {name: port for name, port in ports.items() if name in wanted}
            ranges = self.source.dims if is_native and not needy else None
            causes.append(OpenShapes(inputs, self.channels_last, needy[0] if needy else None, ranges))
        return causes or [error]

    def _without_knock_ons(self, refused: Sequence[RefusedNode]) -> list[RefusedNode]:
        """After a refused node or an unknown rank, a node is at fault only if it would be whatever it read."""
        origins = list(map(_origin, refused))
        # Translation comes first, so what an output lacks is no cause of its refusals.
        early = list(map(_origin, self.source.refused))
        doubtful = self._flow.followers(early) | (self._flow.followers(origins) - set(early))
        if unranked := {name for name, port in self.source.inputs.items() if port.shape is None}:
            doubtful.update(each for each in origins if unranked.intersection(self._inputs_before.get(each, ())))

        def is_knock_on(node: RefusedNode) -> bool:
            if not isinstance(node, Refusal) or node.is_intrinsic or _origin(node) not in doubtful:
                return False
            if node.code == "not_constant":
                others = set(origins) - {_origin(node)}
                return not node.operands or self._trace(node.operands, others) is None
            return _origin(node) not in self._with_typed_operands

        return [node for node in refused if not is_knock_on(node)]

    def _deciding_inputs(self, node: RefusedNode) -> tuple[list[str], list[str]]:
        """The inputs whose values, and the open ones whose shapes, the node cannot do without."""
        deciders, needs_shapes = list[str](), node.code == "open_shape"
        if isinstance(node, Refusal) and node.code == "not_constant":
            deciders, needs_shapes = self._trace(node.operands, set()) or ([], False)
        before = self._inputs_before.get(_origin(node), self.source.inputs) if needs_shapes else ()
        return deciders, [name for name in before if is_open(self.source.inputs[name])]

    def _trace(self, tensors: Sequence[str], refused: set[Origin]) -> tuple[list[str], bool] | None:
        """The inputs whose values these follow from, and whether shapes count too. None if a refused node does."""
        pending, reads_shapes = set(tensors), False
        for node in reversed(self.model.nodes):
            if pending.isdisjoint(node.output):
                continue
            if self.model.origin(node) in refused:
                return None
            pending.difference_update(node.output)
            reads_shapes |= node.op_type in SHAPE_READERS
            pending.update(() if node.op_type in SHAPE_READERS else reads(node))
        if pending - self.model.inputs.keys() - self.model.weights.keys():
            return None
        return [name for name in self.model.inputs if name in pending], reads_shapes

    def _reason(self, node: RefusedNode, deciders: Sequence[str]) -> str:
        before = [name for name in self._inputs_before.get(_origin(node), ()) if is_open(self.source.inputs[name])]
        if node.type == "If" and self.to != "native" and before and not self.source.flow:
            return f'{node.reason}; static shapes may decide it, so give the shapes of {listed(before)} in "inputs"'
        if node.code not in ("not_constant", "open_shape"):
            return node.reason
        is_native_only = self.to == "native" and _origin(node) not in map(_origin, self.model.refused)
        otherwise = 'use "to": "onnx", or cut the model before it' if is_native_only else "cut the model before it"
        problem = without_advice(node.reason)
        if not deciders:
            return f"{problem}, and no input's shape or value settles that; {otherwise}"
        subject = f"the input{'s' * (len(deciders) > 1)} {listed(deciders)}"
        examples = [{"name": name, "value": _example_value(self.source.inputs[name])} for name in deciders]
        if len(deciders) == len(self.source.inputs) or any(each["value"] is None for each in examples):
            advice = f'{otherwise}; or, if they never change, give them as a "value" in "inputs"'
            return f"{problem}; that follows from the data in {subject}, so {advice}"
        advice = f'give {"each" if len(deciders) > 1 else "it"} a value, for example "inputs": {json.dumps(examples)}'
        return f"{problem}; that follows from {subject}, so {advice}" + ', or use "to": "onnx"' * is_native_only

    @cached_property
    def _flow(self) -> Dataflow:
        source = self.source
        if source.flow:
            return source.flow
        nodes = [
            FlowNode({*map(source.origin, every_node([node]))}, list(reads(node)), node.output) for node in source.nodes
        ]
        return Dataflow(nodes, {name: name for name in source.inputs}, source.outputs)

    @cached_property
    def _outputs_after(self) -> dict[Origin, list[str]]:
        return self._flow.outputs_after(self.model.outputs)

    @cached_property
    def _inputs_before(self) -> dict[Origin, list[str]]:
        return self._flow.inputs_before()

    @cached_property
    def _with_typed_operands(self) -> set[Origin]:
        """The nodes that were judged on the real dtypes and ranks of their operands and results."""
        model, inferred = self.model, types_in(annotated(self.model))

        def is_typed(name: str) -> bool:
            tensor = inferred.get(name, TensorType()).completed_by(model.tensors.get(name, TensorType()))
            return name in model.weights or (tensor.dtype is not None and tensor.shape is not None)

        tensors = ((node, [*reads(node), *filter(None, node.output)]) for node in model.nodes)
        untyped = {model.origin(node) for node, names in tensors if not all(map(is_typed, names))}
        return {*map(model.origin, model.nodes)} - untyped - {*map(_origin, model.refused)}


def _origin(node: RefusedNode) -> Origin:
    return node.name, node.type


def _example_value(port: TensorType) -> object:
    if port.shape is None or is_open(port):
        return None
    shape = [size or 0 for size in port.shape]
    return np.ones(shape, port.dtype).tolist() if math.prod(shape) <= MAX_EXAMPLE_ELEMENTS else None
