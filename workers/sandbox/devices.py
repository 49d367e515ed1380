"""Look for devices as a build would, since a driver that works outside the sandbox may not work inside."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opforge.plugin import Accelerator, Registry, Target
from workers.processes import fork
from workers.sandbox.confinement import Confinement


def probe_devices(
    registry: Registry, accelerator: Accelerator, targets: Sequence[Target], confinement: Confinement
) -> None:
    """The registry's targets then give what a confined process found, and ask no driver again."""
    reasons = _ask_confined(accelerator, targets, confinement)
    for target in targets:
        reason = reasons.get(target.name, f"the worker's {accelerator.name} driver fails in the sandbox")
        registry.targets[target.name] = replace(target, why_no_device=lambda reason=reason: reason)  # type: ignore[misc]


def _ask_confined(
    accelerator: Accelerator, targets: Sequence[Target], confinement: Confinement
) -> dict[str, str | None]:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")

        def ask() -> None:
            enter_folder(Path(folder))
            confinement.enter(Path(folder), accelerator.access)
            answer.write_text(json.dumps({each.name: each.why_no_device() for each in targets}))

        return {} if os.waitpid(fork(ask), 0)[1] else json.loads(answer.read_text())


def enter_folder(folder: Path) -> None:
    """Drivers and compilers keep their caches where these point."""
    os.chdir(folder)
    tempfile.tempdir = os.environ["TMPDIR"] = os.environ["HOME"] = str(folder)
