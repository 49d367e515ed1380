"""What tracing assumed of the inputs' sizes, such as that one is even. It is Python, which is parsed and never run."""

import ast
import logging
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ops.ir.dimensions import at_most, equal, less, maximum, minimum

# An input's name, and one of its axes.
Axis = tuple[str, int]

# As in L['batch']['ids'].size()[1]
SIZE = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.float_power,
    ast.USub: operator.neg,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("min", "torch.sym_min"), lambda *values: reduce(np.minimum, values)),
    **dict.fromkeys(("max", "torch.sym_max"), lambda *values: reduce(np.maximum, values)),
    **dict.fromkeys(("float", "torch.sym_float"), np.float64),
    **dict.fromkeys(("int", "math.trunc"), np.trunc),
    **dict.fromkeys(("math.sqrt", "torch._sym_sqrt"), np.sqrt),
    "abs": np.abs,
    "round": np.round,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
}

# The same on symbolic sizes, whose truths are 1 and 0.
SIZE_OPERATORS: dict[type, Callable[..., Any]] = {
    **{each: OPERATORS[each] for each in (ast.Add, ast.Sub, ast.Mult, ast.USub)},
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.And: minimum,
    ast.Or: maximum,
    ast.Eq: equal,
    ast.NotEq: lambda a, b: 1 - equal(a, b),
    ast.Lt: less,
    ast.LtE: at_most,
    ast.Gt: lambda a, b: less(b, a),
    ast.GtE: lambda a, b: at_most(b, a),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Guard:
    text: str
    # The tree names each by its position here.
    axes: list[Axis]
    tree: ast.expr

    @property
    def takes_symbolic_sizes(self) -> bool:
        plain = (ast.BinOp, ast.BoolOp, ast.Compare, ast.Constant, ast.Load, ast.Name, ast.UnaryOp, *SIZE_OPERATORS)
        return all(isinstance(x, plain) and isinstance(getattr(x, "value", 0), int) for x in ast.walk(self.tree))

    @np.errstate(all="ignore")
    def holds(self, sizes: Mapping[Axis, Any], operators: Mapping[type, Callable[..., Any]] = OPERATORS) -> Any:
        """The sizes may be arrays."""

        def value(node: Any) -> Any:
            match node:
                case ast.Constant(int() | float()):
                    return node.value
                case ast.Name():
                    return sizes[self.axes[int(node.id.removeprefix("axis"))]]
                case ast.UnaryOp():
                    return operators[type(node.op)](value(node.operand))
                case ast.BinOp():
                    return operators[type(node.op)](value(node.left), value(node.right))
                case ast.BoolOp():
                    return reduce(operators[type(node.op)], map(value, node.values))
                case ast.Compare():
                    terms = list(map(value, [node.left, *node.comparators]))
                    return reduce(
                        operators[ast.And], (operators[type(op)](*terms[at : at + 2]) for at, op in enumerate(node.ops))
                    )
                case ast.IfExp():
                    return np.where(value(node.test), value(node.body), value(node.orelse))
            return FUNCTIONS[ast.unparse(node.func)](*map(value, node.args))

        return value(self.tree)


def read_guards(codes: Iterable[str], known: Iterable[Axis]) -> Iterator[Guard]:
    """Tracing assumes of any size that it is not 1, only to rule out a broadcast, so those guards are left out."""
    sizes = dict.fromkeys(known, np.int64(2))
    for code in (code for code in codes if not code.endswith(" != 1")):
        try:
            guard = _guard(code)
            guard.holds(sizes)
        except (SyntaxError, LookupError, ValueError, AttributeError):
            log.warning("this condition of the export is not checked: %s", code[:300])
        else:
            yield guard


def _guard(code: str) -> Guard:
    def axis(found: re.Match[str]) -> Axis:
        keys = re.findall(r"\['?([^\]]+?)'?\]|\.(\w+)", found[1])
        return re.sub(r"\W", "_", "_".join(map("".join, keys))).lower(), int(found[2])

    axes = list(dict.fromkeys(map(axis, SIZE.finditer(code))))
    tree = ast.parse(SIZE.sub(lambda found: f"axis{axes.index(axis(found))}", code), mode="eval").body
    return Guard(SIZE.sub(lambda found: "{}.shape[{}]".format(*axis(found)), code), axes, tree)
