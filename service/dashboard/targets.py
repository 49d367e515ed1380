"""The targets, grouped by what the live workers can do with them."""

from dataclasses import dataclass
from typing import Any

from service.api.catalogue import target_views
from service.api.context import Service

# Each group's title and tone.
GROUPS = {
    "native": ("Verified natively", "good"),
    "emulated": ("Verified in an emulator", "info"),
    "builds": ("Built, but not verified", "warn"),
    "none": ("No worker builds these", "plain"),
}


@dataclass(frozen=True)
class TargetGroup:
    title: str
    tone: str
    targets: list[dict[str, Any]]

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(target["reason"] for target in self.targets if target["reason"]))


def _group_of(target: dict[str, Any]) -> str:
    return target["runs"] or ("builds" if target["workers"]["build"] else "none")


def target_groups(service: Service) -> list[TargetGroup]:
    views = target_views(service)
    groups = (TargetGroup(*GROUPS[key], [each for each in views if _group_of(each) == key]) for key in GROUPS)
    return [group for group in groups if group.targets]


def names_in(groups: list[TargetGroup]) -> list[str]:
    return [target["name"] for group in groups for target in group.targets]
