"""Run a framework's nodes through their mappings, and collect every node that does not convert."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from onnx import helper

from opforge.errors import InputError
from opforge.plugin import DTYPES, NodeMapping, Registry
from opforge.specs import ConvertOptions, DimRange
from ops.dimension_ranges import with_fixed_sizes
from ops.library.onnx import unsupported
from ops.library.signatures import keywords_of
from ops.requests import DEFAULT_OPSET
from workers.converters.common.source import SourceModel, map_slots
from workers.converters.common.subgraph_extraction import extract_subgraph
from workers.graph.builder import Value
from workers.graph.dataflow import Dataflow, FlowNode, Origin
from workers.graph.if_conversion import IfConverter
from workers.graph.model import Model, rename
from workers.graph.origins import SourceNode
from workers.graph.refusals import NotConstant, Refusal, refused_node
from workers.graph.types import Dims, TensorType


class Dead:
    """The output of a branch that is not taken. Nodes that read it do not run, unless their mapping `takes_dead`."""


DEAD = Dead()


class Translator(IfConverter):
    """The `g` of a mapping.

    A mapping gives a Value or a list of them. It is also given its `node` and `output_count` if it names them.
    """

    def __init__(self, format_name: str, registry: Registry, writes_subgraphs: bool) -> None:
        super().__init__(registry)
        # Whether a source's loop or branch may become a node, and whether one has.
        self.writes_subgraphs, self.has_subgraphs = writes_subgraphs, False
        self.format = registry.formats[format_name]
        self.refused: dict[Origin, Refusal] = {}
        # For each node of the main graph, the nodes that ran for it: itself, and those of its branches and bodies.
        self.members: dict[SourceNode, set[Origin]] = {}
        self._outermost: SourceNode | None = None
        self.unmapped: list[SourceNode] = []
        # The passes of a loop share its weights. Holding the graph keeps its id its own.
        self._weights: dict[tuple[int, str], tuple[SourceModel, Value]] = {}
        # Gives the same translation with each dimension at its max, if the request has ranges.
        self.at_largest: Callable[[], Translator] | None = None
        self._asked: dict[Origin, Dims] = {}

    def largest(self, x: Value) -> Dims:
        """Its shape when the request's dimensions are at their largest. A mapping may ask this of one operand."""
        self._asked[self.origin] = x.dims
        return self.at_largest()._asked.get(self.origin, x.dims) if self.at_largest and None in x.dims else x.dims

    def cast(self, x: Value, dtype: str | None) -> Value:
        """The frameworks and ONNX do not agree on what overflows to in the narrowest types."""
        if dtype not in (None, x.dtype, *DTYPES):
            raise unsupported(f"a cast to {dtype}")
        return super().cast(x, dtype)

    def run(self, source: SourceModel, nodes: Sequence[SourceNode], given: Mapping[str, Any]) -> dict[str, Any]:
        tensors, outer, outermost = dict(given), self.origin, self._outermost
        for node in nodes:
            self.origin, self._outermost = (node.name, node.type), outermost or node
            self.members.setdefault(self._outermost, set()).add(self.origin)
            guards = [(tensors[name], side) for name, side in node.guards if isinstance(tensors.get(name), Value)]
            with self.only_if(*guards):
                results = self._results(node, {name: self.read(source, tensors, name) for name in node.reads()})
            tensors |= {name: each for name, each in zip(node.outputs, results, strict=False) if name not in given}
        self.origin, self._outermost = outer, outermost
        return tensors

    def read(self, source: SourceModel, tensors: dict[str, Any], name: str) -> Any:
        if name not in tensors and name in source.weights:
            if (id(source), name) not in self._weights:
                self._weights[id(source), name] = source, self.constant(source.weights[name], name=name)
            tensors[name] = self._weights[id(source), name][1]
        if isinstance(tensors[name], _Missing):
            self._refuse(tensors[name].node, unsupported(f'its output "{name}"'))
            tensors[name] = self.tensor(TensorType())
        return tensors[name]

    def _results(self, node: SourceNode, operands: dict[str, Any]) -> list[Any]:
        mapping = self.registry.mappings.get((self.format.name, node.type))
        if any(each is DEAD for each in operands.values()) and not (mapping and mapping.takes_dead):
            return [DEAD] * len(node.outputs)
        is_blind = any(isinstance(each, Value) and each.dtype is None for each in operands.values())
        try:
            if mapping is None:
                self.unmapped.append(node)
                raise unsupported("this node type")
            result = self.apply(mapping, node, operands)
            results = list(result) if isinstance(result, list | tuple) else [result]
            results += [None] * (len(node.outputs) - len(results))
            return [_Missing(node) if each is None else each for each in results]
        except (MemoryError, OSError):  # A full disk is no fault of the node.
            raise
        except Exception as error:  # A node can fail in any way, in ONNX or NumPy.
            # Behind a refused node nothing is known, so only an outright refusal means anything.
            if not is_blind or (isinstance(error, InputError) and error.code == "unsupported_ops"):
                self._refuse(node, _with_operands(error, operands.values()))
            return [self.tensor(TensorType()) for _ in node.outputs]

    def apply(self, mapping: NodeMapping, node: SourceNode, operands: dict[str, Any]) -> Any:
        named, takes_any = keywords_of(mapping)
        slots = map_slots(node, operands.get)
        ignored = (self.format.ignores | mapping.ignores) - named
        keywords = {name: value for name, value in (node.attrs | slots).items() if name not in ignored}
        if not takes_any and (unknown := sorted(keywords.keys() - named)):
            raise unsupported(f'the {"input" if unknown[0] in slots else "attribute"} "{unknown[0]}"')
        context = {"node": node, "output_count": len(node.outputs)}
        keywords |= {name: value for name, value in context.items() if name in named}
        return mapping.function(self, *(operands.get(name) for name in node.inputs), **keywords)

    def _refuse(self, node: SourceNode, error: Exception) -> None:
        self.refused.setdefault((node.name, node.type), refused_node(node.name, node.type, error))


def _with_operands(error: Exception, operands: Iterable[Any]) -> Exception:
    """A branch or a loop does not say which of its operands had to be constants. Flags and counters are not floats."""
    if not isinstance(error, InputError) or error.code != "not_constant" or isinstance(error, NotConstant):
        return error
    varying = [each for each in operands if isinstance(each, Value) and each.value is None]
    counters = [each for each in varying if "float" not in str(each.dtype)]
    return NotConstant(error.message, (each.name for each in counters or varying))


class _Missing:
    """An output that its mapping does not give, which matters only if something reads it."""

    def __init__(self, node: SourceNode) -> None:
        self.node = node


def translate(source: SourceModel, format_name: str, options: ConvertOptions, registry: Registry) -> Model:
    def inferred(names: Sequence[str]) -> dict[str, TensorType]:
        own = {*map(source.resolve, source.inputs)}
        entries = [entry for entry in options.inputs if source.resolve(entry.name) in own]
        with suppress(InputError):
            upstream = options.model_copy(update={"inputs": entries, "outputs": list(names)})
            found = translate(replace(source, outputs=[]), format_name, upstream, registry)
            return {name: found.tensors[output] for name, output in zip(names, found.outputs, strict=False)}
        return {}

    def attempt(
        writes_subgraphs: bool, is_largest: bool = False
    ) -> tuple[Translator, dict[str, Value], dict[str, Any]]:
        g = Translator(format_name, registry, writes_subgraphs)
        if options.dims and not is_largest:
            g.at_largest = cache(lambda: attempt(writes_subgraphs, is_largest=True)[0])
        inputs = {name: g.tensor(_at_max(x, options) if is_largest else x, name) for name, x in part.inputs.items()}
        given = inputs | {name: g.constant(array, name=name) for name, array in part.fixed.values.items()}
        return g, inputs, g.run(source, part.nodes, {source.resolve(name): value for name, value in given.items()})

    part = extract_subgraph(source, options, inferred)
    g, inputs, tensors = attempt(True)
    if g.refused and g.has_subgraphs:
        # A mapping behind a loop may need one of its results as a constant.
        unrolled = attempt(False)
        g, inputs, tensors = (g, inputs, tensors) if g.refused.keys() < unrolled[0].refused.keys() else unrolled
    # Those that are written only in a branch that is never taken, such as one for training.
    unchanged = [each for each in part.state if tensors.get(each.output) is inputs[each.input]]
    if constants := {each.input: each.initial for each in unchanged if each.initial is not None}:
        state = [each for each in source.state if each.input not in constants]
        source = replace(source, state=state, weights={**source.weights, **constants})
        return translate(source, format_name, options, registry)

    names = {value.name: name for name, value in inputs.items()}
    model = Model(part.inputs, [], [], {}, {"": DEFAULT_OPSET}, origins=g.origins, unmapped=g.unmapped)
    model.source_types, model.fixed = Counter(node.type for node in part.nodes), part.fixed
    for name in part.outputs:
        value = g.read(source, tensors, source.resolve_output(name))
        if not isinstance(value, Value):
            problem = f'"{name}" is no tensor, or lies in a branch that is never taken; ask for other outputs'
            raise InputError("unknown_tensor", f"options.outputs: {problem}", {"field": "options.outputs"})
        if names.get(value.name) != name and (value.name in names or value.value is not None):
            copy = g.tensor(TensorType(value.dtype, value.shape), name)
            g.nodes.append(helper.make_node("Identity", [value.name], [copy.name], copy.name))
            value = copy
        # A layer that works in place may leave an output with an input's name.
        names.setdefault(value.name, f"{name}_output" if name in inputs else name)
        model.outputs.append(names[value.name])
        stated = source.tensors.get(source.resolve_output(name), TensorType())
        model.tensors[names[value.name]] = replace(stated, dtype=value.dtype, shape=value.shape)
    updates = model.outputs[len(model.outputs) - len(part.state) :]
    model.state = [replace(pair, output=name) for pair, name in zip(part.state, updates, strict=True)]
    # Inner tensors keep their names too, so that the export can be cut as its source is.
    taken = {*names.values(), *g.values}
    for name, value in tensors.items():
        if isinstance(value, Value) and value.name not in names and name and name not in taken:
            names[value.name] = name
    _finish(model, g, names)
    flow = [FlowNode(g.members[node], list(node.reads()), node.outputs) for node in part.nodes]
    sources = {name: source.resolve(name) for name in inputs}
    model.flow = Dataflow(flow, sources, [*map(source.resolve_output, part.outputs)])
    model.missing = source.missing_for(part.nodes) if source.missing_for else None
    return model


def _at_max(tensor: TensorType, options: ConvertOptions) -> TensorType:
    sizes = {name: each.normalized().max for name, each in (options.dims or {}).items() if isinstance(each, DimRange)}
    return tensor.with_shape(with_fixed_sizes(tensor.named_shape, sizes)) if tensor.shape else tensor


def _finish(model: Model, g: Translator, names: dict[str, str]) -> None:
    """Keep the nodes and constants that the outputs need, under their final names."""

    def named(old: Sequence[str]) -> list[str]:
        return [names.get(name, name) for name in old]

    rename(g.nodes, names)
    model.own_ops = {names.get(name, name): own.renamed(names) for name, own in g.own_ops.items()}
    values = dict(zip(named(list(g.values)), g.values.values(), strict=True))
    model.tensors = {name: TensorType(each.dtype, each.shape) for name, each in values.items()} | model.tensors
    for refusal in g.refused.values():
        refusal.operands = named(refusal.operands)
    model.nodes, model.refused = g.nodes, list(g.refused.values())
    model.weights = {name: each.value for name, each in values.items() if each.value is not None}
    model.prune()
