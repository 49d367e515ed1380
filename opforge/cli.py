"""The `opforge` command. Other packages add to it through the entry point group `opforge.commands`."""

import io
import os
import sys
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated

import typer

import opforge
from opforge.commands.flags import ANY_FLAGS
from opforge.commands.session import failures
from opforge.errors import InputError

# Each module has a Typer app, `commands`.
BUILDING = ("commands.builds", "commands.running", "commands.project", "commands.omg", "pipelines.commands")
MANAGING = ("commands.datasets", "commands.jobs", "commands.artifacts", "commands.catalogue")
ADMINISTERING = ("commands.tokens", "commands.projects")
BUILT_IN = [f"opforge.{module}" for module in (*BUILDING, *MANAGING, *ADMINISTERING)]
HELP = """Compile operators and models to standalone libraries.

The commands talk to the service at OPFORGE_URL with OPFORGE_TOKEN, or else to the one on this machine.
"""
EXIT_CODES = "Exit codes: 1 a check failed, 2 bad input, 3 a service fault, 4 a refused token, 5 not finished."


def _prefer_own_packages() -> None:
    """`ops`, `service` and `workers` are common names, and the user's project may be on the path ahead of ours."""
    root = str(Path(__file__).resolve().parent.parent)
    sys.path.insert(0, root)
    if os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = os.pathsep.join([root, os.environ["PYTHONPATH"]])


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"opforge {opforge.__version__}")
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _without_the_service() -> None:
    with failures():
        raise InputError("not_installed", "this is the client alone; install the repository's root for the service")


def application() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        help=HELP,
        epilog=EXIT_CODES,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    added = sorted({entry.module for entry in entry_points(group="opforge.commands")})
    for module in (*BUILT_IN, *added):
        app.add_typer(import_module(module).commands)
    for name in () if "service.commands" in added else ("serve", "worker", "migrate", "storage", "admin-token"):
        app.command(name, hidden=True, context_settings=ANY_FLAGS)(_without_the_service)
    return app


def main() -> None:
    _prefer_own_packages()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    application()(prog_name="opforge")
