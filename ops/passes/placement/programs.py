"""Partition a graph among its devices, and join the programs that they build of the parts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from opforge.graph import Call, Graph, ParallelRegion, Program, Step, Tensor
from opforge.plugin import Device, Kernel, Registry, Target
from ops.ir.module import Module
from ops.passes.placement.parts import Part, cpu_of, parts_of, producers, variables

# A step's error code is at the start of its scratch space, which is counted in cache lines.
MIN_SCRATCH_BYTES = 64


@dataclass(frozen=True)
class Partition:
    """`graph` is `whole` as its parts see it. The last part copies the results in `copied`, by their positions."""

    whole: Graph
    graph: Graph
    kernels: Mapping[Call, Kernel]
    parts: list[Part]
    copied: dict[int, Tensor]


def partition_graph(registry: Registry, whole: Graph, kernels: Mapping[Call, Kernel], target: Target) -> Partition:
    device = registry.devices[target.device]
    if isinstance(device, Device):
        module = Module(whole, whole, kernels, target) if device.takes_modules else None
        return Partition(whole, whole, kernels, [Part(False, whole, module)], {})
    graph, kernels = _with_plain_results(whole, kernels)
    parts = parts_of(graph, {call for call in graph.calls if kernels[call].device == device.name})
    # A result is computed in its place, unless it is an input, a constant, or given twice. The CPU copies those.
    unclaimed, copied = producers(graph.calls), dict[int, Tensor]()
    for position, tensor in enumerate(graph.outputs):
        if unclaimed.pop(tensor, None) is None:
            copied[position] = tensor
    if copied:
        sources = tuple(dict.fromkeys(tensor for tensor in copied.values() if tensor.value is None))
        parts.append(Part(False, Graph(sources, (), tuple(copied.values()))))
    last_reader = {t: at for at, part in enumerate(parts) if part.on_device for t in variables(part.graph.calls)}
    for at, part in enumerate(parts):
        if not part.on_device:
            parts[at] = replace(part, module=Module(part.graph, part.graph, kernels, cpu_of(registry, target)))
        elif device.takes_modules:
            kept = (tensor for tensor in producers(part.graph.calls) if last_reader.get(tensor, 0) > at)
            own = replace(part.graph, outputs=tuple(dict.fromkeys((*part.graph.outputs, *kept))))
            parts[at] = replace(part, module=Module(part.graph, own, kernels, target, device.max_buffers))
    return Partition(whole, graph, kernels, parts, copied)


def build_program(registry: Registry, partition: Partition, target: Target, prefix: str) -> Program:
    device, kernels, parts = registry.devices[target.device], partition.kernels, partition.parts
    if isinstance(device, Device):
        program = device.build(parts[0].module or parts[0].graph, kernels, target, prefix)
    else:
        cpu, cpu_target = registry.devices["cpu"], cpu_of(registry, target)
        assert isinstance(cpu, Device)
        own = [part.module or part.graph for part in parts if part.on_device]
        built = iter(device.build(own, kernels, target, prefix) if own else ())
        programs = [
            next(built) if part.on_device else cpu.build(part.module, kernels, cpu_target, f"{prefix}cpu{number}_")
            for number, part in enumerate(parts)
        ]
        program = _joined(partition, programs)
    return replace(program, scratch_bytes=max(program.scratch_bytes, MIN_SCRATCH_BYTES))


def _joined(partition: Partition, programs: list[Program]) -> Program:
    whole, graph, parts, copied = partition.whole, partition.graph, partition.parts, partition.copied
    results, names = list(graph.outputs), dict[Tensor, Tensor]()
    if copied:
        results = [dict(zip(copied, programs[-1].outputs, strict=True)).get(at, t) for at, t in enumerate(results)]
    for part, program in zip(parts[: len(parts) - bool(copied)], programs, strict=False):
        names |= zip(program.outputs, part.graph.outputs, strict=True)
    real_shapes = iter(results[len(whole.outputs) :])
    outputs = tuple(
        Tensor(each.name, each.shape, each.dtype, real_shape=each.real_shape and next(real_shapes))
        for each in whole.outputs
    )
    final = dict(zip(results, outputs, strict=False))
    names = final | {buffer: final.get(tensor, tensor) for buffer, tensor in names.items()}
    return Program(
        objects=tuple(dict.fromkeys(code for program in programs for code in program.objects)),
        steps=tuple(_renamed(each, names) for program in programs for each in program.steps),
        inputs=graph.inputs,
        outputs=outputs,
        scratch_bytes=max(program.scratch_bytes for program in programs),
        drivers=tuple({driver.name: driver for program in programs for driver in program.drivers}.values()),
    )


def _with_plain_results(graph: Graph, kernels: Mapping[Call, Kernel]) -> tuple[Graph, dict[Call, Kernel]]:
    """With real shapes as outputs like any other, since another part than their tensor's may compute them."""
    plain = {tensor: replace(tensor, real_shape=None) for tensor in graph.outputs if tensor.real_shape}

    def stripped(call: Call) -> Call:
        if plain.keys().isdisjoint((*call.inputs, *call.outputs)):
            return call
        inputs = tuple(each and plain.get(each, each) for each in call.inputs)
        return replace(call, inputs=inputs, outputs=tuple(plain.get(each, each) for each in call.outputs))

    chosen = {stripped(call): kernels[call] for call in graph.calls}
    return Graph(graph.inputs, tuple(chosen), tuple(plain.get(each, each) for each in graph.results)), chosen


def _renamed(work: Step | ParallelRegion, names: Mapping[Tensor, Tensor]) -> Step | ParallelRegion:
    def step(each: Step) -> Step:
        return replace(each, buffers=tuple(names.get(buffer, buffer) for buffer in each.buffers))

    return (
        ParallelRegion(tuple(tuple(map(step, task)) for task in work.tasks))
        if isinstance(work, ParallelRegion)
        else step(work)
    )
