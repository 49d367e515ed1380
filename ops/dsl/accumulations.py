"""A long `for` that only adds to totals is a sum, and is traced as one."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ops.dsl.folds import Reduction
from ops.dsl.generators import over_axis
from ops.dsl.refusals import NotStatic
from ops.dsl.scopes import Scope, Unusable
from ops.dsl.syntax import bound_names
from ops.dsl.values import Array, Series

if TYPE_CHECKING:
    from ops.dsl.statements import Interpreter

MAX_UNROLLED_TURNS = 8
COMBINES = {ast.Add: "add", ast.Mult: "multiply", "max": "maximum", "min": "minimum"}
COMBINES |= {"maximum": "maximum", "minimum": "minimum"}
INSIDE = Unusable(NotStatic("it belongs to one turn of a loop that is traced as a reduction; give it another name"))


def _updates(statements: Sequence[ast.stmt]) -> Iterator[tuple[str, str | None, ast.AST]]:
    """Each name that is updated from itself, how, and where it is read. A statement that rules this out has no name."""
    for node in statements:
        match node:
            case ast.For() | ast.If():
                yield from _updates([*node.body, *node.orelse])
            case ast.AugAssign(target=ast.Name(id=name)):
                yield name, COMBINES.get(ast.Add if isinstance(node.op, ast.Sub) else type(node.op)), node.target
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.BinOp(left=ast.Name() as old) as new) if (
                old.id == name
            ):
                yield name, COMBINES.get(type(new.op)), old
            case ast.Assign(
                targets=[ast.Name(id=name)], value=ast.Call(func=ast.Name(id=how), args=[ast.Name() as old, _])
            ) if old.id == name:
                yield name, COMBINES.get(how), old
            case ast.Assign(targets=[ast.Name() | ast.Tuple()]) | ast.Continue() | ast.Pass():
                pass
            case _:
                yield "", None, node


def accumulated(interpreter: Interpreter, loop: ast.For, values: Series, scope: Scope) -> bool:
    """Whether the loop was done this way."""
    interpreter.b.spend(sum(1 for _ in ast.walk(loop)) / 5)
    inner = isinstance(loop.body[-1], ast.For | ast.If)
    is_short = isinstance(values.count, int) and values.count <= MAX_UNROLLED_TURNS and not inner
    if loop.orelse or not values.is_lazy or is_short:
        return False
    updates = [each for each in _updates(loop.body) if not each[0] or each[0] in scope.variables]
    updates = [each for each in updates if not isinstance(scope.variables.get(each[0]), Unusable)]
    totals, own = {name: combine for name, combine, _ in updates}, {place for _, _, place in updates}
    uses = [node for node in ast.walk(loop) if isinstance(node, ast.Name) and node.id in totals and node not in own]
    assigned = sum(isinstance(place, ast.Name) and isinstance(place.ctx, ast.Load) for place in own)
    # Besides its updates, a total may be named only as their target.
    is_mixed = any(not combine or totals[name] != combine for name, combine, _ in updates)
    if not totals or len(uses) != assigned or is_mixed:
        return False
    starts = (scope.variables[name] for name in totals)
    if not all(isinstance(old, Array | int | float) and not getattr(old, "ndim", 0) for old in starts):
        return False
    before, inside = scope.variables, dict.fromkeys(bound_names(loop), INSIDE)
    reductions = {name: Reduction(interpreter.b, str(combine)) for name, combine in totals.items()}

    def term(name: str, item: Any) -> Any:
        """What one turn brings to a total."""
        starts = {each: reduction.start(before[each]) for each, reduction in reductions.items()}
        scope.variables = before | inside | starts
        with interpreter.b.assuming():
            interpreter.turn(loop, scope, lambda: item)
        return scope.variables[name]

    try:
        name_of_item = getattr(loop.target, "id", "")
        found = {name: over_axis(each, values, name_of_item, partial(term, name)) for name, each in reductions.items()}
    except NotStatic:
        scope.variables = before
        return False
    scope.variables = before | inside | {name: reductions[name].joined([before[name], found[name]]) for name in totals}
    return True
