"""Print expressions and indices as Python would write them."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ops.ir.dimensions import Dim, most
from ops.ir.expressions import Access, Expr, literal, subexpressions
from ops.ir.indices import Atom, Axis, Index, Quotient
from ops.ir.names import Names, size_text

# With their precedence.
INFIX = {"logical_or": ("or", 1), "logical_and": ("and", 2), "add": ("+", 4), "subtract": ("-", 4)}
INFIX |= {"multiply": ("*", 5), "divide": ("/", 5), "floor_divide": ("//", 5), "mod": ("%", 5)}
INFIX |= {"less": ("<", 3), "less_equal": ("<=", 3), "greater": (">", 3), "greater_equal": (">=", 3)}
INFIX |= {"equal": ("==", 3), "not_equal": ("!=", 3)}


class ExpressionPrinter:
    """What is used twice gets a line of its own in `lets`, since as a tree it could be exponentially long.

    `axes` has the name of each axis. One that has none is at 0.
    """

    def __init__(self, names: Names, axes: Mapping[Any, str], *roots: Expr) -> None:
        self.names, self.axes, self.lets = names, axes, list[str]()
        self._uses = Counter(argument for node in subexpressions(*roots) for argument in node.args)
        self._bound: dict[Expr, str] = {}

    def text(self, node: Expr, least: int = 0) -> str:
        """In brackets, unless it binds at least this tightly."""
        if node in self._bound:
            return self._bound[node]
        text, precedence = self._text(node)
        if node.args and node.op != "read" and self._uses[node] > 1:
            self._bound[node] = name = f"t{len(self._bound)}"
            self.lets.append(f"{name} = {text}")
            return name
        return text if precedence >= least else f"({text})"

    def _text(self, node: Expr) -> tuple[str, int]:
        if node.op in INFIX:
            (sign, precedence), (a, b) = INFIX[node.op], node.args
            return f"{self.text(a, precedence)} {sign} {self.text(b, precedence + 1)}", precedence
        if node.op == "where" and node.args[0] is literal(True, "bool"):
            return self._text(node.args[1])
        if node.op == "index":
            return self.index(node.data), INFIX["add"][1]
        arguments = ", ".join(map(self.text, node.args))
        leaves: dict[str, Callable[[], str]] = {
            "axis": lambda: self.axes[node.data],
            "cast": lambda: f"{node.dtype}({arguments})",
            "constant": lambda: f"{node.data:.9g}" if node.dtype == "float32" else repr(node.data),
            "load": lambda: self.access(node.data),
            "read": lambda: f"{self.names(node.data, node.data.name)}[{arguments}]",
            "reduced": lambda: "total",
            "size": lambda: _factor(node.data),
        }
        return leaves[node.op]() if node.op in leaves else f"{node.op}({arguments})", 9

    def access(self, access: Access) -> str:
        return f"{self.names(access.buffer, access.buffer.name)}[{self.index(access.address)}]"

    def index(self, index: Index) -> str:
        parts = [
            (self._atom(atom), factor) for atom, factor in sorted(index.parts, key=lambda part: -most(abs(part[1])))
        ]
        terms = [text if factor == 1 else f"{_factor(factor)}*{text}" for text, factor in parts if text]
        return " + ".join(terms + [size_text(index.offset)] * bool(index.offset or not terms)).replace("+ -", "- ")

    def _atom(self, atom: Atom) -> str | None:
        if isinstance(atom, Axis):
            return self.axes.get(atom)
        if isinstance(atom, Quotient):
            return f"(({self.index(atom.dividend)}) // {_factor(atom.divisor)})"
        return f"{'checked' if atom.checked else 'clamp'}({self.text(atom.expr)}, {size_text(atom.extent)})"


def _factor(size: Dim) -> str:
    text = size_text(size)
    return f"({text})" if " " in text else text
