"""Branches and loops that stay so in a CPU's library. Their bodies are lowered once, to graphs of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

from opforge.errors import InputError
from opforge.graph import Call, Graph, Tensor
from opforge.specs import MAX_PASSES_OF_A_LOOP
from ops.ir.control import IF, WHILE, Control
from ops.ir.dimensions import Dim, at_most, element, is_static, maximum, most, one_of, tensors_of, typical
from ops.ir.size_scope import PAST_LIMIT
from ops.ir.sizes import reads_of
from ops.library.calls import check_size
from ops.passes.dead_code import without_dead_calls
from ops.passes.placement.parts import producers, variables
from workers.graph.refusals import NotConstant

if TYPE_CHECKING:
    from workers.compiler.lowering.nodes import Lowering

# Up to this many passes, unrolled steps cost little to build, and need no copies between them.
FEW_PASSES = 16


def branch(g: Lowering, flag: Tensor, sides: Sequence[Callable[[], list[Any]]]) -> list[Tensor]:
    """The first side is for a flag that holds. Their results may differ in their sizes."""
    results, blocks = [], []
    for side in sides:
        with g.block() as calls:
            results.append(side())
        blocks.append(calls)
    pairs = list(zip(*results, strict=True))
    for pair in pairs:
        if not all(isinstance(x, Tensor) for x in pair) or len({(x.dtype, len(x.shape)) for x in pair}) > 1:
            problem = f"the data decide between {described(pair[0])} and {described(pair[1])}"
            raise NotConstant(f"{problem}, and a native tensor has one rank", g.sources_of([flag]))
    sizes = [list(zip(first.shape, second.shape, strict=True)) for first, second in pairs]
    differing = list(dict.fromkeys(both for each in sizes for both in each if both[0] != both[1]))
    bodies = []
    for number, calls in enumerate(blocks):
        with g.block() as more:
            told = [g.numbers.tensor([both[number] for both in differing])] if differing else []
        bodies.append(without_dead_calls(Graph((), (*calls, *more), (*results[number], *told))))
    chosen = g.tensor((len(differing),), "int64")
    real = {both: one_of(chosen, position, both) for position, both in enumerate(differing)}
    outputs = [
        g.tensor(tuple(real.get(both, both[0]) for both in each), pair[0].dtype)
        for pair, each in zip(pairs, sizes, strict=True)
    ]
    inputs = tuple(dict.fromkeys([flag, *(each for body in bodies for each in _read_from_outside(body))]))
    bodies = [replace(body, inputs=inputs) for body in bodies]
    _add(g, Control(g.node_name, IF, inputs, {}, (*outputs, *[chosen] * bool(differing)), tuple(bodies)))
    return list(map(g.numbers.one_of, outputs, pairs))


# For each axis that changes its size, by its state's position and its own: the most that a pass adds, if that is known.
Growths = dict[tuple[int, int], int | None]


class _Varies(Exception):
    def __init__(self, growths: Growths) -> None:
        self.growths = growths


def loop(
    g: Lowering,
    passes: Tensor | None,
    starts: Tensor | None,
    states: Sequence[Any],
    one_pass: Callable[..., list[Any]],
    may_vary: bool = True,
) -> list[Tensor]:
    """The last states, and then the rows of all passes.

    It makes up to `passes`, if the flag `starts` holds. `one_pass` takes its number and the states. It gives a flag for
    going on or None, the next states, and its rows.
    """
    if not all(isinstance(each, Tensor) for each in states):
        raise NotConstant("a loop that is not unrolled carries only tensors", [])
    passes, varying = passes and g.Reshape(passes, []), Growths()
    while True:
        try:
            with g.attempt():
                return _loop(g, passes, starts, states, one_pass, varying)
        except _Varies as found:
            if not may_vary:
                raise NotConstant("its variables change their shapes", []) from None
            varying |= found.growths


def _loop(
    g: Lowering,
    passes: Tensor | None,
    starts: Tensor | None,
    states: Sequence[Tensor],
    one_pass: Callable[..., list[Any]],
    varying: Growths,
) -> list[Tensor]:
    """Each size that varies is a state too, after the others."""
    limit, goes = most_passes(g, passes), _both(g, starts, passes and g.Less(0, passes))
    first_sizes = [states[at].shape[axis] for at, axis in varying]
    firsts = [goes, g.constant(0), *states, *map(g.numbers.tensor, first_sizes)]
    added = (g.max_dynamic_size if n is None else min(n * limit, g.max_dynamic_size) for n in varying.values())
    rooms = [most(size) + more for size, more in zip(first_sizes, added, strict=True)]

    def carried() -> list[Tensor]:
        flag, counter, *sizes = (g.tensor((), dtype) for dtype in ("bool", "int64", *["int64"] * len(varying)))
        told = {place: element(x, 0, 0, room) for place, x, room in zip(varying, sizes, rooms, strict=True)}
        shapes = ([told.get((at, axis), n) for axis, n in enumerate(x.shape)] for at, x in enumerate(states))
        return [flag, counter, *(g.tensor(tuple(n), x.dtype) for n, x in zip(shapes, states, strict=True)), *sizes]

    formals, lasts = carried(), carried()
    own = formals[2 : 2 + len(states)]
    with _blaming_starts(g, formals[: 2 + len(states)], [starts, passes, *states]), g.block(formals[1]) as calls:
        number = g.numbers.between(formals[1], 0, limit - 1)
        going, *results = one_pass(number, *own)
        _check_results(g, own, results, varying, [passes, starts, going])
        nexts, rows, following = results[: len(states)], results[len(states) :], g.Add(number, 1)
        next_sizes = [nexts[at].shape[axis] for at, axis in varying]
        for size, room in zip(next_sizes, rooms, strict=True):
            g.require(at_most(size, room), PAST_LIMIT)
        flag = _both(g, going, passes and g.Less(following, passes))
        outputs = (flag, following, *nexts, *map(g.numbers.tensor, next_sizes), *rows)
    count = _count(g, passes, limit, going) if holds(starts) and holds(going) else None
    body = without_dead_calls(Graph(tuple(formals), tuple(calls), outputs))
    body = _without_invariants(g, body) if holds(goes) else body
    for row in (row for row in rows if not {*formals, *producers(body.calls)}.isdisjoint(tensors_of(*row.shape))):
        problem = f"each pass gives {described(row)}, and the rows of a loop need one shape"
        raise NotConstant(problem, g.sources_of([passes, starts]))
    length = element(lasts[1], 0, int(holds(goes)), limit) if count is None else count
    stacks = [g.tensor((length, *row.shape), row.dtype) for row in rows]
    for each in stacks if limit == g.max_dynamic_size and count is None else ():
        check_size(each, f'the rows of {limit} passes, by "max_dynamic_size"', g.limits)
    outer = _read_from_outside(body)
    attrs = {"states": len(formals), "most_passes": limit, "passes": count and typical(count)}
    body = replace(body, inputs=(*formals, *outer))
    _add(g, Control(g.node_name, WHILE, (*firsts, *outer), attrs, (*lasts, *stacks), (body,)))
    return [*lasts[2 : 2 + len(states)], *stacks]


def _count(g: Lowering, passes: Tensor | None, limit: int, going: Tensor | None) -> Dim | None:
    """Of a loop that only its trip count ends, if that is within the limit."""
    known = g.numbers.elements(passes)
    if known is None:
        return None
    # A condition may hold only as far as the limit.
    if is_static(known.item()) and known.item() > limit and going is None:
        raise _too_many_passes(known.item())
    return maximum(known.item(), 0) if most(known.item()) <= limit else None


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


def _check_results(
    g: Lowering,
    states: Sequence[Tensor],
    results: Sequence[Any],
    varying: Growths,
    deciders: Sequence[Any],
) -> None:
    for position, result in enumerate(results):
        before = states[position] if position < len(states) else result
        if not isinstance(result, Tensor) or (len(result.shape), result.dtype) != (len(before.shape), before.dtype):
            change = f"a variable goes from {described(before)} to" if before is not result else "each pass gives"
            problem = f"{change} {described(result)}, and a loop that the data counts or ends needs fixed ranks"
            raise NotConstant(problem, g.sources_of(deciders))
    found = Growths()
    for at, (state, result) in enumerate(zip(states, results, strict=False)):
        for axis, growth in enumerate(after - before for before, after in zip(state.shape, result.shape, strict=True)):
            if (at, axis) not in varying and growth != 0:
                found[at, axis] = max(most(growth), 0)
            elif (guess := varying.get((at, axis))) is not None and most(growth) > guess:
                found[at, axis] = None
    if found:
        raise _Varies(found)


def _without_invariants(g: Lowering, body: Graph) -> Graph:
    """The calls that are the same in every pass go before the loop."""
    varying, inside = set(body.inputs), list[Call]()
    for call in body.calls:
        if varying.isdisjoint(reads_of(call)):
            g.calls.append(call)
        else:
            varying.update(call.outputs)
            inside.append(call)
    return Graph(body.inputs, tuple(inside), body.outputs)


def _read_from_outside(body: Graph) -> list[Tensor]:
    sizes = tensors_of(*(size for each in (*body.inputs, *body.outputs) for size in each.shape))
    own, read = {*body.inputs, *producers(body.calls)}, (*variables(body.calls), *body.outputs, *sizes)
    return [each for each in dict.fromkeys(read) if each.value is None and each not in own]


def _add(g: Lowering, call: Control) -> None:
    for each in call.outputs:
        check_size(each, f'tensor "{each.name}"', g.limits)
    g.has_jumped = True
    g.calls.append(call)


def described(result: Any) -> str:
    if isinstance(result, Tensor):
        return f"{result.dtype}{list(result.shape)}"
    return f"a sequence of {len(result)}" if isinstance(result, tuple) else "an empty optional"
