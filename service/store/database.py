"""Connect to the database, and bring its schema up to date."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from sqlalchemy import Connection, Engine, Row, Select, create_engine, delete, event, exc, false, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine import URL, ExceptionContext, make_url

from opforge.errors import InputError
from service.store import clock
from service.store.models import Base, Counter

SQLITE_BUSY_SECONDS = 60
MIGRATION_LOCK = 0x6F70666F
# A server that has vanished is an error within seconds, and not after the kernel's quarter of an hour.
POSTGRESQL_TIMEOUTS = {"connect_timeout": 4, "tcp_user_timeout": 10_000, "keepalives_idle": 5, "keepalives_interval": 2}
READ_ONLY_TRANSACTION = "25006"


def connect(database_url: str, busy_seconds: float = SQLITE_BUSY_SECONDS) -> Engine:
    url = make_url(database_url)
    return _sqlite(url, busy_seconds) if url.get_backend_name() == "sqlite" else _postgresql(url)


def _sqlite(url: URL, busy_seconds: float) -> Engine:
    engine = create_engine(url, connect_args={"timeout": busy_seconds}, max_overflow=-1, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # With a write-ahead log, readers never wait.
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA foreign_keys=ON")
        clock.add_to_sqlite(connection)

    event.listen(engine, "begin", _choose_durability)
    return engine


def _choose_durability(connection: Connection) -> None:
    """A commit waits for the disk. With the execution option `durable` off, it leaves that to the next commit."""
    level = "FULL" if connection.get_execution_options().get("durable", True) else "NORMAL"
    if connection.info.get("synchronous") != level:
        connection.connection.cursor().execute(f"PRAGMA synchronous={level}")
        connection.info["synchronous"] = level


def _postgresql(url: URL) -> Engine:
    url = url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url
    defaults: dict[str, object] = dict(POSTGRESQL_TIMEOUTS)
    if "," in ",".join(url.normalized_query.get("host", ())):
        # Of several hosts, libpq would take the first that answers, though it be a standby.
        defaults["target_session_attrs"] = "read-write"
    options = {name: value for name, value in defaults.items() if name not in url.query}
    # Behind PgBouncer, the next transaction may reach a server connection that lacks a prepared statement.
    options["prepare_threshold"] = None
    engine = create_engine(
        url, connect_args=options, pool_pre_ping=True, pool_size=10, pool_timeout=10, hide_parameters=True
    )
    event.listen(engine, "do_execute", _choose_result_format)
    event.listen(engine, "handle_error", _treat_as_outage, retval=True)
    return engine


def _treat_as_outage(context: ExceptionContext) -> exc.OperationalError | None:
    """A server that has turned read-only is as good as gone. Emptying the pool lets us find the new primary."""
    if getattr(context.original_exception, "sqlstate", None) == READ_ONLY_TRANSACTION:
        context.is_disconnect = True
    if context.is_disconnect and isinstance(context.sqlalchemy_exception, exc.InternalError):
        return exc.OperationalError(context.statement, None, context.original_exception, connection_invalidated=True)
    return None


def check_writable(connection: Connection) -> None:
    """Raises as a write would. SQLite has no failovers, and there this would take the lock."""
    if connection.dialect.name != "sqlite":
        connection.execute(delete(Counter).where(false()))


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
