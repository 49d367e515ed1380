"""Generate the functions of stored stages, and the steps that call them."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import tvm_ffi

from opforge.errors import invalid
from opforge.graph import Step, Tensor
from ops.backends.cpu.code import Code
from ops.backends.cpu.deduplication import Deduplicator
from ops.backends.cpu.extern import emit_extern_kernel
from ops.backends.cpu.objects import object_code
from ops.backends.cpu.schedules.blocks import in_blocks
from ops.backends.cpu.schedules.pointwise import pointwise
from ops.backends.cpu.schedules.reduction import reduction
from ops.backends.cpu.schedules.scan import scan
from ops.backends.cpu.stock.steps import StockObject
from ops.ir.dimensions import most, typical
from ops.ir.module import LoopFunction, Module
from ops.ir.nests import Nest
from ops.ir.stages import Stage
from ops.library.stock import StockFunction

# A concatenation of more pieces takes a step for each. They share one small function, and LLVM is slow on a long one.
MAX_NESTS_A_STEP = 16


class Functions:
    """Repeated layers share one function, which saves both compile time and instruction cache."""

    def __init__(self, module: Module, prefix: str) -> None:
        self.scratch_bytes, self._roots = 0, module.roots
        self._target, self._prefix, self._deduplicator = module.target, prefix, Deduplicator()
        self._by_symbol: dict[str, Any] = {}
        self._by_hash: dict[int, str] = {}
        self._stock: dict[StockFunction, StockObject] = {}

    def steps(self, function: LoopFunction) -> list[Step]:
        if len(function.stages) > 1:
            return self._row_steps(function.stages, function.nests)
        (root,), steps = function.stages, []
        reduced = self._roots[root]
        if root.extern and root.extern.name.startswith("stock"):
            steps += [self._stock_step(root, root.extern.settings["function"])] if root.extern.name == "stock" else []
        elif root.extern:
            emit_extern_kernel(code := Code(self._target, root.plain), root)
            steps.append(self._step(code))
        elif nests := function.nests:
            schedule = reduced and reduced.schedule
            for group in [nests] if len(nests) <= MAX_NESTS_A_STEP else [[nest] for nest in nests]:
                generate = partial(self._emit, group, schedule, root.plain)
                steps += self._deduplicator.steps(group, (schedule, root.plain), generate)
        leader, nodes = (reduced or root).kernel, _nodes(root)
        flops = typical(function.points) * _flops_an_element(reduced)
        if reduced and reduced.schedule and reduced.schedule.flops:
            flops = sum(typical(reduced.schedule.flops(nest)) for nest in function.nests)
        elif root.extern and root.extern.name == "stock":
            flops = root.extern.settings["function"].flops
        return [
            replace(step, nodes=nodes, kernel=leader.name if leader else "", flops=0 if number else flops)
            for number, step in enumerate(steps)
        ]

    def _stock_step(self, leader: Stage, function: StockFunction) -> Step:
        # An output that nothing reads has no stage.
        outputs = [Tensor(leader.node, *port) for port in function.ports[function.input_count :]]
        others = (x for x in self._roots if x.extern and x.extern.name == "stock_output" and x.operands == (leader,))
        for stage in (leader, *others):
            assert stage.extern and stage.buffer
            outputs[stage.extern.settings.get("number", 0)] = stage.buffer
        if function not in self._stock:
            self._stock[function] = StockObject.of(function, f"{self._prefix}stock_{len(self._stock)}", self._target)
        code, built = Code(self._target, plain=True), self._stock[function]
        built.emit_call(code, [*(each.buffer for each in leader.operands if each.buffer), *outputs])
        return replace(self._step(code), launched_tasks=built.max_tasks)

    def _row_steps(self, group: list[Stage], nests: list[Nest]) -> list[Step]:
        """One step for the nests of several roots, which share their loop over blocks."""

        def generate() -> list[Step]:
            in_blocks(code := Code(self._target, plain=False), nests)
            return [self._step(code)]

        (step,), leader = self._deduplicator.steps(nests, None, generate), group[0].kernel
        nodes = tuple(dict.fromkeys(node for root in group for node in _nodes(root)))
        blocks = math.prod(typical(block.extent) / typical(block.height) for block in nests[0].blocks)
        flops = round(blocks * sum(typical(nest.points * nest.depth) for nest in nests))
        return [replace(step, nodes=nodes, kernel=leader.name if leader else "", flops=flops)]

    def _emit(self, nests: list[Nest], schedule: Any, plain: bool) -> list[Step]:
        codes = [Code(self._target, plain)]
        for nest in nests:
            if self._target.pointer_bytes == 4 and most(nest.depth) >= 2**31 and not (schedule and schedule.flops):
                problem = f"a reduction has {most(nest.depth)} terms, and {self._target.name} counts to 2**31"
                raise invalid("tensor_too_large", "target", f"{problem}; use a 64-bit target")
            if nest.scan:
                scan(codes[-1], nest)
            elif nest.combine:
                (schedule.emit if schedule else reduction)(codes, nest)
            else:
                pointwise(codes[-1], nest)
        return list(map(self._step, codes))

    def _step(self, code: Code) -> Step:
        self.scratch_bytes = max(self.scratch_bytes, code.scratch_bytes)
        prefetched = tuple(n for n, memory in enumerate(code.buffers.values()) if memory in code.prefetched)
        return Step(self._symbol(code.function()), tuple(code.buffers), code.max_tasks, prefetched=prefetched)

    def _symbol(self, function: Any) -> str:
        digest = tvm_ffi.structural_hash(function)
        known = self._by_hash.get(digest)
        if known is None or not tvm_ffi.structural_equal(function, self._by_symbol[known]):
            known = self._by_hash[digest] = f"{self._prefix}kernel_{len(self._by_symbol)}"
            self._by_symbol[known] = function
        return known

    def compile(self) -> tuple[bytes, ...]:
        return object_code(self._by_symbol, self._target), *(each.code for each in self._stock.values())


def _flops_an_element(reduced: Stage | None) -> int:
    """One for each term of a reduction, and two if it is a product. What is fused around it does not count."""
    if reduced is None or reduced.body is None:
        return 1
    return typical(math.prod(reduced.reduce_shape)) * (1 + (reduced.body.args[1].op == "multiply"))


def _nodes(root: Stage) -> tuple[str, ...]:
    """The graph nodes that a stored stage computes, in order."""
    stages, pending = {root: None}, [root]
    while pending:
        fused = [read.data for read in pending.pop().reads if read.data.buffer is None and read.data not in stages]
        stages |= dict.fromkeys(fused)
        pending += fused
    return tuple(dict.fromkeys(stage.node for stage in reversed(stages) if stage.node))
