"""The last passes: write a program's sources and its manifest, and link them."""

import logging
import shutil
from collections.abc import Sequence

from opforge import loader
from opforge.graph import Tensor
from opforge.manifest import DynamicDim, FusedStep, Port, Profile, State
from ops.ir.dimensions import is_static, most
from ops.ir.sizes import Dimension
from ops.library.stock import STOCK
from ops.paging import release_memory
from workers.compiler import build_configs, linker, sources, tvm_entry
from workers.compiler.compilation import Compilation, Source
from workers.compiler.profiling import Profiler
from workers.compiler.state import KeptTensor
from workers.compiler.systems import SYSTEMS
from workers.compiler.zig import TEMPLATES
from workers.graph.model import Model
from workers.manifests import new_manifest, write_manifest
from workers.timing import stage

log = logging.getLogger(__name__)


def write_sources(c: Compilation) -> None:
    """All that linking needs goes to the scratch folder, so the graph and its weights can be freed first."""
    name, target, program = c.name, c.library_target, c.variants[0].program
    arenas = [(each.program, each.arena) for each in c.variants if each.arena]
    (c.scratch / "work").mkdir()
    c.folder.mkdir(exist_ok=True)
    weights = sources.write_sources(
        c.variants, c.ranges, name, target, c.scratch / "work", c.folder, c.options.weights, c.state
    )
    first_tasks = (step for region in program.regions for task in region.tasks[:1] for step in task)
    given = c.ranges.given
    asked = c.source.dims[: len(given)] if isinstance(c.source, Model) else given
    inputs, outputs = (_ports(side, c.source, given) for side in sources.given_ports(program, c.state))
    c.manifest = new_manifest(
        c.options,
        abi_version=1,
        **SYSTEMS[target.system].files(name),
        header=f"{name}.h",
        weights=weights and weights.name,
        weights_bytes=weights and weights.bytes,
        target=target.name,
        variants=[each.target.name for each in c.variants] if target.variants else None,
        flushes_denormals=target.flushes_denormals or None,
        flops=sum(step.flops for step in program.all_steps),
        arena_bytes=max(sources.arena_bytes(*each) for each in arenas),
        scratch_bytes_per_thread=max(each.scratch_bytes + sources.local_bytes(each, arena) for each, arena in arenas),
        dims=[DynamicDim(name=each.name, min=each.min, max=each.max, step=each.step) for each in asked] or None,
        inputs=inputs,
        outputs=outputs,
        state=[_state(each, given) for each in c.state] or None,
        state_bytes=sum(each.nbytes for each in c.state) or None,
        kernels=list(c.choices.values()),
        steps=[FusedStep(symbol=step.symbol, nodes=list(step.nodes)) for step in first_tasks],
        profile=_profile(c) if c.options.profile else None,
        tuning=c.tuning,
    )
    if c.options.to == "tvm":
        tvm_entry.write_ports(c.manifest, program, c.scratch / "work")
    build_configs.write_configs(c.manifest, target, bool(program.drivers), c.folder)
    c.drop_ir()


def _profile(c: Compilation) -> Profile | None:
    profiler, program = Profiler(c.name, c.library_target, c.scratch, c.zig_cache, c.ranges), c.variants[0].program
    has_own_loops = any(each.op == STOCK.name for each in c.choices.values())
    return profiler.profile_apart(program) if has_own_loops else profiler.profile(program)


@stage("link")
def link(c: Compilation) -> None:
    assert c.manifest is not None
    # The archiver maps all the weights again.
    release_memory()
    linker.link(c.name, c.library_target, c.scratch / "work", c.folder, c.zig_cache)
    log.info("linked %s and %s", c.manifest.library, c.manifest.static_library)
    shutil.copyfile(loader.__file__, c.folder / "opforge_bundle.py")
    for other in SYSTEMS[c.target.system].loaders:
        shutil.copyfile(TEMPLATES / other, c.folder / other)
    # The loader reads it.
    write_manifest(c.manifest, c.folder)


def _state(kept: KeptTensor, dims: Sequence[Dimension]) -> State:
    tensor, names = kept.before, {each.size: each.name for each in dims if not is_static(each.size)}
    return State(
        name=tensor.name,
        output=kept.pair.output,
        shape=list(map(most, tensor.shape)),
        axes=list(map(names.get, tensor.shape)) if dims else None,
        dtype=tensor.dtype,
        grows=kept.grows,
        in_place=kept.in_place or None,
    )


def _ports(tensors: Sequence[Tensor], source: Source, dims: Sequence[Dimension]) -> list[Port]:
    names = {each.size: each.name for each in dims if not is_static(each.size)}
    ports = [
        Port(
            name=each.name,
            shape=list(map(most, each.shape)),
            axes=list(map(names.get, each.shape)) if dims else None,
            dtype=each.dtype,
            bounded=not all(is_static(size) or size in names for size in each.shape) or None,
        )
        for each in tensors
    ]
    stated = source.tensors | source.inputs if isinstance(source, Model) else {}
    for port in (port for port in ports if port.name in stated):
        port.scale, port.zero_point = stated[port.name].scale, stated[port.name].zero_point
        # The model may leave a dimension only one size.
        if dims and isinstance(source, Model) and port.name in source.inputs:
            port.axes = [size if isinstance(size, str) else None for size in source.inputs[port.name].named_shape]
    return ports
