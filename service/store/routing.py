"""Which workers suit a job. A job goes to those that suit it best, among the ones that are taking jobs."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

from opforge.specs import is_library
from opforge.targets import Ability

# `time` is for `profile` and `tune`, which an emulator cannot serve. `check` is a pre-check, which builds nothing.
Need = Literal["build", "verify", "time", "check"]


class Fit(IntEnum):
    MAY_NOT_TAKE = 0
    # It takes the job only if no worker can build it, and fails it with the reason.
    CANNOT_BUILD = 1
    ONLY_BUILDS = 2
    FULL = 3


def needs_of(request: Mapping[str, Any]) -> dict[str, str]:
    """A job's `target` and `need`. An export has no target."""
    if request.get("to") == "check":
        return {"target": "", "need": "check"}
    target = request.get("target", "") if is_library(request.get("to")) else ""
    is_timed = request.get("profile") or request.get("tune")
    return {"target": target, "need": "time" if is_timed else "build" if request.get("verify") is False else "verify"}


@dataclass(frozen=True)
class Skills:
    """Of one worker."""

    plugins: Set[str] = frozenset()
    targets: Mapping[str, Ability] = field(default_factory=dict)
    # Its builds could read the admin token.
    admin_jobs_only: bool = False
    # Its sandbox is complete.
    runs_code: bool = False

    def may_take(self, plugins: str, by_admin: bool) -> bool:
        return self.plugins >= set(plugins.split()) and (by_admin or not self.admin_jobs_only)

    def fit(self, target: str, need: Need, plugins: str = "", by_admin: bool = True, may_run_code: bool = False) -> Fit:
        if not self.may_take(plugins, by_admin):
            return Fit.MAY_NOT_TAKE
        parts = [self._ability(name) for name in target.split("+") if name]
        if not all(part.builds for part in parts) or (may_run_code and not self.runs_code):
            return Fit.CANNOT_BUILD
        # An emulated CPU cannot reach a device beside it.
        ways = ("native", "emulated") if need == "verify" and len(parts) == 1 else ("native",)
        return Fit.FULL if need == "build" or all(part.runs in ways for part in parts) else Fit.ONLY_BUILDS

    def _ability(self, name: str) -> Ability:
        """A target that is not listed, such as `cuda-sm86`, goes by the best of its family."""
        if name in self.targets:
            return self.targets[name]
        family = (each for other, each in self.targets.items() if other.partition("-")[0] == name.partition("-")[0])
        return max(family, key=lambda each: (each.builds, bool(each.runs)), default=Ability(builds=False))
