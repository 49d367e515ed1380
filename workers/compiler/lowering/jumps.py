"""Branches and loops that stay so in a CPU's library. Their bodies are lowered once, to graphs of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import TYPE_CHECKING, Any

from opforge.errors import InputError
from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Definition
from opforge.specs import MAX_PASSES_OF_A_LOOP
from ops.ir.control import IF, WHILE, Control
from ops.ir.dimensions import element, most, one_of
from ops.library.calls import check_size
from ops.passes.dead_code import without_dead_calls
from ops.passes.placement.parts import producers, variables
from workers.compiler.lowering.bounded.tensors import Value, bounded, fitted, padded, sizes_of
from workers.graph.refusals import NotConstant

if TYPE_CHECKING:
    from workers.compiler.lowering.nodes import Lowering

# Up to this many passes, unrolled steps cost little to build, and need no copies between them.
FEW_PASSES = 16


def branch(g: Lowering, flag: Tensor, sides: Sequence[Callable[[], list[Any]]]) -> list[Value]:
    """The first side is for a flag that holds. Their results may differ in their sizes."""
    results, blocks = [], []
    for side in sides:
        with g.block() as calls:
            results.append(side())
        blocks.append(calls)
    pairs = list(zip(*results, strict=True))
    for pair in pairs:
        if not all(isinstance(x, Value) for x in pair) or len({(x.dtype, len(x.shape)) for x in pair}) > 1:
            problem = f"the data decide between {described(pair[0])} and {described(pair[1])}"
            raise NotConstant(f"{problem}, and a native tensor has one rank", g.sources_of([flag]))
    sizes = [list(zip(*map(sizes_of, pair), strict=True)) for pair in pairs]
    rooms = [[max(map(most, both)) for both in each] for each in sizes]
    differing = [both for each in sizes for both in each if not (isinstance(both[0], int) and both[0] == both[1])]
    bodies = []
    for number, calls in enumerate(blocks):
        with g.block() as more:
            tensors = [fitted(g, padded(pair[number]), room) for pair, room in zip(pairs, rooms, strict=True)]
            tensors += [g.numbers.vector([both[number] for both in differing])] if differing else []
        bodies.append(without_dead_calls(Graph((), (*calls, *more), tuple(tensors))))
    inputs = tuple(dict.fromkeys([flag, *(each for body in bodies for each in _read_from_outside(body))]))
    outputs = _call(g, IF, inputs, {}, [Graph(inputs, body.calls, body.outputs) for body in bodies], bodies[0].outputs)
    real = {both: one_of(outputs[-1], position, both) for position, both in enumerate(differing)}
    return [
        bounded(g, g.numbers.one_of(output, pair), [real.get(both, both[0]) for both in each])
        for output, pair, each in zip(outputs, pairs, sizes, strict=False)
    ]


def loop(
    g: Lowering,
    passes: Tensor | None,
    starts: Tensor | None,
    states: Sequence[Any],
    one_pass: Callable[..., list[Any]],
) -> list[Value]:
    """The last states, and then the rows of all passes.

    It makes up to `passes`, if the flag `starts` holds. `one_pass` takes its number and the states. It gives a flag for
    going on or None, the next states, and its rows.
    """
    if not all(isinstance(each, Tensor) for each in states):
        raise NotConstant("a loop that is not unrolled carries only tensors of fixed shapes", [])
    passes = passes and g.Reshape(passes, [])
    limit = most_passes(g, passes)
    goes = _both(g, starts, passes and g.Less(0, passes))
    formals = [g.tensor(x.shape, x.dtype) for x in (goes, g.constant(0), *states)]
    with _blaming_starts(g, formals, [starts, passes, *states]), g.block(formals[1]) as calls:
        number = g.numbers.between(formals[1], 0, limit - 1)
        going, *results = one_pass(number, *formals[2:])
        _check_results(g, states, results, [passes, starts, going])
        following = g.Add(number, 1)
        outputs = (_both(g, going, passes and g.Less(following, passes)), following, *results)
    runs_once = goes.value is not None and bool(goes.value)
    count = passes.value.item() if passes and passes.value is not None and runs_once and holds(going) else None
    if count and count > limit:
        # A condition may hold only as far as the limit.
        if going is None:
            raise _too_many_passes(count)
        count = None
    body = without_dead_calls(Graph(tuple(formals), tuple(calls), outputs))
    body = _without_invariants(g, body) if runs_once else body
    outer = _read_from_outside(body)
    stacks = [Tensor("", (limit, *row.shape), row.dtype) for row in results[len(states) :]]
    for each in stacks if limit == g.max_dynamic_size and not count else ():
        check_size(each, f'the rows of {limit} passes, by "max_dynamic_size"', g.limits)
    attrs = {"states": len(formals), "most_passes": limit, "passes": count}
    inputs, body = (goes, g.constant(0), *states, *outer), Graph((*formals, *outer), body.calls, body.outputs)
    _, made, *lasts = _call(g, WHILE, inputs, attrs, [body], [*formals, *stacks])
    length = count or element(made, 0, int(runs_once), limit)
    return [*lasts[: len(states)], *(bounded(g, each, [length, *each.shape[1:]]) for each in lasts[len(states) :])]


@contextmanager
def _blaming_starts(g: Lowering, formals: Sequence[Tensor], starts: Sequence[Any]) -> Iterator[None]:
    """A refusal names what a node needed the value of, and users can give none to a body's own inputs."""
    try:
        yield
    except NotConstant as error:
        own = {each.name: start for each, start in zip(formals, starts, strict=True)}
        outer = g.sources_of([own[name] for name in error.operands if name in own])
        error.operands = sorted({*error.operands, *outer} - own.keys())
        raise


def _too_many_passes(count: int) -> InputError:
    problem = f"it makes {count} passes, and the limit is {MAX_PASSES_OF_A_LOOP}"
    return InputError("too_large", f'{problem}; give a shorter sequence in "inputs"')


def most_passes(g: Lowering, passes: Tensor | None) -> int:
    """PyTorch gives a while loop the largest trip count there is, which is no limit."""
    known = g.numbers.elements(passes)
    bound = None if known is None else most(known.item())
    return max(bound, 1) if bound is not None and bound <= MAX_PASSES_OF_A_LOOP else g.max_dynamic_size


def holds(flag: Tensor | None) -> bool:
    return flag is None or (flag.value is not None and bool(flag.value))


def _both(g: Lowering, first: Tensor | None, second: Tensor | None) -> Tensor:
    flags = [each for each in (first, second) if each and not holds(each)]
    return reduce(g.And, flags) if flags else g.constant(True)


def _check_results(g: Lowering, states: Sequence[Tensor], results: Sequence[Any], deciders: Sequence[Any]) -> None:
    for position, result in enumerate(results):
        before = states[position] if position < len(states) else result
        if not isinstance(result, Tensor) or (result.shape, result.dtype) != (before.shape, before.dtype):
            change = f"a variable goes from {described(before)} to" if before is not result else "each pass gives"
            problem = f"{change} {described(result)}, and a loop that the data counts or ends needs fixed shapes"
            raise NotConstant(problem, g.sources_of(deciders))


def _without_invariants(g: Lowering, body: Graph) -> Graph:
    """The calls that are the same in every pass go before the loop."""
    varying, inside = set(body.inputs), list[Call]()
    for call in body.calls:
        if varying.isdisjoint(call.inputs):
            g.calls.append(call)
        else:
            varying.update(call.outputs)
            inside.append(call)
    return Graph(body.inputs, tuple(inside), body.outputs)


def _read_from_outside(body: Graph) -> list[Tensor]:
    own, read = {*body.inputs, *producers(body.calls)}, (*variables(body.calls), *body.outputs)
    return [each for each in dict.fromkeys(read) if each.value is None and each not in own]


def _call(
    g: Lowering,
    definition: Definition,
    inputs: tuple[Tensor, ...],
    attrs: dict[str, Any],
    bodies: Sequence[Graph],
    like: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    outputs = tuple(g.tensor(each.shape, each.dtype) for each in like)
    for each in outputs:
        check_size(each, f'tensor "{each.name}"', g.limits)
    g.has_jumped = True
    g.calls.append(Control(g.node_name, definition, inputs, attrs, outputs, tuple(bodies)))
    return outputs


def described(result: Any) -> str:
    if isinstance(result, Value):
        return f"{result.dtype}{list(result.shape)}".replace("None", "?")
    return f"a sequence of {len(result)}" if isinstance(result, tuple) else "an empty optional"
