"""The CPU device."""

from collections.abc import Mapping
from dataclasses import replace

from opforge.graph import Call, ParallelRegion, Program, Step
from opforge.plugin import Device, Kernel, Target
from ops.backends.cpu.steps import Functions
from ops.backends.cpu.targets import TARGETS
from ops.ir.dimensions import typical
from ops.ir.module import Module
from ops.registry import registry


def build(module: Module, kernels: Mapping[Call, Kernel], target: Target, prefix: str) -> Program:
    functions, steps = Functions(module, prefix), list[Step | ParallelRegion]()
    for position, region in enumerate(module.regions):
        repeats = module.repeats.get(position)
        tasks = tuple(tuple(step for function in task for step in functions.steps(function)) for task in region)
        if repeats is not None:
            tasks = (tuple(replace(step, flops=step.flops * typical(repeats)) for step in tasks[0]),)
        work = ParallelRegion(tasks, repeats)
        steps += [work] if work.is_parallel else tasks[0]
    buffers = tuple(stage.buffer for stage in module.outputs[: len(module.graph.outputs)] if stage.buffer)
    return Program(functions.compile(), tuple(steps), module.graph.inputs, buffers, functions.scratch_bytes)


registry.add(Device("cpu", TARGETS, build, takes_modules=True))
