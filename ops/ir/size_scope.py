"""What an op's compute does with symbolic sizes: it uses them in TVM's expressions, and requires things of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

# What `run` returns if a requirement fails.
OUT_OF_RANGE, PAST_LIMIT = 1, 4


@dataclass
class SizeScope:
    # Each symbolic truth that a run needs, with its error code.
    requirements: dict[Any, int] = field(default_factory=dict)
    _variables: dict[Any, tirx.Var] = field(default_factory=dict)
    _sizes: dict[int, Any] = field(default_factory=dict)

    def variable(self, size: Any) -> tirx.Var:
        if size not in self._variables:
            self._variables[size] = variable = tirx.Var("size", "int64")
            self._sizes[variable.__chandle__()] = size
        return self._variables[size]

    def size(self, variable: tirx.Var) -> Any:
        return self._sizes[variable.__chandle__()]


current_scope = ContextVar[SizeScope]("size scope")


@contextmanager
def size_scope() -> Iterator[SizeScope]:
    token = current_scope.set(scope := SizeScope())
    try:
        yield scope
    finally:
        current_scope.reset(token)
