"""AVX-512's float32 instructions that have no portable spelling, on vectors of any length."""

from collections.abc import Callable, Sequence

from ops.backends.cpu.code import Value

LANES = 16
# Ranges for `fraction`. A negative number gives NaN.
FROM_ONE, FROM_THREE_QUARTERS = 0b1100, 0b1111


def is_available(x: Value) -> bool:
    return "avx512f" in x.code.target.cpu_flags


def _by_register(instruction: Callable[..., Value], *operands: Value) -> Value:
    code = operands[0].code
    aligned = code.align(*operands)
    lanes = aligned[0].lanes
    registers = ([min(start + lane, lanes - 1) for lane in range(LANES)] for start in range(0, lanes, LANES))
    return code.shuffle([instruction(*(x.pick(register) for x in aligned)) for register in registers], range(lanes))


def _unmasked(name: str, operands: Sequence[Value], *control: int) -> Value:
    code = operands[0].code
    every_lane, current_rounding = code.as_value(-1, "int16"), code.as_value(4, "int32")

    def instruction(*full: Value) -> Value:
        arguments = [*full, *(code.as_value(n, "int32") for n in control), full[0], every_lane, current_rounding]
        return code.intrinsic(f"x86.avx512.mask.{name}.ps.512", "float32", LANES, *arguments)

    return _by_register(instruction, *operands)


def scale(x: Value, by: Value) -> Value:
    return _unmasked("scalef", [x, by])


def fraction(x: Value, interval: int) -> Value:
    return _unmasked("getmant", [x], interval)


def exponent(x: Value) -> Value:
    return _unmasked("getexp", [x])


def look_up(table: Sequence[float], entry: Value) -> Value:
    """The entries, of a table of 32, that the low five bits name."""
    code = entry.code
    low, high = code.vector(table[:LANES], "float32"), code.vector(table[LANES:], "float32")
    return _by_register(
        lambda at: code.intrinsic("x86.avx512.vpermi2var.ps.512", "float32", LANES, low, at, high), entry
    )
