"""Gather the installed plugins into one registry, and find which of its targets this machine runs."""

import platform
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from itertools import chain
from pathlib import Path

from opforge.plugin import Registry, Target

PLUGIN_GROUP = "opforge.plugins"


@cache
def load_registry() -> Registry:
    registry = Registry()
    for entry in sorted(entry_points(group=PLUGIN_GROUP), key=lambda entry: entry.name):
        registry.include(entry.load())
    return registry


def plugins_for_pipelines(is_used: Callable[[object], bool] = bool) -> list[str]:
    """Those that bring a step, a transform or a format that is used."""
    plugins = {entry.name: entry.load() for entry in entry_points(group=PLUGIN_GROUP)}
    brought = {
        name: chain(own.steps.values(), own.transforms.values(), own.formats.values()) for name, own in plugins.items()
    }
    return sorted(name for name, entries in brought.items() if any(map(is_used, entries)))


@cache
def _cpu_facts() -> dict[str, str]:
    """Of the first core."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _cpu_flags() -> set[str]:
    return {flag for name in ("flags", "Features") for flag in _cpu_facts().get(name, "").split()}


def cpu_name() -> str:
    """With its numbers, since a cloud gives several generations one name, and Arm gives none."""
    names = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    return ", ".join(
        f"{name} {_cpu_facts()[name]}".removeprefix("model name ") for name in names if name in _cpu_facts()
    )


def why_not_runnable(target: Target) -> str | None:
    """Why this machine cannot run a target's code, if it cannot."""
    if target.machine != platform.machine():
        return f"the worker is {platform.machine()} and cannot run {target.name} code"
    missing = target.cpu_flags - _cpu_flags()
    return f"the worker's CPU lacks {', '.join(sorted(missing))}" if missing else target.why_no_device()


def host_target(registry: Registry) -> str:
    """The richest CPU target that this machine runs."""
    proven = (target for target in registry.devices["cpu"].targets if target.has_met_hardware and not target.variants)
    runnable = [target for target in proven if why_not_runnable(target) is None]
    if not runnable:
        raise RuntimeError("this machine runs none of the targets; name one in OPFORGE_HOST_TARGET")
    return max(runnable, key=lambda target: len(target.cpu_flags)).name
