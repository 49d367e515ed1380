"""`opforge serve`, `worker` and `migrate`. They import the service only when run, so that `--help` is quick."""

from typing import Annotated

import typer

from service.storage_commands import commands as storage_commands

commands = typer.Typer()
commands.add_typer(storage_commands, name="storage", rich_help_panel="Run the service")


@commands.command(rich_help_panel="Run the service")
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    workers: Annotated[int, typer.Option(min=0, help="Celery workers to start; each runs one build at a time.")] = 2,
) -> None:
    """Migrate the database, then run the API and its workers."""
    from service import serving, startup

    with startup.plain_errors():
        serving.serve(host, port, workers)


@commands.command(rich_help_panel="Run the service")
def worker(
    concurrency: Annotated[int, typer.Option(min=1, help="Builds to run at once.")] = 1,
    check: Annotated[bool, typer.Option("--check", help="Only exit with 0 if a worker on this host is live.")] = False,
) -> None:
    """Run one more worker, here or on another machine."""
    from service import startup

    with startup.plain_errors():
        if check:
            startup.check_workers()
        else:
            startup.work(concurrency)


@commands.command(rich_help_panel="Run the service")
def migrate() -> None:
    """Bring the database's schema up to date, and exit."""
    from service import startup

    with startup.plain_errors():
        startup.prepare(check_store=False)
        print("the database is up to date")


@commands.command(rich_help_panel="Run the service")
def admin_token(name: Annotated[str, typer.Option(help="Who or what it is for.")] = "admin") -> None:
    """Make a new admin token of the whole service, for when the last one is lost. It needs only the database."""
    from service import startup

    with startup.plain_errors():
        print(startup.make_admin_token(name))
