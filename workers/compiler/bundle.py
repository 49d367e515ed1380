"""The road from a graph to a bundle: pick kernels, generate code, plan memory, and link."""

import logging
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from opforge import loader
from opforge.errors import invalid
from opforge.graph import Call, Graph, Program, Tensor
from opforge.manifest import FusedStep, Manifest, Port
from opforge.plugin import Kernel, Registry
from opforge.specs import BuildOptions
from ops.passes.memory_planning import plan_arena
from ops.passes.placement import build_program, choose_kernels
from workers.artifacts import Artifact
from workers.compiler.linker import link
from workers.compiler.profiling import Profiler
from workers.compiler.sources import write_sources
from workers.compiler.systems import SYSTEMS
from workers.compiler.tuning import Tuner
from workers.compiler.zig import TEMPLATES
from workers.manifests import new_manifest, write_manifest
from workers.sandbox.scratch import Scratch
from workers.verification.abilities import ability
from workers.verification.libraries import emulator_of, guarded_library

log = logging.getLogger(__name__)


def write_bundle_sources(
    graph: Graph, options: BuildOptions, registry: Registry, scratch: Path, zig_cache: Path
) -> Manifest:
    """All that `link_bundle` needs goes to the scratch folder, so the graph and its weights can be freed first."""
    name, target = options.name, registry.target(options.target)
    assert name is not None
    work, folder = scratch / "work", scratch / "bundle"
    work.mkdir()
    folder.mkdir()

    choices = choose_kernels(registry, graph, target, options)
    kernels = {call: kernel for call, (kernel, _) in choices.items()}
    if (options.profile or options.tune) and (able := ability(target)).runs != "native":
        reason = able.reason or f"the worker only emulates {target.name}, and an emulator's timings mean nothing"
        raise invalid("not_runnable", "tune" if options.tune else "profile", f"{reason}; leave this key out")

    def build(kernels: Mapping[Call, Kernel]) -> Program:
        return build_program(registry, graph, kernels, target, f"{name}_")

    profiler, tuning = Profiler(name, target, scratch, zig_cache), None
    if options.tune:
        tuner = Tuner(registry, profiler, build, Scratch(scratch).read_winners())
        kernels, tuning = tuner.tune({call: choice for call, (_, choice) in choices.items()}, options.tune)
        Scratch(scratch).write_winners(tuner.winners)
    counts = Counter(kernel.name for kernel in kernels.values())
    log.info("kernels: %s", ", ".join(f"{kernel} ({count})" for kernel, count in counts.most_common()) or "none")
    program = build(kernels)
    arena = plan_arena(program)
    log.info("generated code for %s: %d steps, %d bytes of arena", target.name, len(program.steps), arena.size)
    write_sources(program, arena, name, target, work, folder)
    return new_manifest(
        options,
        abi_version=1,
        **SYSTEMS[target.system].files(name),
        header=f"{name}.h",
        target=target.name,
        flushes_denormals=target.flushes_denormals or None,
        flops=sum(step.flops for step in program.all_steps),
        arena_bytes=arena.size,
        scratch_bytes_per_thread=program.scratch_bytes + arena.local_size,
        inputs=_ports(program.inputs),
        outputs=_ports(program.outputs),
        kernels=[choice for _, choice in choices.values()],
        steps=[
            FusedStep(symbol=step.symbol, nodes=list(step.nodes))
            for region in program.regions
            for step in region.tasks[0]
        ],
        profile=profiler.profile(program) if options.profile else None,
        tuning=tuning,
    )


def link_bundle(manifest: Manifest, registry: Registry, scratch: Path, zig_cache: Path) -> Artifact:
    """Finish the folder `bundle` in the scratch folder."""
    assert manifest.target is not None
    target, folder = registry.target(manifest.target), scratch / "bundle"
    link(manifest.name, target, scratch / "work", folder, zig_cache)
    log.info("linked %s and %s", manifest.library, manifest.static_library)
    shutil.copyfile(loader.__file__, folder / "opforge_bundle.py")
    for other in SYSTEMS[target.system].loaders:
        shutil.copyfile(TEMPLATES / other, folder / other)
    # The loader reads it.
    write_manifest(manifest, folder)
    return Artifact(manifest, partial(guarded_library, folder, manifest, target, zig_cache), emulator_of(target))


def _ports(tensors: Sequence[Tensor]) -> list[Port]:
    return [
        Port(name=tensor.name, shape=list(tensor.shape), dtype=tensor.dtype, bounded=bool(tensor.real_shape) or None)
        for tensor in tensors
    ]
