"""The part of a model between the requested inputs and outputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from opforge.errors import invalid, nearest
from opforge.plugin import DTYPES
from opforge.specs import ConvertOptions, ModelInput
from ops.dimension_ranges import names_in, require_used, with_fixed_sizes
from workers.converters.common.requested_state import stated_output
from workers.converters.common.source import SourceModel
from workers.graph.dead_code import Cycle, live_nodes
from workers.graph.fixed_inputs import FixedInputs, fixed_value
from workers.graph.origins import SourceNode
from workers.graph.refusals import bad_file, damaged
from workers.graph.state import StatePair
from workers.graph.types import TensorType

# What the model's own inputs make of these inner tensors.
Infer = Callable[[Sequence[str]], Mapping[str, TensorType]]


@contextmanager
def refusing_cycles(file: str) -> Iterator[None]:
    try:
        yield
    except Cycle as cycle:
        raise damaged(file, f'has a cycle: the tensor "{cycle}" depends on itself') from None


@dataclass(frozen=True)
class Subgraph:
    """Inputs and outputs go by the names that the user knows. The nodes are in an order that they can run in."""

    inputs: dict[str, TensorType]
    nodes: list[SourceNode]
    outputs: list[str]
    fixed: FixedInputs
    state: list[StatePair]


def nodes_between(
    source: SourceModel, given: Iterable[str], outputs: Sequence[str]
) -> tuple[list[SourceNode], set[str]]:
    """The nodes that make the outputs from the given tensors, and the tensors that they start from."""
    producers: dict[str, SourceNode] = {}
    for node in source.nodes:
        for name in filter(None, node.outputs):
            if producers.setdefault(name, node) is not node:
                raise damaged(source.file, f'has two nodes that make the tensor "{name}"')
    starts = set(map(source.resolve, [*given, *source.inputs, *(each.input for each in source.state)]))
    remaining = {name: node for name, node in producers.items() if name not in starts}
    with refusing_cycles(source.file):
        nodes, leaves = live_nodes([*map(source.resolve_output, outputs)], remaining, SourceNode.reads)
    if dangling := [name for name in leaves if name not in starts and name not in source.weights]:
        raise damaged(source.file, f'is incomplete: nothing in the model makes the tensor "{dangling[0]}"')
    return nodes, set(leaves)


def extract_subgraph(source: SourceModel, options: ConvertOptions, infer: Infer) -> Subgraph:
    _check_names(source, options)
    outputs = options.outputs or source.outputs
    if not outputs:
        raise bad_file(source.file, 'has no outputs that we can tell; name its "outputs"')
    entries = {source.resolve(entry.name): entry for entry in options.inputs}
    if len(entries) < len(options.inputs):
        raise invalid("bad_request", "options.inputs", "two of the names mean one tensor; name each once")
    shaped = {x.input: entries.pop(source.resolve(x.input), None) for x in source.state if x.is_requested}
    state = _state_in_use(source, list(entries), outputs)
    updates = [each.output for each in state]
    nodes, leaves = nodes_between(source, [entry.name for entry in options.inputs], [*outputs, *updates])
    declared = {source.resolve(name): name for name in source.inputs}
    same_outputs = set(map(source.resolve, outputs)) == set(map(source.resolve, source.outputs))
    is_whole = same_outputs and entries.keys() <= declared.keys()
    for tensor, name in declared.items():
        if tensor not in entries and (is_whole or tensor in leaves):
            entries[tensor] = ModelInput(name=name)
    declared |= {source.resolve(each.input): each.input for each in state}
    entries |= {source.resolve(each.input): shaped.get(each.input) or ModelInput(name=each.input) for each in state}

    described = {tensor: _described(source, tensor) for tensor in entries}
    vague = [
        tensor
        for tensor, entry in entries.items()
        if tensor not in declared and (described[tensor].dtype is None or entry.shape is None)
    ]
    for tensor, found in (infer(vague) if vague else {}).items():
        described[tensor] = found.completed_by(described[tensor])
    inputs = {entry.name: _input(entry, described[tensor]) for tensor, entry in entries.items()}
    updated = [stated_output(source, each) for each in state]
    require_used(options.dims, names_in(each.named_shape for each in (*inputs.values(), *updated)), "options.dims")
    inputs = {name: _with_fixed_dims(tensor, options) for name, tensor in inputs.items()}
    values = {
        entry.name: fixed_value(entry, inputs[entry.name], f"options.inputs[{position}]")
        for position, entry in enumerate(options.inputs)
        if entry.value is not None
    }
    own_order = [entries[tensor].name for tensor in declared | entries if tensor in entries]
    fixed = FixedInputs(values, (list(inputs), own_order))
    varying = {name: tensor for name, tensor in inputs.items() if name not in values}
    return Subgraph(varying, nodes, [*outputs, *updates], fixed, state)


def _state_in_use(source: SourceModel, given: Sequence[str], outputs: Sequence[str]) -> list[StatePair]:
    """The variables that the outputs read, and those that their updates read. One that is given is a plain input."""
    used: list[StatePair] = []
    while source.state:
        leaves = nodes_between(source, given, [*outputs, *(each.output for each in used)])[1]
        found = [each for each in source.state if source.resolve(each.input) in leaves - set(given)]
        if len(found) == len(used):
            break
        used = found
    return used


def _described(source: SourceModel, name: str) -> TensorType:
    if name in source.weights and name not in source.tensors:
        return TensorType(source.weights[name].dtype.name, source.weights[name].shape)
    return source.tensors.get(name, TensorType())


def _check_names(source: SourceModel, options: ConvertOptions) -> None:
    made = (name for node in source.nodes for name in node.outputs if name)
    known = {*source.inputs, *made, *source.weights, *source.aliases, *map(source.resolve, source.inputs)}
    known |= {each.input for each in source.state}
    for side, names in (("inputs", [entry.name for entry in options.inputs]), ("outputs", options.outputs)):
        for position, name in enumerate(names):
            if name not in known:
                guesses = nearest(name, known) or getattr(source, side)[:5]
                problem = f'the model has no tensor "{name[:100]}"; did you mean {", ".join(guesses)}?'
                raise invalid("unknown_tensor", f"options.{side}[{position}]", problem, nearest=guesses)


def _input(entry: ModelInput, described: TensorType) -> TensorType:
    field, dtype = "options.inputs", described.dtype or entry.dtype or "float32"
    if dtype not in DTYPES:
        advice = f"it must be a tensor of {', '.join(DTYPES)}, so cut after it"
        raise invalid("bad_dtype", field, f'input "{entry.name}" has the type {dtype}; {advice}')
    if entry.shape is None:
        return replace(described, dtype=dtype)
    if described.shape and len(entry.shape) != len(described.shape):
        problem = f"has {len(described.shape)} dimensions, not {len(entry.shape)}; give a size for each"
        raise invalid("bad_shape", field, f'input "{entry.name}" {problem}')
    if any(isinstance(size, int) and size >= 2**63 for size in entry.shape):
        raise invalid("tensor_too_large", field, f'input "{entry.name}" is too large; use a smaller shape')
    return replace(described, dtype=dtype).with_shape(entry.shape)


def _with_fixed_dims(tensor: TensorType, options: ConvertOptions) -> TensorType:
    return tensor.with_shape(with_fixed_sizes(tensor.named_shape, options.dims)) if tensor.shape else tensor
