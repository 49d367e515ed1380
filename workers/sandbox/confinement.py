"""What the kernel denies a build. It takes no privilege, so it works in a plain container too."""

import os
import resource
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import landlockpy
import seccompy
from landlockpy import AccessFS, RestrictFlag, Ruleset, Scope

from opforge.plugin import Access
from workers.sandbox.readable import outside, readable_paths
from workers.sandbox.syscalls import build_filter
from workers.sandbox.usage import Allowance

# Landlock's versions. The first forbids all moves between folders, which the linker makes.
ALLOWS_MOVES, SCOPES_SIGNALS = 2, 6
READ = AccessFS.READ_FILE | AccessFS.EXECUTE
WRITE = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
# Plain files and folders only: no links, pipes, sockets or devices.
MAKE = AccessFS.MAKE_REG | AccessFS.MAKE_DIR | AccessFS.REMOVE_FILE | AccessFS.REMOVE_DIR | AccessFS.REFER
OWN_PROCESS = ("maps", "stat", "statm", "status")
# Address space that is reserved and never used, such as threads' stacks.
UNTOUCHED_BYTES = 2**32


class Confinement:
    """Made in the fork server, and entered by each child."""

    def __init__(self, data_folder: Path, allowance: Allowance) -> None:
        self._allowance, self._readable = allowance, readable_paths(data_folder)
        self._data_folder, self._landlock, self._has_seccomp = data_folder, 0, False
        # A container's own filter may refuse the question.
        with suppress(OSError):
            self._landlock = landlockpy.abi_version()
        with suppress(OSError):
            self._has_seccomp = seccompy.supported()
        self._filter = build_filter(None) if self._has_seccomp and self._landlock >= SCOPES_SIGNALS else None
        if self._filter:
            _ = self._filter.program  # Compiled once, for every child.

    @property
    def hides_files(self) -> bool:
        return self._landlock >= ALLOWS_MOVES

    def missing_protections(self) -> list[str]:
        missing = []
        if not self.hides_files:
            missing.append(
                "builds can read and write all that the worker can, its data folder and environment included; "
                "use Linux 5.19 or later with Landlock enabled, and Docker 23 or later"
            )
        if not self._has_seccomp:
            missing.append(
                "builds can open sockets, change files' modes, and leave processes behind that escape their limits; "
                "use a kernel with seccomp filters"
            )
        return missing

    def enter(self, scratch: Path, access: Access) -> None:
        """For good, with all that this process starts."""
        os.environ.update(access.environment)
        device_files = _matching(access.device_files)
        self._limit_resources()
        if self.hides_files:
            self._limit_paths(scratch, outside(_matching(access.readable), self._data_folder), device_files)
        if self._has_seccomp:
            own_pid = None if self._landlock >= SCOPES_SIGNALS else os.getpid()
            (build_filter(own_pid, has_device=True) if device_files else self._filter or build_filter(own_pid)).load()

    def _limit_resources(self) -> None:
        """The monitor holds the limits themselves. These stop what would be done between two of its looks."""
        for kind, most in (
            (resource.RLIMIT_DATA, 2 * self._allowance.memory_bytes + UNTOUCHED_BYTES),
            (resource.RLIMIT_FSIZE, self._allowance.disk_bytes),
            (resource.RLIMIT_CORE, 0),
        ):
            current = resource.getrlimit(kind)[1]
            most = min(most, 2**62 if current == resource.RLIM_INFINITY else current)
            resource.setrlimit(kind, (most, most))
        # When the machine runs out of memory, the kernel kills a build and not a worker.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")

    def _limit_paths(self, scratch: Path, drivers: list[Path], device_files: list[Path]) -> None:
        # Python lists each folder of its path now, as some of them cannot be listed later.
        find_spec("no_such_module")
        with Ruleset(scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET) as rules:
            for path in (*self._readable, *drivers, *(Path("/proc/self", name) for name in OWN_PROCESS)):
                with suppress(FileNotFoundError):
                    rules.allow_path(path, READ | AccessFS.READ_DIR if path.is_dir() else READ)
            for path in device_files:
                rules.allow_path(path, WRITE | AccessFS.IOCTL_DEV)
            if device_files:
                # A driver reads facts about its process, and names its threads there.
                rules.allow_path("/proc/self", AccessFS.READ_FILE | AccessFS.READ_DIR)
                rules.allow_path("/proc/self/task", WRITE)
            rules.allow_path(os.devnull, WRITE)
            rules.allow_path(scratch, READ | AccessFS.READ_DIR | WRITE | MAKE)
            rules.restrict(RestrictFlag.TSYNC)


def _matching(patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in Path("/").glob(pattern.lstrip("/")) if path.exists()]
