"""Fork a child, hold it to its allowance, and leave none of its processes behind."""

import ctypes
import fcntl
import os
import select
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress

from opforge.errors import OpforgeError
from workers.sandbox.scratch import Scratch
from workers.sandbox.usage import Allowance, Watch

PR_SET_CHILD_SUBREAPER = 36
WATCH_SECONDS = 0.1


def adopt_orphans() -> None:
    """A child's orphans become ours, so that we can wait for them."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _die_with_server(lifeline: tuple[int, int]) -> None:
    """Have the kernel kill this whole group when the server, which alone keeps the pipe, closes either end."""
    for end in lifeline:
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    for end in lifeline:
        os.close(end)


def _kill_group(leader: int) -> int:
    """The leader's exit status, once none of the group is left to touch the scratch folder."""
    # By its id first, as it may not have made its group yet.
    os.kill(leader, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(leader, 0)[1])
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-leader, 0)
    return status


def run_watched(work: Callable[[], None], scratch: Scratch, allowance: Allowance, stop: int, private: int) -> int:
    """The exit status. The child ends when the descriptor `stop` becomes readable, and does not get `private`."""
    # The child holds one end, so the other becomes readable when it has ended.
    (ended, held_by_child), lifeline = os.pipe(), os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            _die_with_server(lifeline)
            os.close(ended)
            os.close(private)
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(held_by_child)
    watch = Watch(pid, scratch.folder, allowance)
    try:
        try:
            while not select.select([ended, stop], [], [], WATCH_SECONDS)[0] and not _has_ended(pid):
                watch.check()
        finally:
            status = _kill_group(pid)
            for descriptor in (ended, *lifeline):
                os.close(descriptor)
        watch.check_files()
    except OpforgeError as error:
        scratch.replace_with_failure(error)
        return 0
    return status


def _has_ended(pid: int) -> bool:
    """A fork of the child may still hold its pipe."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
