"""Round to a narrow integer, with saturation."""

import numpy as np

from ops.backends.cpu.code import Value

# The saturating packs, by the bytes of a vector.
X86_PACKS = {16: "x86.sse2.pack{}.128", 32: "x86.avx2.pack{}", 64: "x86.avx512.pack{}.512"}


def quantize(steps: Value, zero_point: Value) -> Value:
    """`rint(steps) + zero_point`, held within the zero point's dtype. NaN gives the least. `steps` is below 2**31."""
    code, limits = steps.code, np.iinfo(zero_point.dtype)
    low, high = (int(limit) - zero_point.cast(steps.dtype) for limit in (limits.min, limits.max))
    vectors, rest = divmod(steps.lanes, code.lanes("float32"))
    is_x86 = code.target.architecture == "x86_64"
    packs = is_x86 and (steps.dtype, limits.bits, zero_point.lanes) == ("float32", 8, 1)
    if packs and vectors > 1 and not rest and not code.plain:
        return _packed(steps, zero_point)
    # Beside this number there are no fractions, and the low bits are those of the integer.
    large = 1.5 * 2.0 ** np.finfo(steps.dtype).nmant
    held = (steps > low).where(steps, low).at_most(high)
    return (held + large).view(f"int{steps.dtype.bits}").cast(zero_point.dtype) + zero_point


def _packed(steps: Value, zero_point: Value) -> Value:
    """x86 converts NaN and what is too small to the least int32. A pack works within each 16 bytes of two vectors."""
    code, lanes = steps.code, steps.code.lanes("float32")

    def halved(vectors: list[Value], kind: str, dtype: str) -> list[Value]:
        name, pairs = X86_PACKS[4 * lanes].format(kind), zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        return [code.intrinsic(name, dtype, 2 * pair[0].lanes, *pair) for pair in pairs]

    parts = (steps.pick(range(at, at + lanes)) for at in range(0, steps.lanes, lanes))
    halves = halved([code.intrinsic("lrint", "int32", lanes, part) for part in parts], "ssdw", "int16")
    halves = [each.llvm("sadd.sat", zero_point.cast("int16")) for each in halves]
    packed = halved(halves, "uswb" if zero_point.dtype == "uint8" else "sswb", zero_point.dtype)
    in_order = np.arange(lanes).reshape(-1, 4).T.ravel().tolist()
    words = code.join([each.view("int32").pick(in_order) for each in packed])
    return words.pick(range(steps.lanes // 4)).view(zero_point.dtype)
