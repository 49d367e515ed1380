"""If, Loop and Scan, written out in a straight line."""

import logging
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx.shape_inference import InferenceError

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.library.onnx import unsupported
from workers.compiler.lowering.deciders import sources_of
from workers.compiler.lowering.decompositions.blocks import stack, unstack
from workers.compiler.lowering.decompositions.limits import MAX_PASSES, check_passes, unrolling
from workers.compiler.lowering.decompositions.subgraphs import Body, as_flag, failing_unless, only_counting_if, select
from workers.compiler.lowering.nodes import Lowering, Scope
from workers.graph.model import described, reads
from workers.graph.refusals import NotConstant
from workers.registry import registry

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
    flag = as_flag(g, condition)
    if flag.value is not None:
        return Body(g, then_branch if flag.value else else_branch, scope, opset)()
    built, misfits = [], list[Exception]()
    for taken, branch in ((flag, then_branch), (g.op("Not", flag), else_branch)):
        try:
            with only_counting_if(g, taken):
                built.append((taken, Body(g, branch, scope, opset)()))
        except (InputError, InferenceError, IndexError) as error:
            if misfits or not _is_misfit(error):
                raise
            misfits.append(error)
    if misfits:
        # Any runtime fails in that branch at these shapes, and so does the library.
        log.info('a run fails if it takes the other branch of "%s": %s', g.node_name, misfits[0])
        ((taken, results),) = built
        return [failing_unless(g, taken, each) for each in results]
    return [select(g, flag, *pair) for pair in zip(built[0][1], built[1][1], strict=True)]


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
    """Where the data may end it early, every pass runs, and those after the end change nothing."""
    if trip_count is not None and trip_count.value is None:
        problem = "its trip count depends on the data, and a native build unrolls it"
        raise NotConstant(problem, sources_of([trip_count], g.calls))
    most = None if trip_count is None else max(_number(trip_count), 0)
    # Without a condition to start from, the one that the body gives means nothing.
    state = [condition or g.constant(True), *carried]
    passes, deciders = most, list[str]()
    if condition is not None:
        rehearsal = Body(g.rehearsal(), body, scope, opset)
        passes, last_condition = _passes(rehearsal, state, most)
        deciders = sources_of([last_condition], [*g.calls, *rehearsal.g.calls])
    # PyTorch gives a while loop the largest trip count there is.
    if passes is None or (deciders and passes > MAX_PASSES):
        problem = f"it has no trip count within {MAX_PASSES} passes, and no condition that ends it whatever the data"
        raise NotConstant(problem, deciders)

    step, rows = Body(g, body, scope, opset), []
    with unrolling(passes, len(body.node)):
        for number in range(passes):
            going = as_flag(g, state[0]) if condition else None
            if going is None or going.value is not None:
                results = step(g.constant(np.int64(number)), *state)
                state = results[: len(state)]
                rows.append(results[len(state) :])
                continue
            if len(body.output) > len(state):
                raise NotConstant("the data decide when it ends, and so the length of its scan outputs", deciders)
            with only_counting_if(g, going):
                following, *results = step(g.constant(np.int64(number)), *state)
            values = (select(g, going, *pair) for pair in zip(results, state[1:], strict=True))
            state = [g.op("And", going, following), *values]
    ports = body.output[len(state) :]
    return [*state[1:], *(_scanned(g, [row[n] for row in rows], port, 0) for n, port in enumerate(ports))]


def _number(constant: Tensor) -> int:
    return int(np.asarray(constant.value).item())


def _passes(body: Body, state: list[Any], most: int | None) -> tuple[int | None, Tensor]:
    """`most` if the data decide, and the last condition. Only what that depends on runs, so as to refuse soon."""
    positions, state = _deciding_positions(body), list(state)
    outputs = [body.outputs[position] for position in positions]
    for number in count():
        if number == most or state[0].value is None:
            return most, state[0]
        if not _number(state[0]):
            break
        check_passes(number + 1, len(body.graph.node))
        results = body(body.g.constant(np.int64(number)), *state, outputs=outputs)
        for position, result in zip(positions, results, strict=True):
            state[position] = result
    return number, state[0]


def _deciding_positions(body: Body) -> list[int]:
    """The places in the loop's state of the condition, and of every value that ever reaches it."""
    positions = [0]
    for position in positions:
        output = body.outputs[position]
        names = {output, *(name for node in body.nodes_for([output]) for name in reads(node))}
        positions += [at for at, name in enumerate(body.inputs[1:]) if name in names and at not in positions]
    return positions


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
    lengths = {x.shape[axis] for x, axis, _ in sources}
    if len(lengths) > 1:
        raise InputError("bad_shape", f"its scan inputs have the lengths {sorted(lengths)}; make them equal")
    step, rows = Body(g, body, scope, opset), []
    with unrolling(lengths.pop(), len(body.node)):
        for elements in zip(*(unstack(g, x, axis)[::order] for x, axis, order in sources), strict=True):
            results = step(*state, *elements)
            state = results[: len(state)]
            rows.append(results[len(state) :])
    ports = enumerate(_with_axes(body.output[len(state) :], scan_output_axes, scan_output_directions))
    return state + [_scanned(g, [row[n] for row in rows[::order]], port, axis) for n, (port, axis, order) in ports]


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
