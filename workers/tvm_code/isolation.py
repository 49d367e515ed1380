"""Run untrusted work in a child that can change only a folder of its own, and that hands back only text and arrays."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from landlockpy import AccessFS, Ruleset, Scope

from opforge.errors import OpforgeError
from workers.processes import fork

WRITES = AccessFS.WRITE_FILE | AccessFS.TRUNCATE
CHANGES = WRITES | AccessFS.MAKE_REG | AccessFS.MAKE_DIR | AccessFS.REMOVE_FILE | AccessFS.REMOVE_DIR | AccessFS.REFER
REPLY = "reply.npz"

# What JSON can say, and arrays.
Reply = tuple[Any, Sequence[np.ndarray]]


@dataclass
class Ended(Exception):
    """The child gave no reply. Its `status` is negative for a signal."""

    status: int

    def __str__(self) -> str:
        if self.status < 0:
            return f"crashed ({signal.strsignal(-self.status)})"
        return f"ended its process with the status {self.status}"


def run_apart(work: Callable[[], Reply]) -> tuple[Any, list[np.ndarray]]:
    """So the build's own files, such as its bundle, are out of its reach, and of any process that it leaves behind."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)

        def child() -> None:
            _move_into(folder)
            facts, arrays = work()
            with (folder / REPLY).open("wb") as file:
                np.savez(file, np.frombuffer(json.dumps(facts).encode(), "uint8"), *arrays)
            sys.stdout.flush()

        sys.stdout.flush()
        status = os.waitstatus_to_exitcode(os.waitpid(fork(child), 0)[1])
        if status == -signal.SIGKILL:
            raise OpforgeError("build_crashed", "the source's process was killed, as when memory runs out")
        with suppress(OSError, ValueError, TypeError, EOFError, BadZipFile), np.load(folder / REPLY) as reply:
            text, *arrays = reply.values()
            if not status:
                return json.loads(text.tobytes()), arrays
        raise Ended(status)


def _move_into(folder: Path) -> None:
    os.chdir(folder)
    tempfile.tempdir = os.environ["TMPDIR"] = os.environ["HOME"] = str(folder)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, errors="replace", closefd=False) for number in (1, 2))  # noqa: SIM115
    # The sandbox, whose rules these add to, lets no source run on a kernel without them.
    with suppress(OSError), Ruleset(handled_fs=CHANGES, scoped=Scope.SIGNAL) as rules:
        rules.allow_path(folder, CHANGES)
        rules.allow_path(os.devnull, WRITES)
        rules.restrict()
