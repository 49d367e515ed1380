"""The chores that every `opforge serve` and `opforge worker` does, so that none depends on another being up."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import Engine

from service.settings import Settings
from service.store import (
    audit,
    blobs,
    claims,
    clock,
    counters,
    history,
    housekeeping,
    orphans,
    reads,
    sign_ins,
    uploads,
    workers,
)
from service.store.database import check_writable
from service.store.errors import STORAGE_FAULTS, WrongStore, cause_of
from service.store.quotas import Quotas

SWEEP_SECONDS, SAMPLE_SECONDS = 1, 2

log = logging.getLogger(__name__)


def repeat(chore: Callable[[], object], seconds: float, until: threading.Event, name: str) -> threading.Thread:
    """Do a chore in a thread. It outlives any failure, and a failure that repeats is logged once."""

    def loop() -> None:
        is_failing = False
        while not until.wait(seconds):
            try:
                chore()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    is_bug = not isinstance(error, (*STORAGE_FAULTS, WrongStore))
                    log.warning("%s failed, and will be tried again: %s", name, cause_of(error), exc_info=is_bug)
                is_failing = True

    thread = threading.Thread(target=loop, name=name, daemon=True)
    thread.start()
    return thread


class Upkeep:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self._settings, self._engine = settings, engine
        self._database_failed_at = float("-inf")

    def start(self, until: threading.Event) -> None:
        repeat(self.sweep, SWEEP_SECONDS, until, "the sweep")
        repeat(self.clean_up, self._settings.clean_up_seconds, until, "the clean-up")
        # On its own, so that a store that hangs holds up nothing else.
        repeat(self.remove_orphans, self._settings.clean_up_seconds, until, "the object store's clean-up")
        recorder = history.Recorder(self._engine)
        with suppress(*STORAGE_FAULTS):
            recorder.begin()
        repeat(recorder.record, SAMPLE_SECONDS, until, "the sampling")

    def sweep(self) -> None:
        try:
            with self._engine.begin() as connection:
                check_writable(connection)
                # While the database was away no worker could renew its lease, so give them the time to.
                if time.monotonic() > self._database_failed_at + self._settings.lease_seconds:
                    claims.recover(connection, self._settings.max_attempts)
            housekeeping.count_hits(self._engine)
            housekeeping.mark_read(self._engine, reads.take(), reads.take_downloads())
            counters.noted.save(self._engine)
        except STORAGE_FAULTS:
            self._database_failed_at = time.monotonic()
            raise

    def bury(self, worker: str) -> None:
        """A worker is known to be dead, so its jobs need not wait for their leases to lapse."""
        try:
            with self._engine.begin() as connection:
                workers.retire(connection, worker)
                claims.recover(connection, self._settings.max_attempts, worker)
        except STORAGE_FAULTS as error:
            log.warning("the jobs of %s wait for their leases to lapse: %s", worker, cause_of(error))

    def remove_orphans(self) -> None:
        with self._engine.connect() as connection:
            now = clock.now(connection)
        orphans.remove(self._engine, now - self._settings.stall_seconds)

    def clean_up(self) -> None:
        with self._engine.connect() as connection:
            settings, now = self._settings, clock.now(connection)
        # First, as it makes the most room on a full disk.
        blobs.delete_unused_since(self._engine, now - settings.grace_seconds)
        housekeeping.evict(self._engine, settings.max_cache_bytes, now - settings.grace_seconds)
        housekeeping.apply_quotas(self._engine, Quotas.set_by(settings), now - settings.grace_seconds)
        housekeeping.expire_jobs(self._engine, now - settings.keep_jobs_days * 86400)
        with self._engine.begin() as connection:
            workers.forget_before(connection, now - 86400)
            sign_ins.forget_expired(connection)
            history.forget_old(connection)
            uploads.forget_unused_since(connection, now - settings.grace_seconds)
            audit.forget_before(connection, now - settings.keep_audit_days * 86400)
