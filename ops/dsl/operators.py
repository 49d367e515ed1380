"""Python's operators. Numbers, strings and tuples get Python's meaning within bounds, and tensors NumPy's."""

import ast
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from ops.dsl.arithmetic import apply
from ops.dsl.builder import Builder
from ops.dsl.conditions import truth
from ops.dsl.functions.products import matmul
from ops.dsl.refusals import Refusal
from ops.dsl.sequences import items
from ops.dsl.traced import negated
from ops.dsl.values import Array, Builtin, DTypeValue, describe, dtype_named, is_number

# Room for a product of two 64-bit numbers.
MAX_BITS = 128
MAX_STRING = 1000

OPERATORS: dict[type[ast.AST], tuple[str, str, Callable[..., Any]]] = {
    ast.Add: ("+", "add", operator.add),
    ast.Sub: ("-", "subtract", operator.sub),
    ast.Mult: ("*", "multiply", operator.mul),
    ast.Div: ("/", "divide", operator.truediv),
    ast.FloorDiv: ("//", "floor_divide", operator.floordiv),
    ast.Mod: ("%", "mod", operator.mod),
    ast.Pow: ("**", "power", operator.pow),
    ast.BitAnd: ("&", "bitwise_and", operator.and_),
    ast.BitOr: ("|", "bitwise_or", operator.or_),
    ast.BitXor: ("^", "bitwise_xor", operator.xor),
    ast.LShift: ("<<", "left_shift", operator.lshift),
    ast.RShift: (">>", "right_shift", operator.rshift),
    ast.USub: ("-", "negative", operator.neg),
    ast.Invert: ("~", "invert", operator.invert),
    ast.Lt: ("<", "less", operator.lt),
    ast.LtE: ("<=", "less_equal", operator.le),
    ast.Gt: (">", "greater", operator.gt),
    ast.GtE: (">=", "greater_equal", operator.ge),
    ast.Eq: ("==", "equal", operator.eq),
    ast.NotEq: ("!=", "not_equal", operator.ne),
}


def operate(b: Builder, kind: type[ast.AST], *values: Any) -> Any:
    """A unary, binary or comparison operator, by its class in `ast`."""
    match kind, values:
        case ast.UAdd, (value,):
            return operate(b, ast.Mult, value, 1) if not isinstance(value, Array) else value
        case ast.Not, (value,):
            holds = truth(b, value)
            return not holds if isinstance(holds, bool) else b.view((), negated(holds), weak=True)
        case ast.MatMult, _:
            return matmul(b, *values)
        case ast.Is | ast.IsNot, (first, second):
            same = first is second or (isinstance(first, DTypeValue) and first == second)
            return same == (kind is ast.Is)
        case ast.NotIn, _:
            return operate(b, ast.Not, operate(b, ast.In, *values))
        case ast.In, (str(part), str(whole)):
            return part in whole
        case ast.In, (value, options):
            return _all_or_any(b, "logical_or", [operate(b, ast.Eq, value, option) for option in items(b, options)])
    symbol, name, function = OPERATORS[kind]
    b.spend(1)
    if all(map(is_number, values)):
        return _of_numbers(symbol, function, values)
    has_array = any(isinstance(value, Array) for value in values)
    if kind in (ast.Eq, ast.NotEq) and not has_array:
        same = _equal(b, *values)
        return same if kind is ast.Eq else operate(b, ast.Not, same)
    return apply(b, name, *values) if has_array else _of_sequences(b, symbol, values)


def _of_numbers(symbol: str, function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
    too_large = Refusal(f"this integer has more than {MAX_BITS} bits; use smaller numbers, or floats")
    grows = (symbol == "**" and abs(values[0]) > 1) or (symbol == "<<" and values[0])
    if grows and all(isinstance(value, int) for value in values) and values[1] > MAX_BITS:
        raise too_large
    spelled = f" {symbol} ".join(map(repr, values)) if len(values) > 1 else f"{symbol}{values[0]!r}"
    try:
        found = function(*values)
    except ZeroDivisionError:
        raise Refusal(f"{spelled} divides by zero; test the divisor first") from None
    except OverflowError:
        raise Refusal(f"{spelled} is too large for a float; use smaller numbers, or inf") from None
    except (TypeError, ValueError):
        raise Refusal(f"{spelled} is not defined; give integers, and no negative shift") from None
    if isinstance(found, complex):
        raise Refusal(f"{spelled} is a complex number; use a base that is not negative")
    if isinstance(found, int) and found.bit_length() > MAX_BITS:
        raise too_large
    return found


def _of_sequences(b: Builder, symbol: str, values: tuple[Any, ...]) -> Any:
    match symbol, values:
        case "+", (tuple() | list() as first, tuple() | list() as second):
            b.spend((len(first) + len(second)) / 4)
            return type(first)([*first, *second])
        case ("*", (tuple() | list() as part, int(count))) | ("*", (int(count), tuple() | list() as part)):
            b.spend(len(part) * max(count, 0) / 4)
            return part * max(count, 0) if part else part
        case "+", (str(first), str(second)):
            return (first + second)[:MAX_STRING]
        case "%", (str(), _):
            raise Refusal('strings cannot be formatted with %; use an f-string, as in f"got {n}"')
    raise Refusal(f"{symbol} does not take {' and '.join(map(describe, values))}; give numbers or tensors")


def _equal(b: Builder, first: Any, second: Any) -> Any:
    b.spend(3)
    match first, second:
        # A shape is a tuple and an attr a list, and they are meant to compare equal.
        case tuple() | list(), tuple() | list():
            pairs = zip(first, second, strict=False)
            is_as_long = len(first) == len(second)
            return is_as_long and _all_or_any(b, "logical_and", [operate(b, ast.Eq, *pair) for pair in pairs])
        case (DTypeValue(), str() | Builtin()) | (str() | Builtin(), DTypeValue()):
            return dtype_named(first) == dtype_named(second)
        case str(), str():
            return first == second
    return first is second


def _all_or_any(b: Builder, combine: str, values: list[Any]) -> Any:
    b.spend(len(values))
    conditions, decisive = [truth(b, value) for value in values], combine == "logical_or"
    if any(condition is decisive for condition in conditions):
        return decisive
    varying = [Array((), condition, weak=True) for condition in conditions if not isinstance(condition, bool)]
    return reduce(lambda x, y: apply(b, combine, x, y), varying) if varying else not decisive


def as_text(b: Builder, value: Any, nested: bool = False) -> str:
    """For messages."""
    b.spend(1)
    if isinstance(value, Array) and not value.ndim and value.body.has_sizes and not b.is_wording:
        raise Refusal("a dynamic size has no text when compiling; use it only in the message of an assert or a raise")
    if isinstance(value, tuple | list):
        inner = ", ".join(as_text(b, item, True) for item in value[:20])[:MAX_STRING]
        return f"[{inner}]" if isinstance(value, list) else f"({inner}{',' * (len(value) == 1)})"
    return (repr(value) if nested else str(value)) if isinstance(value, str) else describe(value)
