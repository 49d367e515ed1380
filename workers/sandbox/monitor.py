"""A sandbox's monitor. It forks each child, holds it to its allowance, and leaves none of its processes behind.

A request on its socket is a scratch folder's path, with any pipes for the child, and the reply is the child's exit
status. When the worker shuts the socket or dies, the child and the monitor end.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from opforge.errors import OpforgeError
from workers.pipelines.messages import MAX_MESSAGE_BYTES
from workers.processes import fork
from workers.sandbox.scratch import Scratch
from workers.sandbox.usage import Allowance, Watch

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
WATCH_SECONDS = 0.1


def serve_requests(worker: socket.socket, work: Callable[[Scratch, list[int]], None], allowance: Allowance) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    prctl = ctypes.CDLL(None).prctl
    # A server that is started again may have another toolchain, so no monitor outlives its own.
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    # A child's orphans become ours, so that we can wait for them.
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with suppress(ConnectionError):
        while (request := socket.recv_fds(worker, MAX_MESSAGE_BYTES, 2))[0]:
            scratch, pipes = Scratch(Path(os.fsdecode(request[0]))), request[1]
            worker.send(b"%d" % _run_watched(partial(work, scratch, pipes), scratch, allowance, worker))
            for pipe in pipes:
                os.close(pipe)


def _die_with_monitor(lifeline: tuple[int, int]) -> None:
    """Have the kernel kill this whole group when the monitor, which alone keeps the pipe, closes either end."""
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


def _run_watched(work: Callable[[], None], scratch: Scratch, allowance: Allowance, worker: socket.socket) -> int:
    """The exit status."""
    # The child holds one end, so the other becomes readable when it has ended.
    (ended, held_by_child), lifeline = os.pipe(), os.pipe()

    def child() -> None:
        os.setsid()
        _die_with_monitor(lifeline)
        os.close(ended)
        worker.close()
        work()

    pid = fork(child)
    os.close(held_by_child)
    watch = Watch(pid, scratch.folder, allowance)
    try:
        try:
            while not select.select([ended, worker.fileno()], [], [], WATCH_SECONDS)[0] and not _has_ended(pid):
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
