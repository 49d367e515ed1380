"""Compute symbolic sizes: as numbers, or as the code of a kernel or of C."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from ops.ir.dimensions import ELEMENT, OPERATIONS, Dim, Symbol, SymbolicDim


class Evaluator:
    """`element` gives the value of such a symbol. `operations` take those values, and plain numbers."""

    def __init__(
        self, element: Callable[[Symbol], Any], operations: Mapping[str, Callable[..., Any]] = OPERATIONS
    ) -> None:
        self._element, self._operations, self._values = element, operations, dict[Symbol | SymbolicDim, Any]()

    def __call__(self, size: Dim) -> Any:
        if not isinstance(size, SymbolicDim):
            return size
        if size not in self._values:
            # Operands first, since a chain of them may be too long for recursion.
            for symbol in sorted(size.symbols - self._values.keys(), key=lambda symbol: symbol.rank):
                self._values[symbol] = self._of_symbol(symbol)
            add, multiply = self._operations["add"], self._operations["multiply"]
            terms = [reduce(multiply, [self._values[each] for each in own] + [n] * (n != 1)) for own, n in size.parts]
            self._values[size] = reduce(add, terms + [size.offset] * bool(size.offset))
        return self._values[size]

    def _of_symbol(self, symbol: Symbol) -> Any:
        return (
            self._element(symbol) if symbol.op == ELEMENT else self._operations[symbol.op](*map(self, symbol.operands))
        )
