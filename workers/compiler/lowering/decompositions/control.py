"""If, Loop and Scan, written out in a straight line."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.shape_inference import InferenceError

from opforge.errors import InputError
from opforge.graph import Tensor
from ops.library.onnx import unsupported
from workers.compiler.lowering.bounded.tensors import Value, bounded, padded, sizes_of
from workers.compiler.lowering.decompositions.blocks import stack, unstack
from workers.compiler.lowering.nodes import Lowering, Scope
from workers.graph.model import described
from workers.graph.refusals import NotConstant
from workers.graph.unrolling import Subgraph, as_flag, check_passes, if_convert, unroll_loop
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

    return if_convert(g, flag, [partial(side, then_branch), partial(side, else_branch)], _select)


def _failing_unless(g: Lowering, flag: Tensor, result: Any) -> Any:
    """The same tensor or sequence, but that reading it fails the run unless the flag holds."""
    if isinstance(result, tuple):
        return tuple(_failing_unless(g, flag, each) for each in result)
    if not isinstance(result, Value):
        return result
    # Gather takes the one row there is, or finds its index out of range.
    row = g.op("Where", flag, 0, 1)
    return bounded(g, g.op("Gather", g.op("Unsqueeze", padded(result), [0]), row), sizes_of(result))


def _select(g: Lowering, flag: Tensor, chosen: Any, other: Any) -> Any:
    """One of two tensors or sequences, by a flag that is known only at run time."""
    if chosen is other:
        return chosen
    if chosen is MISFIT or other is MISFIT:
        return _failing_unless(g, *((flag, chosen) if other is MISFIT else (g.op("Not", flag), other)))
    if isinstance(chosen, tuple) and isinstance(other, tuple) and len(chosen) == len(other):
        return tuple(_select(g, flag, *pair) for pair in zip(chosen, other, strict=True))
    if not (isinstance(chosen, Tensor) and isinstance(other, Tensor) and chosen.shape == other.shape):
        problem = f"the data decide between {_described(chosen)} and {_described(other)}, and native shapes are static"
        raise NotConstant(problem, g.sources_of([flag]))
    return g.op("Where", flag, chosen, other)


def _described(result: Any) -> str:
    if isinstance(result, Tensor):
        return f"the shape {list(result.shape)}"
    return f"a sequence of {len(result)}" if isinstance(result, tuple) else "an empty optional"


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
    step, ports = Subgraph(g, body, scope, opset), body.output[1 + len(carried) :]
    lasts, scanned = unroll_loop(g, step, _select, len(ports), trip_count, condition, *carried)
    return lasts + [_scanned(g, rows, port, 0) for rows, port in zip(scanned, ports, strict=True)]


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
    check_passes(lengths.pop())
    step, rows = Subgraph(g, body, scope, opset), []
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
