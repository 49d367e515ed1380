"""Keep an export's runtime in a child process, so that its crash or hang is an error like any other that it raises."""

import os
import signal
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from opforge.errors import OpforgeError


class RuntimeProcess:
    """`load` is called in the child and gives a function, which each call of this object then runs there.

    Whatever goes wrong in either is a RuntimeError. Each has `seconds` to answer. The child ends with this object.
    """

    def __init__(self, load: Callable[[], Callable[..., Any]], seconds: float) -> None:
        (orders, self._orders), (self._replies, replies) = Pipe(duplex=False), Pipe(duplex=False)
        self._seconds, self._fault = seconds, ""
        if not (pid := os.fork()):
            self._orders.close()
            _serve(load, orders, replies)
        orders.close()
        replies.close()
        self._end = weakref.finalize(self, _end, pid, os.getpid())
        self._reply()

    def __call__(self, *arguments: Any) -> Any:
        if self._fault:
            raise RuntimeError(self._fault)
        with suppress(BrokenPipeError):  # The reply says why.
            self._orders.send(arguments)
        return self._reply()

    def _reply(self) -> Any:
        if not self._replies.poll(self._seconds):
            self._end()
            self._fault = f"it gave no answer in {self._seconds:.3g} s, its share of OPFORGE_BUILD_TIMEOUT_SECONDS"
            raise RuntimeError(self._fault)
        try:
            error, result = self._replies.recv()
        except (EOFError, OSError):
            status = self._end() or 0
            if status == -signal.SIGKILL:
                raise OpforgeError(
                    "build_crashed", "the export's runtime was killed, as when memory runs out"
                ) from None
            self._fault = f"it crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
            raise RuntimeError(self._fault) from None
        if error:
            raise error
        return result


def call_isolated(function: Callable[[], Any], seconds: float) -> Any:
    return RuntimeProcess(lambda: function, seconds)()


def _serve(load: Callable[[], Callable[..., Any]], orders: Connection, replies: Connection) -> NoReturn:
    try:
        error, function = _outcome(load)
        replies.send((error, None))
        while not error:
            replies.send(_outcome(function, *orders.recv()))
    finally:
        os._exit(1)


def _outcome(function: Callable[..., Any], *arguments: Any) -> tuple[Exception | None, Any]:
    try:
        return None, function(*arguments)
    except MemoryError:
        return MemoryError(), None
    except Exception as error:  # Neither runtime has a base class for its errors.
        return RuntimeError(str(error)), None


def _end(pid: int, parent: int) -> int | None:
    """The child's exit status. A later child has a copy of this finaliser, and leaves its sibling alone."""
    if os.getpid() != parent:
        return None
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
