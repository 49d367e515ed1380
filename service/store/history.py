"""The service's figures over time: a row a minute, for a month. Any number of processes may record them."""

from dataclasses import dataclass

from sqlalchemy import Connection, Engine, case, delete, func, literal_column, select

from service.store import clock
from service.store.database import upsert
from service.store.models import Counter, Job, Sample, Worker

KEPT_MINUTES = 32 * 24 * 60
TOTALS, LEVELS = ("hits", "misses", "saved_seconds"), ("queued", "running", "workers")

_FIGURES = select(
    *(
        select(func.coalesce(func.sum(Counter.value), 0)).where(Counter.name == name).scalar_subquery().label(name)
        for name in TOTALS
    ),
    *(select(func.count()).where(Job.status == name).scalar_subquery().label(name) for name in ("queued", "running")),
    select(func.count()).where(Worker.live_until > clock.NOW).scalar_subquery().label("workers"),
)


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


def figures_now(connection: Connection) -> dict[str, float]:
    return connection.execute(_FIGURES).one()._asdict()


class Recorder:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._written = engine, dict[str, float]()

    def begin(self) -> None:
        """Give the minute before a start its totals, so that the first minute has some to be counted from."""
        with self._engine.connect() as connection:
            sample = figures_now(connection) | dict.fromkeys(LEVELS, 0) | {"minute": _minute(connection) - 1}
            connection.execute(upsert(connection, Sample).values(sample).on_conflict_do_nothing())
            connection.commit()

    def record(self) -> None:
        """An idle service writes once a minute."""
        with self._engine.connect() as connection:
            sample = figures_now(connection) | {"minute": _minute(connection)}
            if sample != self._written:
                row, columns = upsert(connection, Sample).values(sample), Sample.__table__.columns
                highest = {
                    name: case((row.excluded[name] > columns[name], row.excluded[name]), else_=columns[name])
                    for name in (*TOTALS, *LEVELS)
                }
                connection.execute(row.on_conflict_do_update(index_elements=["minute"], set_=highest))
                connection.commit()
                self._written = sample


def periods(connection: Connection, minutes_each: int, count: int) -> list[Period]:
    """The last of them is under way."""
    first, columns = _minute(connection) // minutes_each - count + 1, Sample.__table__.columns
    highest = (func.max(columns[name]).label(name) for name in (*TOTALS, *LEVELS))
    query = select((Sample.minute // minutes_each).label("period"), *highest).group_by(literal_column("period"))
    rows = {row.period: row._asdict() for row in connection.execute(query.where(Sample.minute >= first * minutes_each))}

    samples = select(Sample.__table__).limit(1)
    before = samples.where(Sample.minute < first * minutes_each).order_by(Sample.minute.desc())
    start = connection.execute(before).first() or connection.execute(samples.order_by(Sample.minute)).first()
    totals, found = start._asdict() if start else {}, []
    for number in range(first, first + count):
        figures = {}
        if row := rows.get(number):
            figures = {name: max(row[name] - totals[name], 0) for name in TOTALS} | {name: row[name] for name in LEVELS}
            totals = row
        found.append(Period(number * minutes_each * 60, **figures))
    return found


def forget_old(connection: Connection) -> None:
    connection.execute(delete(Sample).where(Sample.minute < _minute(connection) - KEPT_MINUTES))
