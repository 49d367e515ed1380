"""A source's while loop as an ONNX `Loop`: which variables it carries, how often it runs, and which lists it fills."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import onnx

from workers.graph.builder import Value
from workers.graph.if_conversion import IfConverter
from workers.graph.loops import like, loop
from workers.graph.unrolling import Results


@dataclass(frozen=True, eq=False)
class Scanned:
    """Stands in a body for a list that each pass writes one item of. The list itself has `with_rows`."""

    before: "Scanned | None" = None
    index: Any = None
    item: Any = None


def is_same_type(x: Any, y: Any) -> bool:
    are_typed = all(isinstance(each, Value) and each.dtype and each.shape is not None for each in (x, y))
    return are_typed and (x.dtype, x.shape) == (y.dtype, y.shape)


def write_loop(
    g: IfConverter, test: Callable[[Results], list[Value]], step: Callable[[Results], Results], inputs: Results
) -> Results | None:
    """None if no one body serves every pass."""
    starts, state = test(inputs), inputs
    if any(each.value is not None and not each.value for each in starts):
        return inputs
    # Weights are passed as variables too, and must stay constants. So only what a pass changes is carried.
    while True:
        with g.subgraph() as nodes:
            terms = test(results := step(state))
        if not (changed := [at for at, x in enumerate(inputs) if state[at] is x and results[at] is not x]):
            break
        ports = [like(g, inputs[at]) if isinstance(inputs[at], Value) else Scanned() for at in changed]
        state = _with(state, changed, ports)
    lists = [at for at, each in enumerate(state) if each is not inputs[at] and isinstance(each, Scanned)]
    carried = [at for at, each in enumerate(state) if each is not inputs[at] and at not in lists]
    if not carried or not all(is_same_type(state[at], results[at]) for at in carried):
        return None

    trace = _Trace(g, nodes, {state[at]: inputs[at] for at in carried}, {results[at]: state[at] for at in carried})
    counts = [trace.trip_count(*pair) for pair in zip(starts, terms, strict=True)]
    fixed = [each for each in counts if each and each.value is not None]
    limits = fixed or list(filter(None, counts))
    passes = reduce(g.Min, limits) if limits else None
    others = [at for at, each in enumerate(counts) if each not in limits]
    # One of the other terms may be a limit that only unrolling finds, and on a side not taken it must have one.
    if not fixed and (g.is_guarded or (others and len(terms) > 1)):
        return None
    firsts = [trace.first_index(state[at], results[at]) for at in lists]
    if lists and (others or not fixed or None in firsts or not all(hasattr(inputs[at], "with_rows") for at in lists)):
        return None

    def one_pass(_: Value, *values: Value) -> list[Value]:
        following = step(_with(state, carried, values))
        return [following[at] for at in carried] + [following[at].item for at in lists]

    def goes_on(*values: Value) -> Value:
        flags = test(_with(state, carried, values))
        return reduce(g.And, [flags[at] for at in others])

    outputs = loop(g, passes, [inputs[at] for at in carried], one_pass, goes_on=goes_on if others else None)
    scans = zip(lists, filter(None, firsts), outputs[len(carried) :], strict=True)
    filled = [inputs[at].with_rows(g, rows, *first) for at, first, rows in scans]
    return _with(inputs, carried + lists, outputs[: len(carried)] + filled)


def _with(state: Results, positions: Sequence[int], values: Sequence[Any]) -> Results:
    changes = dict(zip(positions, values, strict=True))
    return [changes.get(at, each) for at, each in enumerate(state)]


class _Trace:
    """The nodes of one pass. `initial` has each port's first value, and `ports` the port that each result goes to."""

    def __init__(
        self, g: IfConverter, nodes: Sequence[onnx.NodeProto], initial: dict[Value, Value], ports: dict[Value, Value]
    ) -> None:
        self.g, self.initial = g, initial
        self.makers = {name: node for node in nodes for name in node.output}
        # The first value of each variable that counts up by one, by its port and by its result.
        self.counters = {port: initial[port] for result, port in ports.items() if self._is_successor(result, port)}
        self.successors = {result: initial[port] for result, port in ports.items() if port in self.counters}

    def _operands(self, x: Value, op_type: str) -> list[Value]:
        node = self.makers.get(x.name)
        if node and node.op_type == "Reshape":
            return self._operands(self.g.values[node.input[0]], op_type)
        return [self.g.values[name] for name in node.input] if node and node.op_type == op_type else []

    def _is_successor(self, result: Value, port: Value) -> bool:
        x, y = self._operands(result, "Add") or (None, None)
        is_one = y is not None and y.value is not None and y.value.size == 1 and y.value.item() == 1
        return x is port and is_one and port.dtype in ("int32", "int64") and port.shape in ((), (1,))

    def trip_count(self, starts: Value, term: Value) -> Value | None:
        """Of a term that compares a counter with a limit from outside the loop."""
        g, (counter, limit) = self.g, self._operands(term, "Less") or (None, None)
        if not limit or counter not in self.successors or limit.name in self.makers or limit in self.initial:
            return None
        first, end = (g.Reshape(g.cast(each, "int64"), []) for each in (self.successors[counter], limit))
        # In Paddle the first test is the program's own, and so may hold although the counter is past its limit.
        return g.Where(starts, g.Max(g.Min(end, 2**62) - first, 1), 0)

    def first_index(self, port: Scanned, written: Any) -> tuple[int, int] | None:
        """Where the first pass writes to a list, and how far on each later one does."""
        if not isinstance(written, Scanned) or written.before is not port:
            return None
        first = self.counters.get(written.index, written.index).value
        return None if first is None else (first.item(), int(written.index in self.counters))
