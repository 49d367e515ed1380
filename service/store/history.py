"""Each project's figures over time, and the whole service's, for a month. Any number of processes may record them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Engine, case, delete, func, literal_column, select

from service.store import clock
from service.store.database import upsert
from service.store.models import Counter, Job, Project, Sample, Worker
from service.store.projects import EVERY

KEPT_MINUTES = 32 * 24 * 60
TOTALS, LEVELS = ("hits", "misses", "saved_seconds"), ("queued", "running", "workers")

_TOTALS = select(Counter.project, Counter.name, Counter.value).where(Counter.name.in_(TOTALS))
_JOBS = select(Job.project, Job.status, func.count()).where(Job.status.in_(("queued", "running")))
_WORKERS = select(func.count()).where(Worker.live_until > clock.NOW)


@dataclass(frozen=True)
class Period:
    """What happened in it, and the highest levels. All are 0 for a time when the service was down."""

    start: float
    hits: float = 0
    misses: float = 0
    saved_seconds: float = 0
    queued: int = 0
    running: int = 0
    workers: int = 0


def _minute(connection: Connection) -> int:
    return int(clock.now(connection) // 60)


def _figures(connection: Connection) -> defaultdict[str, dict[str, float]]:
    """By project, and under `EVERY` their sums. All share the workers."""
    idle: dict[str, float] = dict.fromkeys((*TOTALS, *LEVELS), 0) | {"workers": connection.scalar(_WORKERS) or 0}
    found = defaultdict(idle.copy, {name: idle.copy() for name in (EVERY, *connection.scalars(select(Project.name)))})
    for query in (_TOTALS, _JOBS.group_by(Job.status, Job.project)):
        for project, name, value in connection.execute(query).all():
            for each in found.keys() & {project, EVERY}:
                found[each][name] += value
    return found


def figures_now(connection: Connection, project: str) -> dict[str, float]:
    return _figures(connection)[project]


class Recorder:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._written = engine, dict[str, object]()

    def begin(self) -> None:
        """Give the minute before a start its totals, so that the first minute has some to be counted from."""
        with self._engine.connect() as connection:
            before = dict.fromkeys(LEVELS, 0) | {"minute": _minute(connection) - 1}
            samples = [each | before | {"project": name} for name, each in sorted(_figures(connection).items())]
            connection.execute(upsert(connection, Sample).on_conflict_do_nothing(), samples)
            connection.commit()

    def record(self) -> None:
        """An idle service writes once a minute, and for each idle project once an hour."""
        with self._engine.connect() as connection:
            minute, samples, states = _minute(connection), [], dict[str, object]()
            for project, figures in sorted(_figures(connection).items()):
                is_active = project == EVERY or figures["queued"] or figures["running"]
                states[project] = (figures, minute if is_active else minute // 60)
                if states[project] != self._written.get(project):
                    samples.append({**figures, "project": project, "minute": minute})
            if samples:
                row, columns = upsert(connection, Sample), Sample.__table__.columns
                highest = {
                    name: case((row.excluded[name] > columns[name], row.excluded[name]), else_=columns[name])
                    for name in (*TOTALS, *LEVELS)
                }
                key = ["project", "minute"]
                connection.execute(row.on_conflict_do_update(index_elements=key, set_=highest), samples)
                connection.commit()
                self._written = states


def _highest(connection: Connection, project: str, minutes_each: int, first: int) -> dict[int, dict[str, Any]]:
    highest = (func.max(Sample.__table__.columns[name]).label(name) for name in (*TOTALS, *LEVELS))
    query = select((Sample.minute // minutes_each).label("period"), *highest).group_by(literal_column("period"))
    query = query.where(Sample.project == project, Sample.minute >= first * minutes_each)
    return {row.period: row._asdict() for row in connection.execute(query)}


def periods(connection: Connection, project: str, minutes_each: int, count: int) -> list[Period]:
    """The last of them is under way."""
    first = _minute(connection) // minutes_each - count + 1
    whole = _highest(connection, EVERY, minutes_each, first)
    rows = whole if project == EVERY else _highest(connection, project, minutes_each, first)

    samples = select(Sample.__table__).where(Sample.project == project).limit(1)
    before = samples.where(Sample.minute < first * minutes_each).order_by(Sample.minute.desc())
    start = connection.execute(before).first() or connection.execute(samples.order_by(Sample.minute)).first()
    totals, found = start._asdict() if start else {}, []
    for number in range(first, first + count):
        figures = {}
        if row := rows.get(number):
            figures = {name: max(row[name] - totals[name], 0) for name in TOTALS} | {name: row[name] for name in LEVELS}
            totals = row
        figures["workers"] = whole[number]["workers"] if number in whole else 0
        found.append(Period(number * minutes_each * 60, **figures))
    return found


def forget_old(connection: Connection) -> None:
    connection.execute(delete(Sample).where(Sample.minute < _minute(connection) - KEPT_MINUTES))
