"""Each build links with a copy of the Zig cache. The lasting one is written only by our own build of a fixed op."""

import logging
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from opforge.plugin import Registry
from opforge.specs import Limits, OpInput, OpSpec
from ops.requests import canonical_op_spec
from workers.build import Builder
from workers.toolchain import toolchain_hash
from workers.verification.libraries import emulator_of
from workers.verification.qemu import runner

log = logging.getLogger(__name__)


def lend_cache(builder: Builder, store: Path, target: str, folder: Path) -> None:
    """Point the builder at a cache in `folder` that is warm for this target."""
    builder.zig_cache = folder / "zig-cache"
    cpu_target = _cpu_target_like(target, builder.registry)
    if not cpu_target:
        return
    lasting = store / toolchain_hash()[:16] / cpu_target
    if not lasting.exists():
        _fill(lasting, builder, cpu_target)
    shutil.copytree(lasting, builder.zig_cache, copy_function=shutil.copy)


def _cpu_target_like(name: str, registry: Registry) -> str | None:
    """Another device may not build our op, but links with the same C library."""
    target = registry.targets.get(name.partition("+")[0])
    if target is None or target.device == "cpu":
        return target.name if target else None
    alike = [each for each in registry.devices["cpu"].targets if each.zig_triple == target.zig_triple]
    return max(alike, key=lambda each: each.cpu_flags == target.cpu_flags).name if alike else None


def _fill(lasting: Path, builder: Builder, target: str) -> None:
    """It appears whole and never changes, so workers share it with no lock."""
    log.info("preparing the linker for %s, once", target)
    lasting.parent.mkdir(parents=True, exist_ok=True)
    spec = OpSpec(op="exp", inputs=[OpInput(shape=[100])], target=target, verify=False)
    spec = canonical_op_spec(spec, builder.registry, target)
    with tempfile.TemporaryDirectory(dir=lasting.parent) as name:
        cache = Path(name, "cache")
        Builder(cache, Limits(), builder.registry).compile(spec, Path(name))
        if (cpu := builder.registry.target(target)).system == "linux" and emulator_of(cpu):
            runner(cpu, cache)
        with suppress(OSError):  # Another worker was first.
            cache.rename(lasting)
