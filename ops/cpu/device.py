"""The CPU device and its targets."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.tirx.build import codegen_build

from opforge.graph import Call, Graph, Program, Step, Tensor
from opforge.plugin import Device, Kernel, Target
from ops.cpu.code import Code
from ops.cpu.fusion import choose_layouts, fuse, separate_outputs
from ops.cpu.nests import Nest, nests_of
from ops.cpu.repeats import Repeats
from ops.cpu.routines import emit_routine
from ops.cpu.schedules.pointwise import pointwise
from ops.cpu.schedules.reduction import reduction
from ops.cpu.schedules.scan import scan
from ops.cpu.stages import Stage, read_stages
from ops.registry import registry

# A concatenation of more pieces takes a step for each. They share one small function, and LLVM is slow on a long one.
MAX_NESTS_A_STEP = 16

X86_V2 = frozenset({"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"})
X86_V3 = X86_V2 | {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}
X86_V4 = X86_V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}


def _x86(name: str, summary: str, flags: frozenset[str], vector_bytes: int, registers: int, **caches: int) -> Target:
    llvm = {"mtriple": "x86_64-linux-gnu", "mcpu": name}
    triple = "x86_64-linux-gnu.2.28"
    return Target(
        name,
        "cpu",
        summary,
        "x86_64",
        llvm,
        triple,
        vector_bytes,
        registers,
        flags,
        "fma" in flags,
        "f16c" in flags,
        **caches,
    )


TARGETS = (
    _x86("x86-64-v2", "Linux on x86-64 with SSE4.2", X86_V2, 16, 16, l2_bytes=256 * 1024),
    _x86("x86-64-v3", "Linux on x86-64 with AVX2 and FMA", X86_V3, 32, 16),
    _x86("x86-64-v4", "Linux on x86-64 with AVX-512", X86_V4, 64, 32, l2_bytes=1024 * 1024),
    Target(
        name="aarch64",
        device="cpu",
        summary="Linux on 64-bit Arm with NEON",
        machine="aarch64",
        llvm={"mtriple": "aarch64-linux-gnu", "mcpu": "generic", "mattr": ["+neon"]},
        zig_triple="aarch64-linux-gnu.2.28",
        vector_bytes=16,
        vector_registers=32,
        cpu_flags=frozenset({"asimd"}),
        has_fma=True,
        has_float16=True,
    ),
)


def build(graph: Graph, kernels: Mapping[Call, Kernel], target: Target, prefix: str) -> Program:
    stages, outputs = read_stages(graph, kernels)
    choose_layouts(stages)
    outputs = separate_outputs(stages, outputs)
    roots = fuse(stages, outputs)
    real_shapes = outputs[len(graph.outputs) :]
    for stage in real_shapes:
        stage.buffer = Tensor(stage.node, stage.shape, stage.dtype)
    for stage, tensor in zip(outputs, graph.outputs, strict=False):
        real_shape = real_shapes.pop(0).buffer if tensor.real_shape else None
        stage.buffer = Tensor(tensor.name, tensor.shape, tensor.dtype, real_shape=real_shape)
    for stage in roots:
        stage.buffer = stage.buffer or Tensor(stage.node, stage.shape, stage.dtype)

    functions, repeats, steps = _Functions(prefix), Repeats(), list[Step]()
    for root, reduced in roots.items():
        nodes = _nodes(root)
        steps += (replace(step, nodes=nodes) for step in _steps(root, reduced, target, functions, repeats))
    buffers = tuple(stage.buffer for stage in outputs[: len(graph.outputs)] if stage.buffer)
    return Program(functions.compile(target), tuple(steps), graph.inputs, buffers, functions.scratch_bytes)


def _steps(
    root: Stage, reduced: Stage | None, target: Target, functions: "_Functions", repeats: Repeats
) -> Iterator[Step]:
    if root.routine:
        emit_routine(code := Code(target, root.plain), root)
        yield functions.step(code)
        return
    nests, schedule = nests_of(root, reduced), reduced and reduced.kernel and reduced.kernel.schedule
    for group in [nests] if len(nests) <= MAX_NESTS_A_STEP else [[nest] for nest in nests]:
        generate = partial(_emit, group, schedule, root.plain, target, functions)
        yield from repeats.steps(group, (schedule, root.plain), generate)


def _emit(nests: list[Nest], schedule: Any, plain: bool, target: Target, functions: "_Functions") -> list[Step]:
    codes = [Code(target, plain)]
    for nest in nests:
        if nest.scan:
            scan(codes[-1], nest)
        elif nest.combine:
            (schedule.emit if schedule else reduction)(codes, nest)
        else:
            pointwise(codes[-1], nest)
    return list(map(functions.step, codes))


def _nodes(root: Stage) -> tuple[str, ...]:
    """The graph nodes that a stored stage computes, in order."""
    stages, pending = {root: None}, [root]
    while pending:
        fused = [read.data for read in pending.pop().reads if read.data.buffer is None and read.data not in stages]
        stages |= dict.fromkeys(fused)
        pending += fused
    return tuple(dict.fromkeys(stage.node for stage in reversed(stages) if stage.node))


class _Functions:
    """Repeated layers share one function, which saves both compile time and instruction cache."""

    def __init__(self, prefix: str) -> None:
        self.scratch_bytes = 0
        self._prefix = prefix
        self._by_symbol: dict[str, Any] = {}
        self._by_hash: dict[int, str] = {}

    def step(self, code: Code) -> Step:
        self.scratch_bytes = max(self.scratch_bytes, code.scratch_bytes)
        return Step(self._symbol(code.function()), tuple(code.buffers), code.max_tasks)

    def _symbol(self, function: Any) -> str:
        digest = tvm_ffi.structural_hash(function)
        known = self._by_hash.get(digest)
        if known is None or not tvm_ffi.structural_equal(function, self._by_symbol[known]):
            known = self._by_hash[digest] = f"{self._prefix}kernel_{len(self._by_symbol)}"
            self._by_symbol[known] = function
        return known

    def compile(self, target: Target) -> bytes:
        llvm = tvm.target.Target({"kind": "llvm", **target.llvm})
        named = {
            name: each.with_attr({"global_symbol": name, "target": llvm}) for name, each in self._by_symbol.items()
        }
        module = codegen_build(tvm.IRModule(named), llvm)
        with tempfile.TemporaryDirectory() as folder:
            module.write_to_file(str(path := Path(folder, "kernels.o")))
            return path.read_bytes()


registry.add(Device("cpu", TARGETS, build))
