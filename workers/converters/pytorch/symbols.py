"""Symbolic sizes, which the file spells as SymPy's `srepr` does. They are parsed, and never run as code."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Integer": int,
    "Rational": Fraction,
    "Max": max,
    "Min": min,
    "CeilDiv": lambda a, b: -(-a // b),
    "CeilToInt": math.ceil,
    "FloorToInt": math.floor,
    "TruncToInt": math.trunc,
    **dict.fromkeys(("Float", "ToFloat"), float),
    **dict.fromkeys(("Pow", "PowByNatural"), math.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
}


@dataclass(frozen=True)
class Expression:
    text: str
    # Its value for the example that the model was exported with. A size that the data decides has none.
    hint: int | None = None

    @property
    def symbols(self) -> set[str]:
        return set(re.findall(r"Symbol\('(\w+)'", self.text))

    def at(self, values: Mapping[str, int]) -> int:
        def evaluate(node: Any) -> Any:
            if not isinstance(node, ast.Call):
                return ast.literal_eval(node)
            function: Any = node.func
            return (values.get if function.id == "Symbol" else FUNCTIONS[function.id])(*map(evaluate, node.args))

        return int(evaluate(ast.parse(self.text, mode="eval").body))


Size = int | Expression
