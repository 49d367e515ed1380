"""Branches and loops. A loop is unrolled, and where the data decides a branch, both sides run."""

from typing import Any

import numpy as np

from opforge.errors import InputError
from ops.library.onnx import unsupported
from workers.converters.common.source import SourceModel
from workers.converters.common.translation import DEAD, Translator
from workers.converters.paddle.operands import is_constant
from workers.converters.paddle.spellings import maps
from workers.graph.builder import Value
from workers.graph.choices import either

MAX_PASSES, MAX_UNROLLED_NODES = 4096, 200_000
# What Paddle 2 fills a variable with when only one side of a branch sets it.
UNDEFINED = np.float32(1.77113e27)


def _inlined(g: Translator, body: SourceModel, state: list[Any]) -> list[Any]:
    """A variable that nothing has written yet is dead."""
    return g.inline(body, [DEAD if each is None else each for each in state])


def _is_unset(variable: Any) -> bool:
    if isinstance(variable, Value):
        return variable.shape == (1,) and variable.dtype == "float32" and is_constant(variable, float(UNDEFINED))
    return variable is DEAD or variable is None


def _either(g: Translator, condition: Value, chosen: Any, other: Any) -> Any:
    if chosen is other or _is_unset(other):
        return chosen
    if _is_unset(chosen):
        return other
    if not isinstance(chosen, Value) or not isinstance(other, Value):
        raise unsupported("a list of tensors that depends on a branch which the data decides")
    if {chosen.shape, other.shape} == {(), (1,)}:  # Paddle 2 takes either for a number.
        chosen, other = g.Reshape(chosen, [1]), g.Reshape(other, [1])
    return either(g, g.Reshape(g.cast(condition, "bool"), []), chosen, g.cast(other, chosen.dtype))


@maps("if", "", takes_dead=True)
def branch(g: Translator, *, condition: Value, state: list[Any], bodies: list[SourceModel]) -> list[Any]:
    def side(number: int) -> list[Any]:
        return _inlined(g, bodies[number], state) if number < len(bodies) else [each or DEAD for each in state]

    if condition is DEAD:
        return [DEAD] * len(state)
    if condition.value is not None:
        return side(0 if condition.value.all() else 1)
    sides, holds = [], g.cast(condition, "bool")
    for number in (0, 1):
        with g.only_if((holds, number == 0)):
            sides.append(side(number))
    return [_either(g, condition, *pair) for pair in zip(*sides, strict=False)]


@maps("", "conditional_block conditional_block_infer", takes_dead=True)
def conditional_block(
    g: Translator, *, condition: Value, state: list[Any], bodies: list[SourceModel], is_scalar_condition: bool = False
) -> list[Any]:
    if not is_scalar_condition:
        raise unsupported("a condition that is no scalar")
    return branch(g, condition=condition, state=state, bodies=bodies)


@maps("", "select_input", inputs="X* Mask", takes_dead=True)
def select_input(g: Translator, choices: list[Any], mask: Value) -> Any:
    if mask is DEAD:
        return DEAD
    if mask.value is not None:
        return choices[int(mask.value.item())]
    result = choices[0]
    for number, choice in enumerate(choices[1:], 1):
        result = _either(g, g.Equal(mask, number), choice, result)
    return result


@maps("while", takes_dead=True)
def loop(g: Translator, *, condition: Value, state: list[Any], bodies: list[SourceModel]) -> list[Any]:
    """The first variable of the state is the condition."""
    (body,), refused = bodies, len(g.refused)
    state = [each or DEAD for each in state]
    for _ in range(min(MAX_PASSES + 1, MAX_UNROLLED_NODES // (len(body.nodes) + 1))):
        if state[0] is DEAD or len(g.refused) > refused:
            return state
        if state[0].value is None:
            problem = 'its number of passes must be a constant, or follow from the shapes in "inputs"'
            raise InputError("not_constant", problem)
        if not state[0].value.all():
            return state
        results = g.inline(body, state)
        state = results + state[len(results) :]
    raise unsupported(f"a loop that unrolls to over {MAX_PASSES} passes or {MAX_UNROLLED_NODES} nodes")


@maps(
    "assign assign_out share_data memcpy memcpy_d2h memcpy_h2d",
    "assign share_data",
    ignores=["dst_place_type"],
    takes_dead=True,
)
def assign(g: Translator, x: Any, overwritten: Any = None) -> Any:
    return x
