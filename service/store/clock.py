"""The database's clock, in seconds since 1970. Every stored time is by it, since machines' own clocks differ."""

import time
from typing import Any

from sqlalchemy import Connection, Double, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement


class _Now(FunctionElement[float]):
    type, inherit_cache = Double(), True


@compiles(_Now, "postgresql")
def _in_postgresql(*_: object, **__: object) -> str:
    # Its now() stands still through a transaction.
    return "date_part('epoch', statement_timestamp())"


@compiles(_Now, "sqlite")
def _in_sqlite(*_: object, **__: object) -> str:
    return "unix_time()"


def add_to_sqlite(connection: Any) -> None:
    """Its own functions stop at milliseconds. It serves one machine, so that machine's clock is the database's."""
    connection.create_function("unix_time", 0, time.time)


NOW = _Now()
_READ = select(NOW)


def now(connection: Connection) -> float:
    return time.time() if connection.dialect.name == "sqlite" else connection.execute(_READ).scalar_one()
