"""Keep the database from growing without end. Any number of processes may do so at once."""

from collections import Counter
from collections.abc import Collection

from sqlalchemy import Connection, Engine, delete, func, select, true, update

from opforge.errors import OpforgeError
from service.store import artifacts, blobs, counters, jobs, projects, quotas
from service.store.clock import NOW
from service.store.models import Artifact, Job, first_id_at

# Rows a transaction, so that none holds a lock for long.
BATCH = 1000


def count_hits(engine: Engine) -> None:
    """Add the new cache hits and the time that they saved to the counters, and to their artifacts' last use."""
    uncounted = select(Job.id).where(Job.uncounted == true()).limit(BATCH)
    with engine.connect() as connection:
        while job_ids := connection.scalars(uncounted).all():
            # Its lock makes processes take turns.
            counters.add(connection, {(counters.NO_PROJECT, "hits", ""): 0})
            counted = update(Job).where(Job.id.in_(job_ids), Job.uncounted).values(uncounted=False)
            hits = connection.execute(counted.returning(Job.artifact_id, Job.created_at, Job.id)).all()
            built = select(Job.project, func.count(), func.sum(Artifact.build_seconds)).group_by(Job.project)
            built = built.outerjoin(Artifact, Job.artifact_id == Artifact.id).where(Job.id.in_([x.id for x in hits]))
            amounts: dict[counters.Key, float] = {}
            for project, count, saved in connection.execute(built):
                amounts |= {(project, "hits", ""): count, (project, "saved_seconds", ""): max(saved or 0, 0)}
            counters.add(connection, amounts)
            for artifact_id, used_at in {hit.artifact_id: hit.created_at for hit in sorted(hits)}.items():
                older = update(Artifact).where(Artifact.id == artifact_id, Artifact.used_at < used_at)
                connection.execute(older.values(used_at=used_at))
            connection.commit()
            if len(job_ids) < BATCH:
                return


def mark_read(engine: Engine, hashes: Collection[str], artifact_ids: Collection[str]) -> None:
    """A download keeps its bytes even if its artifact is deleted. It is a use of no other artifact with those bytes."""
    for sha256 in hashes:
        with engine.begin() as connection:
            blobs.touch(connection, [sha256])
    for artifact_id in artifact_ids:
        with engine.begin() as connection:
            connection.execute(update(Artifact).filter_by(id=artifact_id).values(used_at=NOW))


def evict(engine: Engine, max_bytes: int, unused_since: float) -> None:
    """Remove the least recently used artifacts until the rest fit. Pinned ones stay, and those just used."""
    count_hits(engine)
    while True:
        with engine.begin() as connection:
            if not _evict_some(connection, max_bytes, unused_since):
                return


def _evict_some(connection: Connection, max_bytes: int, unused_since: float) -> bool:
    """From the projects that hold the most, so that none can push another's artifacts out of its share."""
    quotas.lock_evictions(connection)
    sizes = artifacts.visible(projects.EVERY, Artifact.project, func.sum(Artifact.size)).group_by(Artifact.project)
    held = {project: int(size) for project, size in connection.execute(sizes)}
    share = _equal_share(held.values(), max_bytes)
    over = sorted((project, size - share) for project, size in held.items() if size > share)
    return sum(quotas.evict(connection, project, excess, unused_since, BATCH) for project, excess in over) > 0


def _equal_share(sizes: Collection[int], room: int) -> int:
    """The most that each may keep. What a small project does not use goes to the others."""
    for left, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * left > room:
            return room // left
        room -= size
    return max(sizes, default=0)


def apply_quotas(engine: Engine, rules: quotas.Quotas, unused_since: float) -> None:
    """For quotas that were lowered. All else makes its room when it is stored."""
    with engine.connect() as connection:
        for project in connection.execute(projects.visible(projects.EVERY)).all():
            while (quota := rules.of(project)) and quotas.used_bytes(connection, project.name) > quota:
                quotas.lock_evictions(connection)
                excess = quotas.used_bytes(connection, project.name) - quota
                freed = quotas.evict(connection, project.name, excess, unused_since, BATCH)
                connection.commit()
                if not freed:
                    break


def expire_jobs(engine: Engine, moment: float) -> None:
    """Delete the jobs that ended before it, with their logs, and fail those that have been queued since."""
    is_old = Job.id < first_id_at(moment)
    old = select(Job.id).where(is_old, Job.finished_at < moment, ~Job.uncounted).order_by(Job.id).limit(BATCH)
    with engine.connect() as connection:
        while job_ids := connection.scalars(old).all():
            gone = connection.execute(delete(Job).where(Job.id.in_(job_ids)).returning(Job.project, Job.status))
            counters.add(connection, Counter((project, "expired", status) for project, status in gone))
            connection.commit()
        error = OpforgeError("expired", "no worker took the job within OPFORGE_KEEP_JOBS_DAYS; send it again")
        jobs.end(connection, is_old & (Job.status == "queued"), "failed", error)
        connection.commit()
