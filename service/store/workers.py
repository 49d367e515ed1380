"""Which workers are up, and what they have."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Row, delete, exists, select, update

from opforge.targets import Ability
from service.store.clock import NOW
from service.store.database import upsert
from service.store.models import Job, Worker
from service.store.routing import Skills

_is_live = Worker.live_until > NOW
_last_seen = select(Worker.name).order_by(Worker.seen_at.desc()).limit(1).correlate(None).scalar_subquery()
# A hit must come from a live worker's toolchain or, when none is up, from the last one seen.
CURRENT_TOOLCHAINS = select(Worker.toolchain).where(
    _is_live | (~exists().where(_is_live).correlate(None) & (Worker.name == _last_seen))
)
_TAKERS = select(Worker.plugins, Worker.targets, Worker.admin_jobs_only, Worker.missing_protections).where(
    _is_live, Worker.paused.is_(None)
)


@dataclass(frozen=True)
class Announcement:
    name: str
    host: str
    toolchain: str
    plugins: frozenset[str]
    missing_protections: Sequence[str]
    started_at: float
    paused: str | None = None
    targets: Mapping[str, Ability] = field(default_factory=dict)
    admin_jobs_only: bool = False


def announce(connection: Connection, worker: Announcement, live_seconds: float) -> None:
    values = vars(worker) | {
        "plugins": " ".join(sorted(worker.plugins)),
        "missing_protections": json.dumps(worker.missing_protections),
        "targets": json.dumps(worker.targets, default=vars),
        "seen_at": NOW,
        "live_until": NOW + live_seconds,
    }
    row = upsert(connection, Worker).values(values)
    connection.execute(row.on_conflict_do_update(index_elements=["name"], set_=values))


def retire(connection: Connection, name: str) -> None:
    connection.execute(update(Worker).filter_by(name=name).values(live_until=0))


def live(connection: Connection) -> Sequence[Row[Any]]:
    query = select(Worker.__table__).where(_is_live).order_by(Worker.name)
    return connection.execute(query).all()


def takers(connection: Connection) -> list[Skills]:
    """Of each worker that takes new jobs."""
    return [
        Skills(
            set(plugins.split()),
            {name: Ability(**each) for name, each in json.loads(targets).items()},
            admin_only,
            runs_code=not json.loads(missing),
        )
        for plugins, targets, admin_only, missing in connection.execute(_TAKERS)
    ]


def running_jobs(connection: Connection) -> Sequence[Row[str | None, str, str]]:
    """Of every project, since any of them keeps a worker busy."""
    running = select(Job.worker, Job.id, Job.project).filter_by(status="running")
    return connection.execute(running.order_by(Job.id)).all()


def forget_before(connection: Connection, moment: float) -> None:
    """All but the last one seen, whose toolchain still says what a hit is."""
    connection.execute(delete(Worker).where(Worker.live_until < moment, Worker.name != _last_seen))
