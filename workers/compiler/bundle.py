"""The road from a graph to a bundle: pick kernels, generate code, plan memory, link, verify and zip."""

import logging
import shutil
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from opforge.graph import Graph, Tensor
from opforge.manifest import FusedStep, Manifest, Port, Verification
from opforge.plugin import Registry
from opforge.specs import BuildOptions
from ops.calls import choose_kernel
from workers.compiler import opforge_bundle
from workers.compiler.arena import plan_arena
from workers.compiler.linker import link
from workers.compiler.oracles import Case
from workers.compiler.sources import write_sources
from workers.compiler.toolchain import toolchain
from workers.compiler.verification import verify

# Larger files are mostly weights, which are slow to compress and hardly shrink.
MAX_COMPRESSED_BYTES = 4 * 2**20

log = logging.getLogger(__name__)


def make_bundle(
    graph: Graph, cases: Iterable[Case], options: BuildOptions, registry: Registry, scratch: Path, zig_cache: Path
) -> Manifest:
    """Write the bundle of a canonical request to the folder `bundle` in the scratch folder."""
    name, target = options.name, registry.targets[options.target]
    assert name is not None
    work, folder = scratch / "work", scratch / "bundle"
    work.mkdir()
    folder.mkdir()

    choices = {call: choose_kernel(registry, call, target, options.kernels == "reference") for call in graph.calls}
    kernels = {call: kernel for call, (kernel, _) in choices.items()}
    counts = Counter(kernel.name for kernel in kernels.values())
    log.info("kernels: %s", ", ".join(f"{kernel} ({count})" for kernel, count in counts.most_common()) or "none")
    program = registry.devices[target.device].build(graph, kernels, target, f"{name}_")
    arena = plan_arena(program)
    log.info("generated code for %s: %d steps, %d bytes of arena", target.name, len(program.steps), arena.size)
    write_sources(program, arena, name, target, work, folder)
    link(program.object_code, name, target, work, folder, zig_cache)
    shutil.copyfile(opforge_bundle.__file__, folder / "opforge_bundle.py")
    log.info("linked lib%s.so and lib%s.a", name, name)

    manifest = Manifest(
        name=name,
        abi_version=1,
        library=f"lib{name}.so",
        static_library=f"lib{name}.a",
        header=f"{name}.h",
        target=target.name,
        arena_bytes=arena.size,
        scratch_bytes_per_thread=program.scratch_bytes,
        inputs=_ports(program.inputs),
        outputs=_ports(program.outputs),
        verification=Verification(status="not_run"),
        kernels=[choice for _, choice in choices.values()],
        steps=[FusedStep(symbol=step.symbol, nodes=list(step.nodes)) for step in program.steps],
        request=options.model_dump(mode="json", exclude_none=True),
        toolchain=toolchain(),
    )
    write_manifest(manifest, folder)
    manifest.verification = verdict = verify(folder, target, cases, options.verify)
    log.info("verification %s: %s", verdict.status, verdict.reason or f"against {verdict.oracle}")
    write_manifest(manifest, folder)
    return manifest


def _ports(tensors: Sequence[Tensor]) -> list[Port]:
    return [
        Port(name=tensor.name, shape=list(tensor.shape), dtype=tensor.dtype, bounded=bool(tensor.real_shape) or None)
        for tensor in tensors
    ]


def write_manifest(manifest: Manifest, folder: Path) -> None:
    (folder / "manifest.json").write_bytes(manifest.model_dump_json(indent=2, exclude_none=True).encode() + b"\n")


def write_zip(folder: Path, path: Path) -> None:
    """With fixed dates and modes, so that equal bundles are equal bytes."""
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(folder.iterdir()):
            entry = zipfile.ZipInfo(file.name)
            entry.external_attr, entry.file_size = 0o100644 << 16, file.stat().st_size
            entry.compress_type = (
                zipfile.ZIP_DEFLATED if entry.file_size <= MAX_COMPRESSED_BYTES else zipfile.ZIP_STORED
            )
            with file.open("rb") as source, archive.open(entry, "w") as member:
                shutil.copyfileobj(source, member)
