"""The microkernels of the GEMM driver, one to a row: how a register of sums takes in its next `kr` terms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opforge.dtypes import DType
from opforge.plugin import Target
from ops.backends.cpu.code import Value
from ops.backends.cpu.maths.arithmetic import add, multiply_add
from ops.backends.cpu.maths.bfloat16 import bfloat16_intrinsic
from ops.backends.cpu.maths.conversions import from_storage

# From the sums, and `kr` values of each operand for each sum in turn. The left ones may be given once for all.
Step = Callable[[Value, Value, Value], Value]
# Each adds up to 2 * 15 * 127.
NARROW_STEPS = 8
# By the bytes of a vector.
PMADDUBSW = {16: "x86.ssse3.pmadd.ub.sw.128", 32: "x86.avx2.pmadd.ub.sw", 64: "x86.avx512.pmaddubs.w.512"}
PMADDWD = {16: "x86.sse2.pmadd.wd", 32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"}


@dataclass(frozen=True)
class Microkernel:
    """A target that has the `machine` and the `cpu_flag` may use it. The register tile follows from its registers."""

    name: str
    left: str
    right: str
    kr: int
    step: Step
    machine: str = ""
    cpu_flag: str = ""
    # Registers for what a step computes on the way to the sums.
    temporaries: int = 0
    # The rows that a step takes. Its sums lie in blocks of `mr` by `mr`, side by side.
    mr: int = 1
    # AMX's instruction, for the products that suit it.
    tile_product: str = ""
    # With this, the sums of up to NARROW_STEPS steps are pairs of int16, and this intrinsic then adds each pair.
    pair_sum: str = ""
    # A quicker step, which is right unless the sum of two terms passes 16 bits.
    saturating_step: Step | None = None

    @property
    def accumulator(self) -> DType:
        return DType(self.left) if self.step is _fused else DType(self.left).accumulator

    @property
    def word(self) -> DType:
        """What holds one column's `kr` values in a panel."""
        return DType(f"int{DType(self.right).bits * self.kr}") if self.kr > 1 else DType(self.right).storage

    @property
    def right_storage(self) -> str:
        """Weights of 4 bits have a byte each by the time of the step."""
        return "uint8" if self.right == "uint4" else DType(self.right).storage

    def runs_on(self, target: Target) -> bool:
        return self.machine in ("", target.machine, target.architecture) and self.cpu_flag in {"", *target.cpu_flags}

    @property
    def is_emulated(self) -> bool:
        return self.name.startswith("emulated_")

    def emulated(self) -> "Microkernel":
        """The same packing and sums, with no special instruction."""
        step = _widening if self.mr == 1 else _widening_pairs
        plain: dict[str, Any] = {"machine": "", "cpu_flag": "", "pair_sum": "", "saturating_step": None}
        return replace(self, name=f"emulated_{self.name}", step=step, **plain)


def _repeated(left: Value, lanes: int) -> Value:
    return left.view("int32").spread(lanes).view(left.dtype)


def _widening(total: Value, left: Value, right: Value) -> Value:
    left, right = (from_storage(x, "bfloat16") if x.dtype == "uint16" else x.cast(total.dtype) for x in (left, right))
    kr = right.lanes // total.lanes
    for term in range(kr):
        total = multiply_add(left.pick(range(term, left.lanes, kr)), right.pick(range(term, right.lanes, kr)), total)
    return total


def _widening_pairs(total: Value, left: Value, right: Value) -> Value:
    """For two rows."""
    kr, (block, row, column) = left.lanes // 2, np.unravel_index(np.arange(total.lanes), (total.lanes // 4, 2, 2))
    ours, theirs = (np.add.outer(first * kr, np.arange(kr)).ravel().tolist() for first in (row, 2 * block + column))
    return _widening(total, left.pick(ours), right.pick(theirs))


def _matrices(intrinsic: str) -> Step:
    """Arm's product of two rows and two columns."""

    def step(total: Value, left: Value, right: Value) -> Value:
        call, size = bfloat16_intrinsic if total.is_float else total.code.intrinsic, left.lanes
        blocks = ((total.pick(range(4 * n, 4 * n + 4)), right.pick(range(n * size, (n + 1) * size))) for n in (0, 1))
        return total.code.join([call(intrinsic, total.dtype, 4, sums, left, columns) for sums, columns in blocks])

    return step


def _fused(total: Value, left: Value, right: Value) -> Value:
    return multiply_add(left, right, total)


def _vpdpbusd(total: Value, left: Value, right: Value) -> Value:
    name = f"x86.avx512.vpdpbusd.{32 * total.lanes}"
    return total.code.intrinsic(name, "int32", total.lanes, total, _repeated(left, total.lanes), right)


def _vpdpbusd_swapped(total: Value, left: Value, right: Value) -> Value:
    name = f"x86.avx512.vpdpbusd.{32 * total.lanes}"
    return total.code.intrinsic(name, "int32", total.lanes, total, right, _repeated(left, total.lanes))


def _vdpbf16ps(total: Value, left: Value, right: Value) -> Value:
    return bfloat16_intrinsic("x86.avx512bf16.dpbf16ps.512", "float32", 16, total, _repeated(left, 16), right)


def _bfloat16_halves(total: Value, left: Value, right: Value) -> Value:
    """A bfloat16 is the high half of a float32."""
    ours, theirs = left.view("uint32"), right.view("uint32")
    for half in (lambda word: word << 16, lambda word: word & 0xFFFF0000):
        total = multiply_add(half(ours.spread(total.lanes)).view("float32"), half(theirs).view("float32"), total)
    return total


def _sdot(total: Value, left: Value, right: Value) -> Value:
    return total.code.intrinsic("aarch64.neon.sdot", "int32", 4, total, right, _repeated(left, 4))


def _pairs(intrinsic: str) -> Step:
    """In 16 bits, since x86's product of bytes saturates."""

    def step(total: Value, left: Value, right: Value) -> Value:
        operands = _repeated(left, total.lanes), right.cast("int16")
        return add(total, total.code.intrinsic(intrinsic, "int32", total.lanes, *operands))

    return step


def _quads(intrinsic: str) -> Step:
    """VNNI's operands, as their even and their odd bytes in 16 bits."""

    def halves(quads: Value) -> list[Value]:
        words = quads.view(quads.dtype.replace("8", "16"))
        return [each.view("int16") for each in (words << 8 >> 8, words >> 8)]

    def step(total: Value, left: Value, right: Value) -> Value:
        for operands in zip(halves(_repeated(left, total.lanes)), halves(right), strict=True):
            total = add(total, total.code.intrinsic(intrinsic, "int32", total.lanes, *operands))
        return total

    return step


def byte_pairs(unsigned: Value, signed: Value) -> Value:
    """x86's product of bytes: the sum of each two, which saturates."""
    return signed.code.intrinsic(PMADDUBSW[signed.lanes], "int16", signed.lanes // 2, unsigned, signed)


def _bytes(name: str, width: int, cpu_flag: str, temporaries: int) -> Microkernel:
    """`temporaries` are those of the exact step, which a product with no guard takes throughout."""

    def saturating(total: Value, left: Value, right: Value) -> Value:
        pairs = byte_pairs(_repeated(left, total.lanes), right)
        ones = total.code.as_value(1, "int16").spread(pairs.lanes)
        return add(total, total.code.intrinsic(PMADDWD[width], "int32", total.lanes, pairs, ones))

    exact = _quads(PMADDWD[width])
    return Microkernel(name, "uint8", "int8", 4, exact, "x86_64", cpu_flag, temporaries, saturating_step=saturating)


def _nibbles(name: str, width: int, cpu_flag: str) -> Microkernel:
    """With weights of 4 bits, x86's product of bytes cannot saturate."""

    def step(total: Value, left: Value, right: Value) -> Value:
        return add(total, byte_pairs(right, _repeated(left, total.lanes // 2)))

    return Microkernel(name, "int8", "uint4", 4, step, "x86_64", cpu_flag, 1, pair_sum=PMADDWD[width])


def _neon_quads(total: Value, left: Value, right: Value) -> Value:
    code, products = total.code, _repeated(left, 4).cast("int16") * right.cast("int16")
    pairs = [code.intrinsic("aarch64.neon.saddlp", "int32", 4, products.pick(range(at, at + 8))) for at in (0, 8)]
    return add(total, code.intrinsic("aarch64.neon.addp", "int32", 4, *pairs))


# For each pair of dtypes, the first that a target runs is the fastest.
MICROKERNELS = [
    Microkernel("amx_int8", "uint8", "int8", 4, _vpdpbusd, "x86_64", "amx_int8", tile_product="tdpbusd"),
    Microkernel("avx512_vnni", "uint8", "int8", 4, _vpdpbusd, "x86_64", "avx512_vnni"),
    Microkernel("avx_vnni", "uint8", "int8", 4, _vpdpbusd, "x86_64", "avx_vnni"),
    _bytes("avx512_bytes", 64, "avx512bw", 6),
    _bytes("avx2_bytes", 32, "avx2", 5),
    _bytes("sse_bytes", 16, "", 5),
    Microkernel("avx512_pairs", "int16", "int8", 2, _pairs(PMADDWD[64]), "x86_64", "avx512bw", 1),
    Microkernel("avx2_pairs", "int16", "int8", 2, _pairs(PMADDWD[32]), "x86_64", "avx2", 1),
    Microkernel("sse_pairs", "int16", "int8", 2, _pairs(PMADDWD[16]), "x86_64", "", 1),
    Microkernel("neon_i8mm", "int8", "int8", 8, _matrices("aarch64.neon.smmla"), "aarch64", "i8mm", 6, mr=2),
    Microkernel("neon_dot", "int8", "int8", 4, _sdot, "aarch64", "asimddp"),
    Microkernel("apple_dot", "int8", "int8", 4, _sdot, "arm64"),
    Microkernel("wasm_pairs", "int16", "int8", 2, _pairs("wasm.dot"), "wasm32", "", 1),
    Microkernel("widening", "int16", "int8", 1, _widening),
    Microkernel("amx_bf16", "bfloat16", "bfloat16", 2, _vdpbf16ps, "x86_64", "amx_bf16", tile_product="tdpbf16ps"),
    Microkernel("avx512_bf16", "bfloat16", "bfloat16", 2, _vdpbf16ps, "x86_64", "avx512_bf16"),
    Microkernel("neon_bf16", "bfloat16", "bfloat16", 4, _matrices("aarch64.neon.bfmmla"), "aarch64", "bf16", 6, mr=2),
    Microkernel("bfloat16_weights", "float32", "bfloat16", 1, _widening),
    # Slower, for a library whose weights and activations are laid out for a richer CPU.
    Microkernel("neon_quads", "int8", "int8", 4, _neon_quads, "aarch64", "", 2),
    Microkernel("bfloat16_halves", "bfloat16", "bfloat16", 2, _bfloat16_halves, temporaries=5),
    # For weights in blocks, which are unsigned.
    Microkernel("avx512_vnni_blocks", "int8", "uint8", 4, _vpdpbusd_swapped, "x86_64", "avx512_vnni"),
    Microkernel("avx_vnni_blocks", "int8", "uint8", 4, _vpdpbusd_swapped, "x86_64", "avx_vnni"),
    _nibbles("avx512_nibbles", 64, "avx512bw"),
    _nibbles("avx2_nibbles", 32, "avx2"),
    _nibbles("sse_nibbles", 16, ""),
    Microkernel("avx512_blocks", "int8", "uint8", 4, _quads(PMADDWD[64]), "x86_64", "avx512bw", 5),
    Microkernel("avx2_blocks", "int8", "uint8", 4, _quads(PMADDWD[32]), "x86_64", "avx2", 4),
    Microkernel("sse_blocks", "int8", "uint8", 4, _quads(PMADDWD[16]), "x86_64", "", 4),
    Microkernel("wasm_blocks", "int8", "uint8", 4, _quads("wasm.dot"), "wasm32", "", 4),
    Microkernel("widening_blocks", "int8", "uint8", 4, _widening, temporaries=4),
]


def microkernel_for(target: Target, left: str, right: str, max_rows: int = 2) -> Microkernel | None:
    rows = (row for row in MICROKERNELS if (row.left, row.right) == (left, right) and row.mr <= max_rows)
    return next((row for row in rows if row.runs_on(target)), None)


def block_microkernel(target: Target, bits: int) -> Microkernel:
    """For int8 against unsigned weights of this many bits."""
    rows = (row for row in MICROKERNELS if (row.left, row.kr) == ("int8", 4) and row.runs_on(target))
    return next(row for row in rows if row.right in (f"uint{bits}", "uint8", "int8"))


def elementwise_microkernel(target: Target, dtype: str) -> Microkernel:
    """For operands that have the dtype of their sum."""
    return Microkernel("multiply_add", dtype, dtype, 1, _fused, temporaries=int(not target.has_fma))


def activation_dtype(target: Target, weights: str = "int8") -> str:
    """What the target's fastest product takes beside such weights."""
    return next(row.left for row in MICROKERNELS if row.right == weights and row.runs_on(target))


def sums_in_16_bits(target: Target) -> bool:
    """Whether it lacks an instruction for exact sums of bytes."""
    fastest = microkernel_for(target, activation_dtype(target), "int8")
    return bool(fastest and (fastest.left == "int16" or fastest.saturating_step))
