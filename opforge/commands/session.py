"""What every command does around its work: connect, show progress, and turn a failure into an exit code."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from inspect import Signature, signature
from typing import Any

import typer

import opforge
from opforge.client.errors import AccessError, CheckFailed, NotFinished
from opforge.commands.flags import Json
from opforge.commands.output import describe_nodes, notice, show
from opforge.commands.progress import shown_progress
from opforge.commands.spellings import SHELL, Spellings, respelled
from opforge.errors import InputError, OpforgeError


class Exit(IntEnum):
    CHECK_FAILED = 1
    BAD_INPUT = 2
    SERVICE_FAULT = 3
    REFUSED = 4
    NOT_FINISHED = 5


EXITS = {
    CheckFailed: Exit.CHECK_FAILED,
    InputError: Exit.BAD_INPUT,
    AccessError: Exit.REFUSED,
    NotFinished: Exit.NOT_FINISHED,
}
MAX_CAUSES_SHOWN = 50
# A command's result for programs, and its lines for people.
Shown = tuple[Any, Iterable[str]]


def describe_error(error: OpforgeError, spellings: Spellings = SHELL) -> list[str]:
    lines, nodes = f"error: {error.message}".rstrip().split("\n"), error.details.get("nodes", ())
    # The message names only the first few.
    if any(f'"{node["name"]}"' not in error.message for node in nodes):
        lines += describe_nodes(nodes, MAX_CAUSES_SHOWN)
    lines = [respelled(line, spellings) for line in lines]
    if "job" in error.details and not isinstance(error, InputError):
        lines.append(f"hint: see `opforge jobs log {error.details['job']}`")
    return lines


@contextmanager
def failures(as_json: bool = False, spellings: Spellings = SHELL) -> Iterator[None]:
    try:
        try:
            yield
        except BrokenPipeError:
            raise  # Typer ends quietly, as a reader such as `head` expects.
        except OSError as error:
            subject = f'"{error.filename}": ' if error.filename else ""
            raise InputError("file_error", f"{subject}{error.strerror or error}") from None
    except OpforgeError as error:
        notice(*describe_error(error, spellings))
        show(as_json, {"error": error.as_json()})
        raise typer.Exit(EXITS.get(type(error), Exit.SERVICE_FAULT)) from None


@contextmanager
def session(as_json: bool = False, spellings: Spellings = SHELL) -> Iterator["opforge.Client"]:
    """Show the result after the block, when the progress line has gone."""
    with failures(as_json, spellings), shown_progress() as listener, opforge.Client(on_progress=listener) as client:
        yield client


def command(app: typer.Typer, name: str = "", **settings: Any) -> Callable[[Callable[..., Shown]], None]:
    """Register a command that takes a client first, and gives what to show. It gains the flag `--json`."""

    def register(function: Callable[..., Shown]) -> None:
        def run(*, as_json: Json = False, **arguments: Any) -> None:
            with session(as_json) as client:
                value, lines = function(client, **arguments)
            show(as_json, value, lines)

        _, *own = signature(function).parameters.values()
        vars(run)["__signature__"] = Signature([*own, signature(run).parameters["as_json"]])
        app.command(name or function.__name__, help=function.__doc__, **settings)(run)

    return register
