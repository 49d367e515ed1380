"""Evaluate an expression of the source."""

import ast
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from ops.dsl.arithmetic import apply
from ops.dsl.attributes import OF_LISTS, attribute
from ops.dsl.builder import Builder
from ops.dsl.conditions import branches, truth
from ops.dsl.functions.names import named
from ops.dsl.generators import Comprehension
from ops.dsl.mutations import Mutations
from ops.dsl.operands import as_array
from ops.dsl.operators import MAX_STRING, as_text, operate
from ops.dsl.refusals import Refusal
from ops.dsl.scopes import Closure, Scope, Unusable
from ops.dsl.sequences import items
from ops.dsl.subscripts import subscript
from ops.dsl.traced import negated
from ops.dsl.values import Array, Builtin, DTypeValue, describe, is_number

# A list comprehension that these take is never listed.
REDUCERS = {"sum", "prod", "max", "min", "any", "all", "mean"}


class Expressions:
    """`run` comes from the subclass that knows statements."""

    def __init__(self, builder: Builder) -> None:
        self.b, self.mutations = builder, Mutations(builder)

    def run(self, closure: Closure, scope: Scope) -> Any:
        raise NotImplementedError

    def value(self, node: ast.expr, scope: Scope) -> Any:
        outer, self.b.node = self.b.node, node
        try:
            self.b.spend(1)
            return self._value(node, scope)
        except Refusal as refusal:
            refusal.node = refusal.node or node
            raise
        except RecursionError:
            raise Refusal("this is nested too deeply; split it into several statements", node) from None
        finally:
            self.b.node = outer

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        b = self.b
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._named(node.id, scope)
            case ast.Tuple() | ast.Set():
                return tuple(self._listed(node.elts, scope))
            case ast.List():
                return self._listed(node.elts, scope)
            case ast.BinOp():
                return operate(b, type(node.op), self.value(node.left, scope), self.value(node.right, scope))
            case ast.UnaryOp():
                return operate(b, type(node.op), self.value(node.operand, scope))
            case ast.BoolOp():
                return self._short_circuit(isinstance(node.op, ast.And), node.values, scope)
            case ast.Compare():
                return self._chain(self.value(node.left, scope), node.ops, node.comparators, scope)
            case ast.IfExp():
                chosen, other = (lambda: self.value(node.body, scope)), (lambda: self.value(node.orelse, scope))
                return branches(b, self.condition(node.test, scope), chosen, other)
            case ast.Attribute():
                owner = self.value(node.value, scope)
                if isinstance(owner, list) and node.attr in OF_LISTS:
                    return self.mutations.method(owner, node.attr)
                return self.mutations.noting(node.attr, owner, attribute(b, owner, node.attr))
            case ast.Subscript():
                owner, key = self.value(node.value, scope), self.value(node.slice, scope)
                return self.mutations.noting("[]", owner, subscript(b, owner, key))
            case ast.Slice():
                return slice(*(part and self.value(part, scope) for part in (node.lower, node.upper, node.step)))
            case ast.Call():
                return self._call(node, scope)
            case ast.Lambda():
                return self.closure(node, scope)
            case ast.GeneratorExp():
                return Comprehension(self, node, scope)
            case ast.ListComp():
                return list(items(b, Comprehension(self, node, scope)))
            case ast.JoinedStr():
                return "".join(self.value(part, scope) for part in node.values)[:MAX_STRING]
            case ast.FormattedValue():
                found = self.value(node.value, scope)
                form = self.value(node.format_spec, scope) if node.format_spec else ""
                if is_number(found) and re.fullmatch(r",?(\.\d{1,2})?[efg%]", form):
                    return format(found, form)
                return as_text(b, found, nested=node.conversion == ord("r"))
        raise Refusal("this kind of expression is not allowed here; write it another way")

    def condition(self, node: ast.expr, scope: Scope) -> Any:
        try:
            return truth(self.b, self.value(node, scope))
        except Refusal as refusal:
            refusal.node = refusal.node or node
            raise

    def _named(self, name: str, scope: Scope) -> Any:
        if (holder := scope.holder(name)) is None:
            return named(self.b.registry, name, scope.names)
        if isinstance(found := holder.variables[name], Unusable):
            raise type(found.refusal)(f'"{name}" cannot be used here: {found.refusal.problem}')
        return self.mutations.current(name, found)

    def _listed(self, nodes: Sequence[ast.expr], scope: Scope) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            found += items(self.b, self.value(node.value, scope)) if is_starred else [self.value(node, scope)]  # type: ignore[attr-defined]
        return found

    def _short_circuit(self, is_and: bool, nodes: Sequence[ast.expr], scope: Scope) -> Any:
        first = self.value(nodes[0], scope)
        return self._then(is_and, first, lambda: self._short_circuit(is_and, nodes[1:], scope)) if nodes[1:] else first

    def _then(self, is_and: bool, first: Any, rest: Any) -> Any:
        """`first and rest()`, or the same with `or`."""
        if isinstance(holds := truth(self.b, first), bool):
            return rest() if holds == is_and else first
        with self.b.assuming(goes_on := holds if is_and else negated(holds)):
            second = rest()
        if first.dtype == "bool" and (isinstance(second, bool) or getattr(second, "dtype", "") == "bool"):
            return apply(self.b, "logical_and" if is_and else "logical_or", first, second)
        return branches(self.b, goes_on, lambda: second, lambda: first)

    def _chain(self, left: Any, operators: Sequence[ast.cmpop], nodes: Sequence[ast.expr], scope: Scope) -> Any:
        right = self.value(nodes[0], scope)
        first = operate(self.b, type(operators[0]), left, right)
        rest = partial(self._chain, right, operators[1:], nodes[1:], scope)
        return self._then(True, first, rest) if nodes[1:] else first

    def closure(self, node: ast.FunctionDef | ast.Lambda, scope: Scope) -> Closure:
        arguments = node.args
        pairs = [*zip(reversed([*arguments.posonlyargs, *arguments.args]), reversed(arguments.defaults), strict=False)]
        keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        defaults = {each.arg: self.value(default, scope) for each, default in (*pairs, *keywords) if default}
        return Closure(node, scope, defaults, self.run)

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        function = self.value(node.func, scope)
        match function, node.args:
            case Builtin(name=name), [ast.ListComp() as listed] if name in REDUCERS and not node.keywords:
                values: list[Any] = [Comprehension(self, listed, scope)]
            case _:
                values = self._listed(node.args, scope)
        keywords = {str(keyword.arg): self.value(keyword.value, scope) for keyword in node.keywords}
        match function:
            case Closure():
                self.b.spend(3)
                try:
                    return function(*values, **keywords)
                except Refusal as refusal:
                    refusal.calls += [node] if refusal.node else []
                    raise
            case Builtin():
                return self.mutations.noting(function.name, values[:1], function.called(self.b, values, keywords))
            case DTypeValue() if len(values) == 1 and not keywords:
                return as_array(self.b, values[0], str(function))
        fix = "index it with [ ]" if isinstance(function, Array | tuple | list) else "call a function"
        raise Refusal(f"{describe(function)} cannot be called like this; {fix}")

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name():
                scope.variables[target.id] = self.mutations.claimed(value)
            case ast.Tuple() | ast.List():
                for each, item in zip(target.elts, self._unpacked(target, list(items(self.b, value))), strict=True):
                    self.assign(each.value if isinstance(each, ast.Starred) else each, item, scope)
            case ast.Subscript():
                self.mutations.set_item(self.value(target.value, scope), self.value(target.slice, scope), value)
            case _:
                raise Refusal("this cannot be assigned to; use a name", target)

    def _unpacked(self, target: ast.Tuple | ast.List, found: list[Any]) -> list[Any]:
        stars, count = [at for at, each in enumerate(target.elts) if isinstance(each, ast.Starred)], len(target.elts)
        if len(stars) > 1 or (len(found) < count - 1 if stars else len(found) != count):
            with self.b.wording():
                problem = f"{as_text(self.b, tuple(found))} has {len(found)} values, for {count} names"
            raise Refusal(f"{problem}; give one name for each, and check the input's rank", target, "bad_shape")
        if not stars:
            return found
        end = len(found) - (count - stars[0] - 1)
        return [*found[: stars[0]], found[stars[0] : end], *found[end:]]
