"""Branches and loops. The subgraphs of autocast and no_grad are inlined as the file is read."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from workers.converters.common.control import Body, branch, while_loop
from workers.converters.common.source import SourceModel
from workers.converters.common.translation import Translator
from workers.converters.pytorch.mappings.joining import joined
from workers.converters.pytorch.operands import reshaped, tensor
from workers.converters.pytorch.operators import maps
from workers.graph.builder import Value


def _values(g: Translator, *lists: Sequence[Any]) -> list[Any]:
    return [x if x is None or isinstance(x, Value) else g.constant(x) for each in lists for x in each]


def _flag(g: Translator, x: Any) -> Value:
    return reshaped(g, tensor(g, x, "bool"), [])


def _stacked(g: Translator, rows: Sequence[Sequence[Value]]) -> list[Value]:
    return [joined(g, [g.Unsqueeze(x, [0]) for x in column], 0) for column in zip(*rows, strict=True)]


@maps("cond", "higher_order")
def cond(g: Translator, flag: Any, then: SourceModel, otherwise: SourceModel, operands: Sequence[Any]) -> list[Value]:
    return branch(g, _flag(g, flag), [partial(Body(g, each), _values(g, operands)) for each in (then, otherwise)])


@maps("while_loop", "higher_order")
def while_(
    g: Translator, test: SourceModel, body: SourceModel, carried: Sequence[Any], others: Sequence[Any]
) -> list[Value]:
    goes_on = Body(g, test)
    return while_loop(g, lambda state: [_flag(g, *goes_on(state))], body, _values(g, carried, others))


@maps("scan", "higher_order")
def scan(
    g: Translator, body: SourceModel, init: Sequence[Any], xs: Sequence[Value], others: Sequence[Any]
) -> list[Value]:
    """Unrolled."""
    step, carried, shared, rows = Body(g, body), _values(g, init), _values(g, others), []
    for index in range(xs[0].dim(0)):
        results = step([*carried, *(g.Gather(x, index) for x in xs), *shared])
        carried = results[: len(init)]
        rows.append(results[len(init) :])
    return carried + _stacked(g, rows)


maps("map_impl", "higher_order")(lambda g, body, xs, others: scan(g, body, [], xs, others))
