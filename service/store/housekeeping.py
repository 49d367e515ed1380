"""Keep the database from growing without end. Any number of processes may do so at once."""

import logging
from collections import Counter
from collections.abc import Collection

from sqlalchemy import Connection, Engine, delete, func, select, true, update

from opforge.errors import OpforgeError
from service.store import artifacts, blobs, counters, jobs
from service.store.clock import NOW
from service.store.models import Artifact, Job, first_id_at

# Rows a transaction, so that none holds a lock for long.
BATCH = 1000

log = logging.getLogger(__name__)


def count_hits(engine: Engine) -> None:
    """Add the new cache hits and the time that they saved to the counters, and to their artifacts' last use."""
    uncounted = select(Job.id).where(Job.uncounted == true()).limit(BATCH)
    with engine.connect() as connection:
        while job_ids := connection.scalars(uncounted).all():
            # Its lock makes processes take turns.
            counters.add(connection, {("hits", ""): 0})
            counted = update(Job).where(Job.id.in_(job_ids), Job.uncounted).values(uncounted=False)
            hits = connection.execute(counted.returning(Job.artifact_id, Job.created_at, Job.id)).all()
            built = select(func.sum(Artifact.build_seconds)).join(Job, Job.artifact_id == Artifact.id)
            saved = connection.scalar(built.where(Job.id.in_([hit.id for hit in hits]))) or 0
            counters.add(connection, {("hits", ""): len(hits), ("saved_seconds", ""): max(saved, 0)})
            for artifact_id, used_at in {hit.artifact_id: hit.created_at for hit in sorted(hits)}.items():
                older = update(Artifact).where(Artifact.id == artifact_id, Artifact.used_at < used_at)
                connection.execute(older.values(used_at=used_at))
            connection.commit()
            if len(job_ids) < BATCH:
                return


def mark_read(engine: Engine, hashes: Collection[str]) -> None:
    """A download is a use of its artifact, and keeps its bytes even if that is deleted."""
    for sha256 in hashes:
        with engine.begin() as connection:
            connection.execute(update(Artifact).filter_by(sha256=sha256).values(used_at=NOW))
            blobs.touch(connection, [sha256])


def evict(engine: Engine, max_bytes: int, unused_since: float) -> None:
    """Remove the least recently used artifacts until the rest fit. Pinned ones stay, and those just used."""
    count_hits(engine)
    while True:
        with engine.begin() as connection:
            if not _evict_some(connection, max_bytes, unused_since):
                return


def _evict_some(connection: Connection, max_bytes: int, unused_since: float) -> bool:
    # Its lock makes processes take turns, so that no two make room for the same bytes.
    counters.add(connection, {("evictions", ""): 0})
    excess = artifacts.total_bytes(connection) - max_bytes
    may_go = (Artifact.pinned == False) & (Artifact.used_at < unused_since)  # noqa: E712 - as its index has it
    oldest = select(Artifact.id, Artifact.size).where(may_go).order_by(Artifact.used_at).limit(BATCH)
    evicted = 0
    for artifact_id, size in connection.execute(oldest).all() if excess > 0 else ():
        if excess > 0 and artifacts.remove(connection, artifact_id, may_go):
            log.info("artifact %s is evicted", artifact_id, extra={"artifact": artifact_id, "size": size})
            excess, evicted = excess - size, evicted + 1
    counters.add(connection, {("evictions", ""): evicted})
    return evicted > 0 and excess > 0


def expire_jobs(engine: Engine, moment: float) -> None:
    """Delete the jobs that ended before it, with their logs, and fail those that have been queued since."""
    is_old = Job.id < first_id_at(moment)
    old = select(Job.id).where(is_old, Job.finished_at < moment, ~Job.uncounted).order_by(Job.id).limit(BATCH)
    with engine.connect() as connection:
        while job_ids := connection.scalars(old).all():
            statuses = connection.scalars(delete(Job).where(Job.id.in_(job_ids)).returning(Job.status))
            counters.add(connection, Counter(("expired", status) for status in statuses))
            connection.commit()
        error = OpforgeError("expired", "no worker took the job within OPFORGE_KEEP_JOBS_DAYS; send it again")
        jobs.end(connection, is_old & (Job.status == "queued"), "failed", error)
        connection.commit()
