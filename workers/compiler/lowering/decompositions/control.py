"""If, Loop and Scan. Each stays a branch or a loop where it can and that pays, or else is written out in a line."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.shape_inference import InferenceError

from opforge.errors import InputError
from opforge.graph import Tensor
from opforge.specs import MAX_PASSES_OF_A_LOOP
from ops.ir.dimensions import equal, is_static
from ops.library.computes import agreed
from ops.library.onnx import unsupported
from workers.compiler.lowering import jumps
from workers.compiler.lowering.decompositions.blocks import stack, unstack
from workers.compiler.lowering.nodes import Lowering, Scope
from workers.graph.loops import reversed_rows
from workers.graph.model import described
from workers.graph.refusals import NotConstant
from workers.graph.unrolling import (
    MAX_PASSES,
    Select,
    Subgraph,
    Uncounted,
    as_flag,
    check_passes,
    if_convert,
    unroll_loop,
)
from workers.registry import registry

# What a branch gives that does not fit its inputs' shapes. Any runtime fails in it, and so does the library.
MISFIT = object()

log = logging.getLogger(__name__)


@registry.maps("onnx", "If")
def if_(
    g: Lowering,
    condition: Tensor,
    *,
    then_branch: onnx.GraphProto,
    else_branch: onnx.GraphProto,
    scope: Scope,
    opset: int,
) -> list[Any]:
    flag, misfits = as_flag(g, condition), list[Exception]()

    def side(branch: onnx.GraphProto) -> list[Any]:
        try:
            return Subgraph(g, branch, scope, opset)()
        except (InputError, InferenceError, IndexError) as error:
            if flag.value is not None or misfits or not _is_misfit(error):
                raise
            misfits.append(error)
            log.info('a run fails if it takes one branch of "%s": %s', g.node_name, error)
            return [MISFIT] * len(branch.output)

    sides = [partial(side, then_branch), partial(side, else_branch)]

    def as_branch() -> list[Any]:
        misfits.clear()
        return jumps.branch(g, flag, sides)

    def both_sides() -> list[Any]:
        has_misfit, misfits[:] = bool(misfits), []
        if has_misfit:  # The other side may fail when it is not taken, since that run fails anyway.
            return [_select(g, flag, *pair) for pair in zip(*(each() for each in sides), strict=False)]
        return if_convert(g, flag, sides, _select)

    ways = [both_sides, as_branch] if g.prefers_unrolling else [as_branch, both_sides]
    return _first_that_builds(g, ways if g.has_jumps and flag.value is None else [both_sides])


def _first_that_builds(g: Lowering, ways: Sequence[Callable[[], list[Any]]]) -> list[Any]:
    errors = []
    for way in ways:
        try:
            with g.attempt():
                return way()
        except (InputError, InferenceError, IndexError) as error:
            g.check_node_count()
            errors.append(error)
    # That a loop cannot be unrolled is no news, where it could have stayed a loop.
    raise next((each for each in reversed(errors) if not isinstance(each, Uncounted)), errors[-1])


def _failing_unless(g: Lowering, flag: Tensor, result: Any) -> Any:
    """The same tensor or sequence, but that reading it fails the run unless the flag holds."""
    if isinstance(result, tuple):
        return tuple(_failing_unless(g, flag, each) for each in result)
    if not isinstance(result, Tensor):
        return result
    # Gather takes the one row there is, or finds its index out of range.
    row = g.op("Where", flag, 0, 1)
    return g.op("Gather", g.op("Unsqueeze", result, [0]), row)


def _select(g: Lowering, flag: Tensor, chosen: Any, other: Any) -> Any:
    """One of two tensors or sequences, by a flag that is known only at run time."""
    if chosen is other:
        return chosen
    if chosen is MISFIT or other is MISFIT:
        return _failing_unless(g, *((flag, chosen) if other is MISFIT else (g.op("Not", flag), other)))
    if isinstance(chosen, tuple) and isinstance(other, tuple) and len(chosen) == len(other):
        return tuple(_select(g, flag, *pair) for pair in zip(chosen, other, strict=True))
    if not (isinstance(chosen, Tensor) and isinstance(other, Tensor) and chosen.shape == other.shape):
        problem = f"the data decide between {jumps.described(chosen)} and {jumps.described(other)}"
        raise NotConstant(f"{problem}, which this build cannot hold in one tensor", g.sources_of([flag]))
    return g.op("Where", flag, chosen, other)


def _is_misfit(error: Exception) -> bool:
    """Whether the shapes are at fault, and not a limit of ours."""
    if isinstance(error, InputError):
        return error.code == "bad_shape"
    return isinstance(error, IndexError) or str(error).startswith("[ShapeInferenceError]")


@registry.maps("onnx", "Loop")
def loop(
    g: Lowering,
    trip_count: Tensor | None = None,
    condition: Tensor | None = None,
    *carried: Any,
    body: onnx.GraphProto,
    scope: Scope,
    opset: int,
) -> list[Any]:
    ports, failures = body.output[1 + len(carried) :], list[InputError]()
    count = trip_count.value.item() if trip_count and trip_count.value is not None else 0
    if not (condition or _hands_on(body, 1, 0)):
        # The specification says to ignore the body's condition then, but ONNX Runtime and ONNX's reference heed it.
        condition = g.constant(True)

    def unrolled(select: Select | None) -> list[Any]:
        if failures:
            raise failures[0]
        try:
            step = Subgraph(g, body, scope, opset)
            lasts, scanned = unroll_loop(g, step, select, len(ports), trip_count, condition, *carried)
        except InputError as error:
            failures.extend([] if isinstance(error, Uncounted) else [error])
            raise
        return lasts + [_scanned(g, rows, port, 0) for rows, port in zip(scanned, ports, strict=True)]

    def as_loop(is_counted: bool = False) -> list[Any]:
        if failures and failures[0].code == "too_large" and jumps.most_passes(g, trip_count) <= MAX_PASSES:
            raise failures[0]  # Every run would pass its limit.
        # Exporters pass weights and shapes as variables.
        fixed = {at: each for at, each in enumerate(carried) if _hands_on(body, 2 + at, 1 + at)}

        def one_pass(number: Tensor, *states: Tensor) -> list[Any]:
            step = Subgraph(g, body, scope, opset)
            going, *results = step(number, g.constant(True), *_merged(fixed, states))
            going = condition and as_flag(g, going)
            if is_counted and not jumps.holds(going):
                raise Uncounted("its condition may end it early", [])
            return [going, *(each for at, each in enumerate(results) if at not in fixed)]

        states = [each for at, each in enumerate(carried) if at not in fixed]
        # Unrolled, a counted loop's results have static shapes.
        may_vary, starts = not is_counted or count > MAX_PASSES, condition and as_flag(g, condition)
        return _merged(fixed, jumps.loop(g, trip_count, starts, states, one_pass, may_vary))

    # Where the data may end it early, every pass then runs, and those after the end change nothing.
    to_the_limit = partial(unrolled, _select)
    if not g.has_jumps or g.prefers_unrolling:
        return _first_that_builds(g, [to_the_limit, as_loop] if g.has_jumps else [to_the_limit])
    counted = [partial(as_loop, is_counted=True)] if jumps.FEW_PASSES < count <= MAX_PASSES_OF_A_LOOP else []
    return _first_that_builds(g, [*counted, partial(unrolled, None), as_loop, to_the_limit])


def _hands_on(body: onnx.GraphProto, taken: int, given: int) -> bool:
    """Whether the output at `given` is only a copy of the input at `taken`."""
    if taken >= len(body.input) or given >= len(body.output):
        return False
    name = body.output[given].name
    for node in reversed(body.node):
        name = node.input[0] if (node.op_type, node.domain, *node.output) == ("Identity", "", name) else name
    return bool(name == body.input[taken].name)


def _merged(fixed: dict[int, Any], others: Sequence[Any]) -> list[Any]:
    rest = iter(others)
    return [fixed[at] if at in fixed else next(rest) for at in range(len(fixed) + len(others))]


@registry.maps("onnx", "Scan")
def scan(
    g: Lowering,
    *inputs: Tensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    scope: Scope,
    opset: int,
) -> list[Tensor]:
    if opset < 9:
        raise unsupported("the Scan of opset 8, with its batch axis,")
    state, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    sources = _with_axes(scanned, scan_input_axes, scan_input_directions)
    lengths = [x.shape[axis] for x, axis, _ in sources]
    if not all(g.require(equal(length, lengths[0])) for length in lengths):
        raise InputError("bad_shape", f"its scan inputs have the lengths {lengths}; make them equal")
    passes: Any = agreed(*lengths)
    ports = _with_axes(body.output[len(state) :], scan_output_axes, scan_output_directions)

    def unrolled() -> list[Any]:
        check_passes(int(passes))
        step, rows, lasts = Subgraph(g, body, scope, opset), [], state
        for elements in zip(*(unstack(g, x, axis)[::order] for x, axis, order in sources), strict=True):
            results = step(*lasts, *elements)
            lasts = results[: len(state)]
            rows.append(results[len(state) :])
        return lasts + [
            _scanned(g, [row[n] for row in rows[::order]], port, axis) for n, (port, axis, order) in enumerate(ports)
        ]

    def one_pass(number: Tensor, *states: Tensor) -> list[Any]:
        places = {1: number, -1: g.Sub(passes - 1, number)}
        elements = [g.Gather(x, places[order], axis=axis) for x, axis, order in sources]
        return [None, *Subgraph(g, body, scope, opset)(*states, *elements)]

    def as_loop() -> list[Any]:
        results = jumps.loop(g, g.numbers.tensor(passes), None, state, one_pass)
        stacks = zip(results[len(state) :], ports, strict=True)
        return [*results[: len(state)], *(_along(g, x, axis, order) for x, (_, axis, order) in stacks)]

    if g.has_jumps and not is_static(passes):
        return as_loop()
    ways = [unrolled, as_loop] if g.prefers_unrolling else [as_loop, unrolled]
    return _first_that_builds(g, ways if g.has_jumps and passes > jumps.FEW_PASSES else [unrolled])


def _along(g: Lowering, rows: Tensor, axis: int, order: int) -> Tensor:
    others = list(range(1, len(rows.shape)))
    axis %= len(rows.shape)
    return g.Transpose(reversed_rows(g, rows) if order < 0 else rows, perm=[*others[:axis], 0, *others[axis:]])


def _with_axes(items: Sequence[Any], axes: Sequence[int], directions: Sequence[int]) -> list[tuple[Any, int, int]]:
    """Each item with its axis, and the step that puts its elements in order."""
    zeros = [0] * len(items)
    orders = [-1 if backwards else 1 for backwards in directions or zeros]
    return list(zip(items, axes or zeros, orders, strict=True))


def _scanned(g: Lowering, parts: Sequence[Tensor], port: onnx.ValueInfoProto, axis: int) -> Tensor:
    if parts:
        return stack(g, parts, axis)
    stated = described(port.type)
    if stated.dtype is None or stated.shape is None or None in stated.shape:
        raise InputError("bad_shape", f'it makes no pass, and its subgraph does not state the shape of "{port.name}"')
    shape = np.insert(np.array(stated.shape, "int64"), axis % (len(stated.shape) + 1), 0)
    return g.constant(np.zeros(shape, stated.dtype))
