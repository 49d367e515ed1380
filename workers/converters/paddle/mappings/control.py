"""Branches and loops."""

from functools import partial
from typing import Any

import numpy as np

from ops.library.onnx import unsupported
from workers.converters.common.control import Body, branch, while_loop
from workers.converters.common.source import SourceModel
from workers.converters.common.translation import DEAD, Translator
from workers.converters.paddle.operands import is_constant
from workers.converters.paddle.spellings import maps
from workers.graph.builder import GraphBuilder, Value
from workers.graph.choices import either

# What Paddle 2 fills a variable with when only one side of a branch sets it.
UNDEFINED = np.float32(1.77113e27)


def _or_dead(state: list[Any]) -> list[Any]:
    """A variable that nothing has written yet is dead."""
    return [each or DEAD for each in state]


def _flag(g: GraphBuilder, condition: Value) -> Value:
    return g.Reshape(g.cast(condition, "bool"), [])


def _is_unset(variable: Any) -> bool:
    if isinstance(variable, Value):
        return variable.shape == (1,) and variable.dtype == "float32" and is_constant(variable, float(UNDEFINED))
    return variable is DEAD or variable is None


def _either(g: GraphBuilder, condition: Value, chosen: Any, other: Any) -> Any:
    if chosen is other or _is_unset(other):
        return chosen
    if _is_unset(chosen):
        return other
    if not isinstance(chosen, Value) or not isinstance(other, Value):
        raise unsupported("a list of tensors that depends on a branch which the data decides")
    if {chosen.shape, other.shape} == {(), (1,)}:  # Paddle 2 takes either for a number.
        chosen, other = g.Reshape(chosen, [1]), g.Reshape(other, [1])
    return either(g, condition, chosen, g.cast(other, chosen.dtype))


@maps("if", "", takes_dead=True)
def if_(g: Translator, *, condition: Value, state: list[Any], bodies: list[SourceModel]) -> list[Any]:
    if condition is DEAD:
        return [DEAD] * len(state)
    # Without a second block, the state stays as it is.
    sides: list[Any] = [*(Body(g, each) for each in bodies), list][:2]
    return branch(g, _flag(g, condition), [partial(side, _or_dead(state)) for side in sides], _either)


@maps("", "conditional_block conditional_block_infer", takes_dead=True)
def conditional_block(
    g: Translator, *, condition: Value, state: list[Any], bodies: list[SourceModel], is_scalar_condition: bool = False
) -> list[Any]:
    if not is_scalar_condition:
        raise unsupported("a condition that is no scalar")
    return if_(g, condition=condition, state=state, bodies=bodies)


@maps("", "select_input", inputs="X* Mask", takes_dead=True)
def select_input(g: Translator, choices: list[Any], mask: Value) -> Any:
    if mask is DEAD:
        return DEAD
    if mask.value is not None:
        return choices[int(mask.value.item())]
    result = choices[0]
    for number, choice in enumerate(choices[1:], 1):
        (result,) = branch(g, _flag(g, g.Equal(mask, number)), [[choice].copy, [result].copy], _either)
    return result


@maps("while", takes_dead=True)
def loop(g: Translator, *, condition: Value, state: list[Any], bodies: list[SourceModel]) -> list[Any]:
    """The first variable of the state is the condition."""
    (body,) = bodies
    return while_loop(g, lambda now: [g.constant(False) if now[0] is DEAD else _flag(g, now[0])], body, _or_dead(state))


@maps(
    "assign assign_out share_data memcpy memcpy_d2h memcpy_h2d",
    "assign share_data",
    ignores=["dst_place_type"],
    takes_dead=True,
)
def assign(g: Translator, x: Any, overwritten: Any = None) -> Any:
    return x
