"""Interpret a function's statements.

Where a condition varies, both branches run and their variables are merged. A `return`, `break` or `continue` under such
a condition is noted as an exit, and what follows it runs where it was not taken.
"""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ops.dsl.accumulations import accumulated
from ops.dsl.builder import Builder
from ops.dsl.conditions import select
from ops.dsl.expressions import Expressions
from ops.dsl.generators import each_turn
from ops.dsl.operands import as_array
from ops.dsl.operators import as_text, operate
from ops.dsl.refusals import NotStatic, Refusal
from ops.dsl.scopes import Closure, Scope, Unusable
from ops.dsl.sequences import series
from ops.dsl.sizes import as_size
from ops.dsl.traced import negated
from ops.dsl.values import Array, describe
from ops.ir.expressions import Expr
from ops.library import computes

MAX_CALL_DEPTH = 24
Variables = dict[str, Any]
ONE_SIDED = Unusable(NotStatic("it is set only under a condition that varies; give it a value before the if"))


@dataclass(frozen=True)
class Exit:
    """It is taken where the `guards` hold, with a returned value or else the variables."""

    kind: type[ast.stmt]
    guards: tuple[Expr, ...]
    carries: Any


class Interpreter(Expressions):
    """A method that gives a bool says whether control reaches the next statement."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._exits: list[Exit] = []
        self._depth = 0

    def run(self, closure: Closure, scope: Scope) -> Any:
        if self._depth >= MAX_CALL_DEPTH:
            raise Refusal(f"calls are nested {MAX_CALL_DEPTH} deep, and recursion is not allowed; use for with a range")
        outer = self._exits, self.mutations.frame
        self._exits, self.mutations.frame, self._depth = [], object(), self._depth + 1
        try:
            if isinstance(closure.node, ast.Lambda):
                return self.value(closure.node.body, scope)
            with self.b.assuming():
                depth = len(self.b.guards)
                if self.block(closure.node.body, scope):
                    if not self._exits:
                        return None
                    raise Refusal(f"{closure.name} returns nothing on some paths; end it with a return", closure.node)
            return self._gathered(ast.Return, 0, depth, [], partial(select, self.b))[0]
        finally:
            (self._exits, self.mutations.frame), self._depth = outer, self._depth - 1

    def block(self, statements: Sequence[ast.stmt], scope: Scope) -> bool:
        for node in statements:
            outer, self.b.node = self.b.node, node
            try:
                self.b.spend(1)
                if self._statement(node, scope) is False:
                    return False
            except Refusal as refusal:
                refusal.node = refusal.node or node
                raise
            finally:
                self.b.node = outer
        return True

    def _statement(self, node: ast.stmt, scope: Scope) -> bool | None:
        match node:
            case ast.Expr():
                self.value(node.value, scope)
            case ast.Assign():
                found = self.value(node.value, scope)
                for target in node.targets:
                    self.assign(target, found, scope)
            case ast.AnnAssign(value=ast.expr() as value):
                self.assign(node.target, self.value(value, scope), scope)
            case ast.AugAssign():
                self.assign(node.target, self._updated(node, self.value(node.target, scope), scope), scope)
            case ast.FunctionDef():
                if node.decorator_list and scope.parent:
                    raise Refusal("an inner function takes no decorator; remove it", node.decorator_list[0])
                scope.variables[node.name] = self.closure(node, scope)
            case ast.Return() | ast.Break() | ast.Continue():
                if isinstance(node, ast.Return):
                    carries = node.value and self.value(node.value, scope)
                else:
                    carries = dict(scope.variables)
                self._exits.append(Exit(type(node), tuple(self.b.guards), carries))
                return False
            case ast.If():
                sides = (partial(self.block, side, scope) for side in (node.body, node.orelse))
                return self._either(self.condition(node.test, scope), scope, *sides)
            case ast.For():
                return self._loop(node, scope)
            case ast.Assert() if (holds := self.condition(node.test, scope)) is not True:
                self._fail(holds, self._message(node.msg, scope), f"{ast.unparse(node.test)[:200]} does not hold")
            case ast.Raise():
                self._fail(False, self._message(node.exc, scope), "the function refuses these inputs")
                return False
        return None

    def _message(self, node: ast.expr | None, scope: Scope) -> Any:
        with self.b.wording():
            return node and self.value(node, scope)

    def _fail(self, holds: bool | Expr, message: Any, otherwise: str) -> None:
        fails = self.b.all_of([*self.b.guards, *([] if isinstance(holds, bool) else [negated(holds)])])
        if fails.has_sizes and (truth := as_size(fails)) is not None:
            if computes.holds(1 - truth):
                return
        elif holds is not False or self.b.guards:
            fix = "test only shapes, dtypes and attrs, and use where for the rest"
            raise NotStatic(f"this depends on an index or on data, and a library cannot raise; {fix}")
        text = as_text(self.b, message) if isinstance(message, str) and message else ""
        raise Refusal(text or f"{otherwise}; change the inputs or the attrs", code="bad_request")

    def _updated(self, node: ast.AugAssign, old: Any, scope: Scope) -> Any:
        change = self.value(node.value, scope)
        if isinstance(old, list) and isinstance(node.op, ast.Add):
            self.mutations.method(old, "extend").called(self.b, [change], {})
            return old
        new = operate(self.b, type(node.op), old, change)
        if not isinstance(old, Array) or not old.ndim:
            return new
        if new.shape != old.shape or not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise Refusal(f"{describe(old)} cannot hold {describe(new)}; write y = y + ... for y += ...")
        self.mutations.overwrite(old)
        return as_array(self.b, new, old.dtype)

    def _either(self, holds: bool | Expr, scope: Scope, chosen: Callable[[], bool], other: Callable[[], bool]) -> bool:
        if isinstance(holds, bool):
            return chosen() if holds else other()
        before, first, ends = scope.variables, len(self._exits), []
        for condition, side in ((holds, chosen), (negated(holds), other)):
            scope.variables = dict(before)
            with self.b.assuming(condition):
                if side():
                    ends.append(scope.variables)
        scope.variables = self._merged(holds, *ends) if len(ends) == 2 else ends[0] if ends else before
        self._assume_not_taken(first, len(self.b.guards))
        return bool(ends)

    def _assume_not_taken(self, first: int, depth: int) -> None:
        self.b.guards[depth:] = [negated(self.b.all_of(each.guards[depth:])) for each in self._exits[first:]]

    def _merged(self, condition: Expr, chosen: Variables, other: Variables) -> Variables:
        def merged(name: str) -> Any:
            if name not in chosen or name not in other:
                return ONE_SIDED
            try:
                return select(self.b, condition, chosen[name], other[name])
            except NotStatic as refusal:
                return Unusable(refusal)

        return {name: merged(name) for name in chosen | other}

    def _gathered(
        self, kind: type[ast.stmt], first: int, depth: int, ends: list[Any], merge: Callable[..., Any]
    ) -> list[Any]:
        """What the exits of this kind carry, merged with the end of the path that took none, if there is one."""
        exits = self._exits[first:]
        self._exits[first:] = [each for each in exits if each.kind is not kind]
        for each in reversed(exits):
            if each.kind is kind:
                ends = [merge(self.b.all_of(each.guards[depth:]), each.carries, *ends) if ends else each.carries]
        return ends

    def _catching(self, kind: type[ast.stmt], scope: Scope, body: Callable[[], bool]) -> bool:
        """Control goes on after the body, and from its exits of this kind."""
        first, depth = len(self._exits), len(self.b.guards)
        goes_on = body()
        ends = self._gathered(kind, first, depth, [scope.variables] * goes_on, self._merged)
        scope.variables = ends[0] if ends else scope.variables
        self._assume_not_taken(first, depth)
        return bool(ends)

    def turn(self, loop: ast.For, scope: Scope, item: Callable[[], Any]) -> bool:
        self.b.spend(1 + len(scope.variables) / 100)
        self.assign(loop.target, item(), scope)
        return self._catching(ast.Continue, scope, partial(self.block, loop.body, scope))

    def _loop(self, node: ast.For, scope: Scope) -> bool:
        values = series(self.b, self.value(node.iter, scope))
        if accumulated(self, node, values, scope):
            return True

        def turns() -> bool:
            each = (
                self._either(holds, scope, partial(self.turn, node, scope, item), lambda: True)
                for holds, item in each_turn(self.b, values)
            )
            return all(each) and self.block(node.orelse, scope)

        return self._catching(ast.Break, scope, turns)
