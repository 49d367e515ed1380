"""One Celery worker, as the supervisor starts it. It stops on SIGTERM, or when its standard input closes."""

import os
import shutil
import signal
import sys
import threading
import warnings

from celery import signals
from celery.exceptions import SecurityWarning

from service.broker import BUILD_TASK, celery_app
from service.settings import Settings, configure_logging
from service.store.database import connect
from workers.sandbox.client import Sandbox
from workers.tasks.runner import Runner
from workers.tasks.upkeep import announce, keep_up


def _stop_with_supervisor() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main(name: str) -> None:
    configure_logging()
    threading.Thread(target=_stop_with_supervisor, daemon=True).start()
    settings = Settings()
    sandbox = Sandbox(settings.home / "zig-cache", settings.limits)
    runner = Runner(name, settings, connect(settings.database_url), sandbox, threading.Event())
    shutil.rmtree(runner.scratch_root())

    # For root, Celery advises an option of its own command, which this is not.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    app = celery_app(settings)

    @app.task(name=BUILD_TASK)
    def build(job_id: str) -> None:
        runner.run(job_id)

    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_shutting_down.connect(lambda **_: runner.stopping.set(), weak=False)
    upkeep = threading.Thread(target=keep_up, args=(runner, app), daemon=True)
    announce(runner, settings.lease_seconds)
    upkeep.start()
    # The solo pool takes no message while it builds, so no job waits behind a long one while another worker is idle.
    worker = app.Worker(
        hostname=name,
        pool="solo",
        concurrency=1,
        quiet=True,
        without_heartbeat=True,
        without_gossip=True,
        without_mingle=True,
    )
    try:
        worker.start()
    finally:
        runner.stopping.set()
        upkeep.join()
        sandbox.close()
        shutil.rmtree(runner.scratch_root())
        announce(runner, 0)


if __name__ == "__main__":
    main(sys.argv[1])
