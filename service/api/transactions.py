"""Short transactions for async routes."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from anyio import CapacityLimiter, to_thread
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import OperationalError

from service.store.database import connect

THREADS = 16

Result = TypeVar("Result")


class ShortTransactions:
    """SQLite answers sooner than a thread wakes, so the event loop asks it directly, unless it would have to wait."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Their own, so that uploads and downloads cannot take them all.
        self._threads = CapacityLimiter(THREADS)
        is_sqlite = engine.dialect.name == "sqlite"
        self._never_waits = connect(engine.url.render_as_string(), busy_seconds=0).connect() if is_sqlite else None

    async def run(self, work: Callable[[Connection], Result], durable: bool = True) -> Result:
        if self._never_waits is not None:
            with suppress(OperationalError), self._never_waits.execution_options(durable=durable).begin():
                return work(self._never_waits)
        return await to_thread.run_sync(self._run_waiting, work, limiter=self._threads)

    def _run_waiting(self, work: Callable[[Connection], Result]) -> Result:
        with self._engine.begin() as connection:
            return work(connection)
