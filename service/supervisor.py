"""Keep worker processes running, and leave none behind."""

import logging
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

RESTART_DELAY_SECONDS = 1
STOP_SECONDS = 10

log = logging.getLogger(__name__)


class Supervisor:
    """A worker stops when its standard input closes, so it also stops if this process is killed."""

    def __init__(self, names: Sequence[str]) -> None:
        self._stopping = threading.Event()
        self._processes = {name: self._start(name) for name in names}
        self._watcher = threading.Thread(target=self._restart_the_dead, daemon=True)
        self._watcher.start()

    @staticmethod
    def _start(name: str) -> subprocess.Popen[bytes]:
        # -P keeps the current folder, which may have a `workers` of its own, off the path.
        command = [sys.executable, "-P", "-m", "workers.tasks", name]
        return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def _restart_the_dead(self) -> None:
        while not self._stopping.wait(RESTART_DELAY_SECONDS):
            for name, process in self._processes.items():
                if process.poll() is not None:
                    log.error("worker %s ended with status %s, and is started again", name, process.returncode)
                    self._processes[name] = self._start(name)

    def stop(self) -> None:
        self._stopping.set()
        self._watcher.join()
        for process in self._processes.values():
            assert process.stdin is not None
            process.stdin.close()
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            process.kill()
            process.wait()
