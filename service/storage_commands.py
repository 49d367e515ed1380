"""`opforge storage`. It runs on a server, with the service's settings, and imports the service only when run."""

from enum import StrEnum
from typing import Annotated

import typer

commands = typer.Typer(help="Manage the bytes in the object store of OPFORGE_BLOB_URL.", no_args_is_help=True)


class Place(StrEnum):
    store = "store"
    database = "database"


@commands.command()
def status() -> None:
    """Show where the bytes of artifacts and uploads lie. It fails if some are out of reach."""
    from service import startup, storage

    with startup.plain_errors():
        storage.status(startup.prepare(check_store=False)[1])


@commands.command()
def move(to: Annotated[Place, typer.Argument(help="Where all bytes go, and new ones from now on.")]) -> None:
    """Move the bytes to the store, or back. The service may run meanwhile, and the move may be interrupted."""
    from service import startup, storage

    with startup.plain_errors():
        storage.move(*startup.prepare(check_store=False), to is Place.store)


@commands.command()
def clean() -> None:
    """Remove this database's unused objects and unfinished uploads now, as the service does bit by bit."""
    from service import startup, storage

    with startup.plain_errors():
        storage.clean(*startup.prepare(check_store=False))


@commands.command()
def adopt(
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Go on though objects are lost. They are treated as damaged.")
    ] = False,
) -> None:
    """Own the objects at OPFORGE_BLOB_URL, after a restore or after copying them there."""
    from service import startup, storage

    with startup.plain_errors():
        storage.adopt(startup.prepare(check_store=False)[1], allow_missing)
