"""Keep an export's runtime in a child process, so that its crash or hang is an error like any other that it raises."""

import os
import signal
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from opforge.errors import OpforgeError
from workers.processes import fork


class Hang(RuntimeError):
    """The runtime gave no answer in time."""


class RuntimeProcess:
    """`load` is called in the child and gives a function, which each call of this object then runs there.

    Whatever goes wrong in either is a RuntimeError. Each has `seconds` to answer. The child ends with this object.
    """

    def __init__(self, load: Callable[[], Callable[..., Any]], seconds: float) -> None:
        (requests, self._requests), (self._replies, replies) = Pipe(duplex=False), Pipe(duplex=False)
        self._seconds, self._status = seconds, 0

        def child() -> None:
            self._requests.close()
            with suppress(EOFError, BrokenPipeError):  # The parent has gone.
                _serve(load, requests, replies, seconds)

        pid = fork(child)
        requests.close()
        replies.close()
        self._end = weakref.finalize(self, _end, pid, os.getpid(), self._requests)
        self._reply()

    def __call__(self, *arguments: Any) -> Any:
        with suppress(BrokenPipeError):  # The reply says why.
            self._requests.send(arguments)
        return self._reply()

    def _reply(self) -> Any:
        try:
            error, result = self._replies.recv()
        except (EOFError, OSError):
            self._status = self._end() or self._status
            raise _death(self._status, self._seconds) from None
        if error:
            raise error
        return result


def call_isolated(function: Callable[[], Any], seconds: float) -> Any:
    return RuntimeProcess(lambda: function, seconds)()


def _death(status: int, seconds: float) -> Exception:
    if status == -signal.SIGKILL:
        return OpforgeError("build_crashed", "the export's runtime was killed, as when memory runs out")
    if status == -signal.SIGALRM:
        return Hang(f"it gave no answer in {seconds:.3g} s, its share of OPFORGE_BUILD_TIMEOUT_SECONDS")
    return RuntimeError(f"it crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})")


def _serve(load: Callable[[], Callable[..., Any]], requests: Connection, replies: Connection, seconds: float) -> None:
    """It keeps its own deadline, since on older kernels the sandbox lets a build signal no other process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    error, function = _outcome(load)
    replies.send((error, None))
    signal.setitimer(signal.ITIMER_REAL, 0)
    while not error and (arguments := requests.recv()) is not None:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        replies.send(_outcome(function, *arguments))
        signal.setitimer(signal.ITIMER_REAL, 0)


def _outcome(function: Callable[..., Any], *arguments: Any) -> tuple[Exception | None, Any]:
    try:
        return None, function(*arguments)
    except MemoryError:
        return MemoryError(), None
    except Exception as error:  # Neither runtime has a base class for its errors.
        return RuntimeError(str(error)), None


def _end(pid: int, parent: int, requests: Connection) -> int | None:
    """The child's exit status. A later child has a copy of this finaliser, and leaves its sibling alone."""
    if os.getpid() != parent:
        return None
    with suppress(BrokenPipeError):
        requests.send(None)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
