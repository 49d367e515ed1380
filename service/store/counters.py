"""Totals since the database was made. Each changes in the transaction of what it counts, so none is lost or doubled."""

import threading
from bisect import bisect_left
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Mapping

from sqlalchemy import Connection, Engine, func, select

from service.store.database import upsert
from service.store.models import Counter
from service.store.projects import within

# The upper bounds of a stage's histogram, in seconds.
BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800, float("inf"))
# The project, the name and the label.
Key = tuple[str, str, str]
Amounts = Mapping[Key, float]
# For what counts only in the whole service's totals, such as a request without a token.
NO_PROJECT = ""


def add(connection: Connection, amounts: Amounts) -> None:
    """The rows stay locked until the transaction ends. They go in order, so that two writers cannot deadlock."""
    if amounts:
        row = upsert(connection, Counter)
        summed = {"value": Counter.value + row.excluded.value}
        key = ["project", "name", "label"]
        rows = [dict(zip(key, each, strict=True), value=value) for each, value in sorted(amounts.items())]
        connection.execute(row.on_conflict_do_update(index_elements=key, set_=summed), rows)


class _Noted:
    """Events that have no transaction of their own. They wait in memory, even through an outage, to be saved."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._amounts: Tally[Key] = Tally()

    def add(self, amounts: Mapping[Key, int]) -> None:
        with self._lock:
            self._amounts.update(amounts)

    def save(self, engine: Engine) -> None:
        with self._lock:
            taken, self._amounts = self._amounts, Tally()
        if not taken:
            return
        try:
            with engine.begin() as connection:
                add(connection, taken)
        except Exception:
            self.add(taken)
            raise


noted = _Noted()


def bucket_name(bound: float) -> str:
    return f"stage_within_{bound:g}"


def of_stages(project: str, seconds: Mapping[str, float]) -> Amounts:
    amounts: dict[Key, float] = {}
    for stage, took in seconds.items():
        # A clock may be set back, and a counter must not fall.
        amounts[project, "stage_seconds", stage] = max(took, 0)
        amounts[project, bucket_name(BUCKETS[bisect_left(BUCKETS, took)]), stage] = 1
    return amounts


def read(connection: Connection, project: str) -> defaultdict[str, dict[str, float]]:
    found: defaultdict[str, dict[str, float]] = defaultdict(dict)
    totals = select(Counter.name, Counter.label, func.sum(Counter.value)).where(within(Counter.project, project))
    for name, label, value in connection.execute(totals.group_by(Counter.name, Counter.label).order_by(Counter.label)):
        found[name][label] = value
    return found


_ENDED = select(func.sum(Counter.value)).where(Counter.name == "ended")


def jobs_ended(connection: Connection) -> float:
    return connection.scalar(_ENDED) or 0
