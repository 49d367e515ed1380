"""What a worker does between jobs: show that it lives, recover what was lost, and delete what is old."""

import logging
import time

from celery import Celery
from sqlalchemy.exc import SQLAlchemyError

from service.broker import send_build
from service.store import blobs, jobs, workers
from workers.tasks.runner import Runner

SWEEP_SECONDS = 1
CLEAN_UP_SECONDS = 600
RESENT_AT_ONCE = 100

log = logging.getLogger(__name__)


def announce(runner: Runner, live_seconds: float) -> None:
    with runner.engine.begin() as connection:
        workers.announce(connection, runner.name, runner.sandbox.toolchain, live_seconds)


def _sweep(runner: Runner, app: Celery) -> None:
    with runner.engine.begin() as connection:
        jobs.recover_lapsed(connection, runner.settings.max_attempts)
        # A job that waits while this worker is idle has lost its message.
        stranded = () if runner.busy else jobs.queued_before(connection, time.time() - SWEEP_SECONDS, RESENT_AT_ONCE)
    for job_id in stranded:
        if not send_build(app, job_id):
            break


def _clean_up(runner: Runner) -> None:
    with runner.engine.begin() as connection:
        jobs.delete_finished_before(connection, time.time() - runner.settings.keep_jobs_days * 86400)
    blobs.delete_unreferenced(runner.engine)


def keep_up(runner: Runner, app: Celery) -> None:
    cleaned_at = time.monotonic()
    while not runner.stopping.wait(SWEEP_SECONDS):
        try:
            announce(runner, runner.settings.lease_seconds)
            _sweep(runner, app)
            if time.monotonic() > cleaned_at + CLEAN_UP_SECONDS:
                cleaned_at = time.monotonic()
                _clean_up(runner)
        except SQLAlchemyError as error:
            log.warning("the sweep failed, and will be tried again: %s", error)
