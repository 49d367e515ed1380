"""Partition a graph among its devices, and join the programs that they build of the parts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from opforge.graph import Call, Graph, Program, Tensor
from opforge.plugin import Device, Kernel, Registry, Target
from ops.ir.control import Control, has_control
from ops.ir.module import Module
from ops.passes.placement.jumps import renamed, steps_of
from ops.passes.placement.parts import Part, cpu_of, parts_around_control, parts_of, producers, variables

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
    # Of the parts that are a branch or a loop, by their positions.
    bodies: dict[int, list["Partition"]] = field(default_factory=dict)

    def every_part(self) -> Iterator[Part]:
        """Those that a device builds, in the bodies too."""
        for at, part in enumerate(self.parts):
            yield from (each for body in self.bodies[at] for each in body.every_part()) if at in self.bodies else [part]


def partition_graph(registry: Registry, whole: Graph, kernels: Mapping[Call, Kernel], target: Target) -> Partition:
    device = registry.devices[target.device]
    if isinstance(device, Device) and not has_control(whole):
        module = Module(whole, whole, kernels, target) if device.takes_modules else None
        return Partition(whole, whole, kernels, [Part(False, whole, module)], {})
    graph, kernels = _with_plain_results(whole, kernels)
    if has_control(graph):
        parts = parts_around_control(graph)
    else:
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
    bodies = {}
    for at, part in enumerate(parts):
        if isinstance(control := next(iter(part.graph.calls), None), Control):
            bodies[at] = [partition_graph(registry, body, kernels, target) for body in control.bodies]
        elif not part.on_device:
            parts[at] = replace(part, module=Module(part.graph, part.graph, kernels, cpu_of(registry, target)))
        elif device.takes_modules and not isinstance(device, Device):
            kept = (tensor for tensor in producers(part.graph.calls) if last_reader.get(tensor, 0) > at)
            own = replace(part.graph, outputs=tuple(dict.fromkeys((*part.graph.outputs, *kept))))
            parts[at] = replace(part, module=Module(part.graph, own, kernels, target, device.max_buffers))
    return Partition(whole, graph, kernels, parts, copied, bodies)


def build_program(registry: Registry, partition: Partition, target: Target, prefix: str) -> Program:
    device, kernels, parts = registry.devices[target.device], partition.kernels, partition.parts
    if isinstance(device, Device) and not partition.bodies:
        program = device.build(parts[0].module or parts[0].graph, kernels, target, prefix)
    else:
        own = [part.module or part.graph for part in parts if part.on_device]
        built = iter(() if isinstance(device, Device) or not own else device.build(own, kernels, target, prefix))
        programs = [
            next(built) if part.on_device else _on_cpu(registry, partition, at, target, f"{prefix}cpu{at}_")
            for at, part in enumerate(parts)
        ]
        program = _joined(partition, programs)
    return replace(program, scratch_bytes=max(program.scratch_bytes, MIN_SCRATCH_BYTES))


def _on_cpu(registry: Registry, partition: Partition, at: int, target: Target, prefix: str) -> Program:
    cpu, part = registry.devices["cpu"], partition.parts[at]
    assert isinstance(cpu, Device)
    if at not in partition.bodies:
        return cpu.build(part.module, partition.kernels, cpu_of(registry, target), prefix)
    bodies = [build_program(registry, body, target, f"{prefix}{n}_") for n, body in enumerate(partition.bodies[at])]
    (control,) = part.graph.calls
    assert isinstance(control, Control)
    objects, scratch = tuple(code for body in bodies for code in body.objects), max(b.scratch_bytes for b in bodies)
    return Program(objects, tuple(steps_of(control, bodies)), part.graph.inputs, part.graph.outputs, scratch)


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
        steps=tuple(each for program in programs for each in renamed(program.steps, names)),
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

    calls = {call: stripped(call) for call in graph.calls}
    chosen = {calls.get(call, call): kernel for call, kernel in kernels.items()}
    return Graph(graph.inputs, tuple(calls.values()), tuple(plain.get(each, each) for each in graph.results)), chosen
