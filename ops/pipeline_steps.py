"""Read a step's keys and settings from its function."""

import inspect
from collections.abc import Callable
from typing import Any

from opforge.plugin import Registry
from opforge.steps import PipelineStep


def _parameters(function: Callable[..., Any], are_settings: bool) -> list[inspect.Parameter]:
    every = inspect.signature(function, eval_str=True).parameters.values()
    return [each for each in every if (each.kind == each.KEYWORD_ONLY) == are_settings]


def settings_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return _parameters(function, are_settings=True)


def reads_of(step: PipelineStep) -> dict[str, bool]:
    """Whether each key is required."""
    own = _parameters(step.function, are_settings=False)[(step.kind == "model") + step.remembers :]
    return {each.name: each.default is each.empty for each in own}


def describe_steps(registry: Registry) -> list[dict[str, Any]]:
    steps = [_entry(each, kind=each.kind, reads=list(reads_of(each))) for each in registry.steps.values()]
    transforms = [_entry(each, kind=each.part, step=each.step or None) for each in registry.transforms.values()]
    return [*sorted(steps, key=lambda each: each["name"]), *sorted(transforms, key=lambda each: each["name"])]


def _entry(entry: Any, **own: Any) -> dict[str, Any]:
    summary, settings = " ".join((entry.function.__doc__ or "").split()), settings_of(entry.function)
    return {
        "name": entry.name,
        **own,
        "writes": entry.writes,
        "settings": [s.name for s in settings],
        "summary": summary,
    }
