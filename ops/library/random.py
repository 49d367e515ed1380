"""Random numbers from Threefry-2x32-20 (Salmon et al., 2011). It is counter-based: each value follows from a key and
its own place, so neither threads nor vectors change it."""

import math

from opforge.dtypes import DType
from opforge.plugin import DTYPES
from ops.ir.dimensions import Dim
from ops.ir.expressions import Expr, expr, literal, operation
from ops.ir.stages import Stage
from ops.library.calls import StageDefinition

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
KEY_PARITY = 0x1BD11BDA
PLACE = expr("axis", "int64", data=0)

Words = tuple[Expr, Expr]


def _word(op: str, *operands: Expr | int) -> Expr:
    return operation(op, "uint32", *operands)


def _float(op: str, *operands: Expr | float) -> Expr:
    return operation(op, "float32", *operands)


def _words_of(pair: Stage) -> Words:
    return expr("read", "uint32", literal(0, "int64"), data=pair), expr(
        "read", "uint32", literal(1, "int64"), data=pair
    )


def _threefry(key: Words, counter: Words) -> Words:
    keys = (*key, _word("bitwise_xor", _word("bitwise_xor", *key), KEY_PARITY))
    a, b = _word("add", counter[0], keys[0]), _word("add", counter[1], keys[1])
    for group in range(1, 6):
        for bits in ROTATIONS[(group - 1) % 2]:
            a = _word("add", a, b)
            b = _word("bitwise_or", _word("left_shift", b, bits), _word("right_shift", b, 32 - bits))
            b = _word("bitwise_xor", b, a)
        a, b = _word("add", a, keys[group % 3]), _word("add", b, _word("add", keys[(group + 1) % 3], group))
    return a, b


def _next_key(key: Stage, counter: Stage) -> Stage:
    is_first = expr("equal", "bool", PLACE, literal(0, "int64"))
    body = _word("where", is_first, *_threefry(_words_of(key), _words_of(counter)))
    return Stage((2,), DType("uint32"), body, stored=True)


def _fraction(word: Expr) -> Expr:
    """A multiple of 2**-24, from 0 up to 1."""
    return _float("multiply", _float("cast", expr("cast", "int32", _word("right_shift", word, 8))), 2.0**-24)


def _draw(key: Stage, *, size: Dim, stream: int, is_normal: bool) -> Stage:
    first, second = map(_fraction, _threefry(_words_of(key), (_word("cast", PLACE), literal(stream, "uint32"))))
    if is_normal:  # Box and Muller's.
        radius = _float("sqrt", _float("multiply", _float("log", _float("subtract", 1.0, first)), -2.0))
        first = _float("multiply", radius, _float("cos", _float("multiply", second, 2 * math.pi)))
    return Stage((size,), DType("float32"), first, stored=True)


NEXT_KEY = StageDefinition("random.key", _next_key, dtypes=DTYPES)
DRAW = StageDefinition("random.draw", _draw, dtypes=DTYPES)
