"""Connect to the database, and bring its schema up to date."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from sqlalchemy import Connection, Engine, Row, Select, create_engine, event, make_url, text
from sqlalchemy.dialects import postgresql, sqlite

from opforge.errors import InputError
from service.store import clock
from service.store.models import Base

SQLITE_BUSY_SECONDS = 60
MIGRATION_LOCK = 0x6F70666F
# A server that has vanished is an error within seconds, and not after the kernel's quarter of an hour.
POSTGRESQL_TIMEOUTS = {"connect_timeout": 4, "tcp_user_timeout": 10_000, "keepalives_idle": 5, "keepalives_interval": 2}


def connect(database_url: str, busy_seconds: float = SQLITE_BUSY_SECONDS) -> Engine:
    url = make_url(database_url)
    if url.get_backend_name() != "sqlite":
        url = url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url
        options = {name: value for name, value in POSTGRESQL_TIMEOUTS.items() if name not in url.query}
        engine = create_engine(
            url, connect_args=options, pool_pre_ping=True, pool_size=10, pool_timeout=10, hide_parameters=True
        )
        event.listen(engine, "do_execute", _choose_result_format)
        return engine
    engine = create_engine(url, connect_args={"timeout": busy_seconds}, max_overflow=-1, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # With a write-ahead log, readers never wait, and a commit survives a crash of the process without a sync.
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA foreign_keys=ON")
        clock.add_to_sqlite(connection)

    return engine


def _choose_result_format(cursor: Any, statement: str, parameters: object, context: Any) -> None:
    """Unless a query has the execution option `binary`, PostgreSQL sends its bytes as hexadecimal text."""
    if context and context.execution_options.get("binary"):
        cursor.format = type(cursor.format).BINARY


def migrate(engine: Engine, revision: str = "head") -> None:
    from alembic import command, config, util

    settings = config.Config()
    settings.set_main_option("script_location", str(files("migrations")).replace("%", "%%"))
    with engine.begin() as connection:
        # One process at a time, and all or nothing.
        is_sqlite = connection.dialect.name == "sqlite"
        connection.execute(text("BEGIN IMMEDIATE" if is_sqlite else f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})"))
        settings.attributes["connection"] = connection
        try:
            command.upgrade(settings, revision)
        except util.CommandError as error:
            advice = "upgrade opforge here too, or restore a backup"
            raise InputError("newer_schema", f"a newer opforge has migrated the database ({error}); {advice}") from None


def upsert(connection: Connection, model: type[Base]) -> sqlite.Insert | postgresql.Insert:
    """An insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return sqlite.insert(model) if connection.dialect.name == "sqlite" else postgresql.insert(model)


def page(
    connection: Connection, query: Select[Any], id_column: Any, cursor: str | None, limit: int
) -> tuple[Sequence[Row[Any]], str | None]:
    """The newest rows before the cursor, and the next cursor if there are more."""
    query = query.where(id_column < cursor) if cursor else query
    rows = connection.execute(query.order_by(id_column.desc()).limit(limit + 1)).all()
    return rows[:limit], rows[limit - 1].id if len(rows) > limit else None
