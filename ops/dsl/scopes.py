"""Names and their values, and the functions that a source defines."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ops.dsl.refusals import Refusal


@dataclass(frozen=True)
class Unusable:
    """Stands for a value that cannot be had. Reading it is refused, as the `refusal` says."""

    refusal: Refusal


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    variables: dict[str, Any] = field(default_factory=dict)

    def holder(self, name: str) -> Scope | None:
        return self if name in self.variables else self.parent and self.parent.holder(name)

    def names(self) -> set[str]:
        return set(self.variables) | (self.parent.names() if self.parent else set())


@dataclass(frozen=True, eq=False)
class Closure:
    """`run` interprets the body in a scope that has the parameters."""

    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    defaults: Mapping[str, Any]
    run: Callable[[Closure, Scope], Any]

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "the lambda")

    @property
    def positional(self) -> list[str]:
        return [each.arg for each in (*self.node.args.posonlyargs, *self.node.args.args)]

    def __call__(self, /, *values: Any, **keywords: Any) -> Any:
        return self.run(self, Scope(self.scope, self._bound(values, keywords)))

    def _bound(self, values: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        rest, names = self.node.args.vararg, self.positional + [each.arg for each in self.node.args.kwonlyargs]
        given = dict(zip(self.positional, values, strict=False))
        if len(values) > len(given) and not rest:
            problem = f"{self.name} takes ({', '.join(self.positional)}) but got {len(values)} values"
            raise Refusal(f"{problem}; give one for each")
        for name in (name for name in keywords if name in given or name not in names):
            unknown = f"is no parameter; use {', '.join(names) or 'none'}"
            problem = "is given twice; give it once" if name in given else unknown
            raise Refusal(f'in this call of {self.name}, "{name[:100]}" {problem}')
        bound = {**self.defaults, **given, **keywords}
        for name in (name for name in names if name not in bound):
            raise Refusal(f'{self.name} needs "{name}"; add it to the call')
        return bound | ({rest.arg: tuple(values[len(given) :])} if rest else {})

    def index_names(self, rank: int) -> list[str]:
        """As the function of a compute."""
        names, rest = self.positional, self.node.args.vararg
        if rank < sum(name not in self.defaults for name in names) or (rank > len(names) and not rest):
            problem = f"the shape has {rank} axes, but {self.name} takes ({', '.join(names)})"
            raise Refusal(f"{problem}; give it one index for each axis, or *i", self.node, "bad_shape")
        return names[:rank] + [f"{rest.arg}[{n}]" for n in range(rank - len(names)) if rest]
