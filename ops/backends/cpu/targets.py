"""The CPU targets, one to a row."""

from dataclasses import replace
from typing import Any

from opforge.targets import Target

X86_V2 = frozenset({"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"})
X86_V3 = X86_V2 | {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}
X86_V4 = X86_V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
X86_VNNI = X86_V4 | {"avx512_vnni"}
X86_BF16 = X86_VNNI | {"avx512_bf16"}
X86_AMX = X86_BF16 | {"amx_bf16", "amx_int8", "amx_tile"}
ARM_DOT = frozenset({"asimd", "asimddp"})
RV64GC = "generic-rv64 +64bit +m +a +f +d +c"
# In groups of registers, the sums of a tile would tie each other down, and spill.
RV64_ABI = {"mtriple": "riscv64-linux-gnu", "mabi": "lp64d", "cl-opt": ["-riscv-v-fixed-length-vector-lmul-max:uint=1"]}
# The machine, as Python names it on that system, then Zig's triple, and what LLVM needs to know of the ABI.
PLATFORMS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "x86-64": ("x86_64", "x86_64-linux-gnu.2.28", {"mtriple": "x86_64-linux-gnu"}),
    "aarch64": ("aarch64", "aarch64-linux-gnu.2.28", {"mtriple": "aarch64-linux-gnu"}),
    "armv7": ("armv7l", "arm-linux-gnueabihf.2.28", {"mtriple": "armv7a-linux-gnueabihf", "mfloat-abi": "hard"}),
    "riscv64": ("riscv64", "riscv64-linux-gnu.2.28", RV64_ABI),
    "macos": ("arm64", "aarch64-macos.11.0", {"mtriple": "arm64-apple-macosx11.0.0"}),
    "windows": ("AMD64", "x86_64-windows-gnu", {"mtriple": "x86_64-w64-windows-gnu"}),
    "wasm32": ("wasm32", "wasm32-wasi", {"mtriple": "wasm32-unknown-wasip1", "vector-width": 128}),
}


def _cpu(name: str, summary: str, cpu: str, vectors: tuple[int, int], has: str, emulator: str, **more: Any) -> Target:
    """The name starts with its platform's. `cpu` is LLVM's, with features; `vectors` has their bytes and count."""
    machine, triple, abi = next(each for platform, each in PLATFORMS.items() if name.startswith(platform))
    mcpu, *features = cpu.split()
    llvm = abi | {"mcpu": mcpu} | ({"mattr": features} if features else {})
    traits = {f"has_{trait}": trait in has.split() for trait in ("fma", "float16", "rounding")}
    fields: dict[str, Any] = {"cpu_flags": frozenset(), "emulator": tuple(emulator.split()), **traits, **more}
    return Target(name, "cpu", summary, machine, llvm, triple, *vectors, **fields)


# fmt: off
SINGLE_TARGETS = (
    _cpu("x86-64-v2", "Linux on x86-64 with SSE4.2", "x86-64-v2",
         (16, 16), "rounding", "qemu-x86_64 -cpu Nehalem", cpu_flags=X86_V2, l2_bytes=256 * 1024),
    _cpu("x86-64-v3", "Linux on x86-64 with AVX2 and FMA", "x86-64-v3",
         (32, 16), "fma float16 rounding", "qemu-x86_64 -cpu Haswell", cpu_flags=X86_V3),
    _cpu("x86-64-v4", "Linux on x86-64 with AVX-512", "x86-64-v4",
         (64, 32), "fma float16 rounding", "", cpu_flags=X86_V4, l2_bytes=1024 * 1024),
    _cpu("x86-64-v3-vnni", "Linux on x86-64 with AVX2, FMA and AVX-VNNI", "x86-64-v3 +avxvnni",
         (32, 16), "fma float16 rounding", "", cpu_flags=X86_V3 | {"avx_vnni"}),
    _cpu("x86-64-v4-vnni", "Linux on x86-64 with AVX-512 and VNNI", "x86-64-v4 +avx512vnni",
         (64, 32), "fma float16 rounding", "", cpu_flags=X86_VNNI, l2_bytes=1024 * 1024),
    _cpu("x86-64-v4-bf16", "Linux on x86-64 with AVX-512, VNNI and bfloat16", "x86-64-v4 +avx512vnni +avx512bf16",
         (64, 32), "fma float16 rounding", "", cpu_flags=X86_BF16, l2_bytes=1024 * 1024),
    _cpu("x86-64-v4-amx", "Linux on x86-64 with AMX", "x86-64-v4 +avx512vnni +avx512bf16 +amx-tile +amx-int8 +amx-bf16",
         (64, 32), "fma float16 rounding", "", cpu_flags=X86_AMX, l1_bytes=48 * 1024, l2_bytes=2048 * 1024,
         has_met_hardware=False, caveat="untested: its kernels have run only in an emulator"),
    _cpu("aarch64", "Linux on 64-bit Arm with NEON", "generic +neon",
         (16, 32), "fma float16 rounding", "qemu-aarch64 -cpu cortex-a53", cpu_flags=frozenset({"asimd"})),
    _cpu("aarch64-dotprod", "Linux on 64-bit Arm with NEON's dot products", "generic +neon +dotprod",
         (16, 32), "fma float16 rounding", "qemu-aarch64 -cpu neoverse-n1", cpu_flags=ARM_DOT,
         has_met_hardware=False),
    _cpu("aarch64-i8mm", "Linux on 64-bit Arm with i8mm and bfloat16", "generic +neon +dotprod +i8mm +bf16",
         (16, 32), "fma float16 rounding", "qemu-aarch64 -cpu max", cpu_flags=ARM_DOT | {"bf16", "i8mm"},
         has_met_hardware=False),
    _cpu("armv7", "Linux on 32-bit Arm with hard floats and NEON", "generic +neon +vfp3",
         (16, 16), "", "qemu-arm -cpu cortex-a9", cpu_flags=frozenset({"neon"}), l2_bytes=256 * 1024,
         interleave=2, flushes_denormals=True, caveat="NEON takes float32 denormals for zero"),
    # Two scalar registers stand for a vector, and four are left for constants.
    _cpu("riscv64", "Linux on RISC-V rv64gc", RV64GC,
         (8, 14), "fma rounding", "qemu-riscv64 -cpu sifive-u54", interleave=2),
    _cpu("riscv64-v", "Linux on RISC-V rv64gc with vectors 1.0", f"{RV64GC} +v",
         (16, 31), "fma", "qemu-riscv64 -cpu rv64,v=true,vlen=128,vext_spec=v1.0", cpu_flags=frozenset("v")),
    _cpu("macos-arm64", "macOS 11 or later on Apple silicon", "apple-m1",
         (16, 32), "fma float16 rounding", "", l1_bytes=128 * 1024, l2_bytes=2048 * 1024,
         caveat="untested: its files are checked, but have never been run on a Mac"),
    _cpu("windows-x86-64", "Windows 10 or later on x86-64 with AVX2 and FMA", "x86-64-v3",
         (32, 16), "fma float16 rounding", "", cpu_flags=X86_V3,
         caveat="it has been run under Wine, but not on Windows"),
    # An engine on x86-64 keeps some of its 16 registers for itself.
    _cpu("wasm32", "WebAssembly with 128-bit SIMD, on one thread", "generic +simd128",
         (16, 14), "rounding", "wasmtime"),
)
# fmt: on


def _any(platform: str, summary: str, *suffixes: str) -> Target:
    """It needs what the last of its variants does. AMX's driver does not read the slivers that variants share."""
    variants = tuple(next(each for each in SINGLE_TARGETS if each.name == platform + suffix) for suffix in suffixes)
    return replace(variants[-1], name=f"{platform}-any", summary=summary, variants=variants)


TARGETS = (
    *SINGLE_TARGETS,
    _any("x86-64", "Linux on any x86-64 with SSE4.2", "-v4-bf16", "-v4-vnni", "-v4", "-v3-vnni", "-v3", "-v2"),
    _any("aarch64", "Linux on any 64-bit Arm", "-dotprod", ""),
)
