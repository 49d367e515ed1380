"""The CPU's own instructions for bfloat16, whose values we hold as their bits."""

from tvm import tirx

from ops.backends.cpu.code import Value
from ops.backends.cpu.maths.conversions import to_storage

# TVM's LLVM backend crashes on the type, so each intrinsic gets a wrapper in LLVM's own language, which is inlined.
WRAPPER = """
declare {result} @llvm.{name}({types})
define linkonce_odr {bits_result} @opforge.{name}({parameters}) {{
{casts}
%result = call {result} @llvm.{name}({arguments})
%bits = bitcast {result} %result to {bits_result}
ret {bits_result} %bits
}}
"""


def _llvm_type(dtype: str, lanes: int, halves: str = "bfloat") -> str:
    return f"<{lanes} x {halves if dtype == 'uint16' else 'float'}>"


def bfloat16_intrinsic(name: str, dtype: str, lanes: int, *operands: Value) -> Value:
    """On vectors of float32, and of uint16 where LLVM's has bfloat."""
    code, pairs = (
        operands[0].code,
        [(_llvm_type(x.dtype, x.lanes), _llvm_type(x.dtype, x.lanes, "i16")) for x in operands],
    )
    code.imported_llvm[name] = WRAPPER.format(
        name=name,
        result=_llvm_type(dtype, lanes),
        bits_result=_llvm_type(dtype, lanes, "i16"),
        types=", ".join(real for real, _ in pairs),
        parameters=", ".join(f"{bits} %bits{n}" for n, (_, bits) in enumerate(pairs)),
        casts="\n".join(f"%x{n} = bitcast {bits} %bits{n} to {real}" for n, (real, bits) in enumerate(pairs)),
        arguments=", ".join(f"{real} %x{n}" for n, (real, _) in enumerate(pairs)),
    )
    return code.emit(tirx.call_pure_extern, dtype, operands, f"{dtype}x{lanes}", f"opforge.{name}", lanes=lanes)


def bfloat16_operand(x: Value) -> Value:
    """The bits of the nearest bfloat16, for a product. Like the product's instruction, x86's takes denormals for 0."""
    if "avx512_bf16" not in x.code.target.cpu_flags or x.lanes % 16:
        return to_storage(x, "bfloat16")
    parts = [x.pick(range(at, at + 16)) for at in range(0, x.lanes, 16)]
    pairs = zip([*parts[1::2], parts[-1]], parts[::2], strict=False)
    halves = [bfloat16_intrinsic("x86.avx512bf16.cvtne2ps2bf16.512", "uint16", 32, *pair) for pair in pairs]
    return x.code.shuffle(halves, range(x.lanes))
