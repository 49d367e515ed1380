"""Alembic's entry: migrate on the caller's connection, or from the command line on the configured database."""

from alembic import context
from sqlalchemy import Connection

from service.settings import Settings
from service.store.database import connect
from service.store.models import Base


def run(connection: Connection) -> None:
    context.configure(connection=connection, target_metadata=Base.metadata, render_as_batch=True)
    with context.begin_transaction():
        context.run_migrations()


if "connection" in context.config.attributes:
    run(context.config.attributes["connection"])
else:
    with connect(Settings().database_url).begin() as own_connection:
        run(own_connection)
