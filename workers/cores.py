"""How many cores this process may keep busy. A bundle counts them alike, in `cgroups.h`."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def available_cores() -> int:
    """The fork server asks first, since its confined children cannot read the quotas."""
    return within_cgroups(len(os.sched_getaffinity(0)), Path("/proc/self"))


def within_cgroups(cores: int, process: Path) -> int:
    with suppress(OSError):
        for folder in _groups(process):
            for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                with suppress(OSError, ValueError):
                    quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                    cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _groups(process: Path) -> Iterator[Path]:
    """The folders of the process's groups for the CPU, and of those above them."""
    mounts = [line.split(" ") for line in _lines(process / "mountinfo")]
    for _, controllers, group in (line.split(":", 2) for line in _lines(process / "cgroup")):
        for _, _, _, root, mount, *_, kind, _, options in mounts:
            is_v1 = kind == "cgroup" and "cpu" in options.split(",") and "cpu" in controllers.split(",")
            if (is_v1 or (kind == "cgroup2" and not controllers)) and Path(group).is_relative_to(_unescaped(root)):
                below = Path(group).relative_to(_unescaped(root))
                yield from (_unescaped(mount) / each for each in (below, *below.parents))


def _lines(path: Path) -> list[str]:
    return list(map(os.fsdecode, path.read_bytes().splitlines()))


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path))
