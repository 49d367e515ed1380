"""Keep worker processes running, and leave none behind."""

import logging
import math
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from service.stopping import Stop

WATCH_SECONDS = 0.1
# Between two starts of a worker, so that one that cannot start does not take all the CPU.
RESTART_SECONDS = 2
STOP_SECONDS = 10

log = logging.getLogger(__name__)


class Supervisor(threading.Thread):
    """A worker drains on SIGTERM. It stops at once when its standard input closes, as it does if we are killed."""

    def __init__(self, names: Sequence[str], stop: Stop, on_death: Callable[[str], None]) -> None:
        super().__init__(daemon=True)
        self._names, self._stop_request, self._on_death = names, stop, on_death
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._started_at: dict[str, float] = {}

    def run(self) -> None:
        while not self._stop_request.is_asked:
            for name in self._names:
                self._keep_running(name)
            time.sleep(WATCH_SECONDS)
        self._drain()

    def _keep_running(self, name: str) -> None:
        if name in self._processes and self._processes[name].poll() is not None:
            status = self._processes.pop(name).returncode
            log.error("worker %s ended with status %s, and is started again", name, status, extra={"worker": name})
            self._on_death(name)
        if name not in self._processes and time.monotonic() > self._started_at.get(name, -math.inf) + RESTART_SECONDS:
            self._started_at[name] = time.monotonic()
            # -P keeps the current folder, which may have a `workers` of its own, off the path.
            command = [sys.executable, "-P", "-m", "workers.tasks", name]
            try:
                self._processes[name] = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            except OSError as error:
                log.error("cannot start worker %s: %s", name, error, extra={"worker": name})

    def _drain(self) -> None:
        processes = self._processes.values()
        for process in processes:
            process.terminate()
        while not self._stop_request.is_due and any(process.poll() is None for process in processes):
            time.sleep(WATCH_SECONDS)
        for process in processes:
            assert process.stdin is not None
            process.stdin.close()
        deadline = time.monotonic() + STOP_SECONDS
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
            process.wait()
