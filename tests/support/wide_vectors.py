"""Run the code of AVX-512's schedules on a CPU that has only AVX2."""

from dataclasses import replace

from ops.backends.cpu.code import Code
from ops.backends.cpu.gemm import microkernels
from ops.plugins import load_registry


def avx512_on_avx2(monkeypatch, in_fleet=False):
    """Its tiles and its microkernel, with each instruction as two of half the width."""
    target, intrinsic = load_registry().target("x86-64-v3"), Code.intrinsic
    halves = {table[64]: table[32] for table in (microkernels.PMADDUBSW, microkernels.PMADDWD)}

    def in_halves(code, name, dtype, lanes, *operands):
        if name not in halves:
            return intrinsic(code, name, dtype, lanes, *operands)
        sides = ([x.pick(range(n * x.lanes // 2, (n + 1) * x.lanes // 2)) for x in operands] for n in (0, 1))
        return code.join([intrinsic(code, halves[name], dtype, lanes // 2, *side) for side in sides])

    rows = [replace(row, cpu_flag="") if row.cpu_flag == "avx512bw" else row for row in microkernels.MICROKERNELS]
    monkeypatch.setattr(microkernels, "MICROKERNELS", rows)
    monkeypatch.setattr(Code, "intrinsic", in_halves)
    wide = replace(target, vector_bytes=64, vector_registers=32)
    monkeypatch.setitem(load_registry().targets, wide.name, replace(wide, shares_weights_of=wide) if in_fleet else wide)
    return target.name
