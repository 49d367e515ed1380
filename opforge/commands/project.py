"""`opforge build`"""

from pathlib import Path
from typing import Annotated

import typer

from opforge.commands.flags import BUILDING, Force, Json, Timeout
from opforge.commands.output import columns, notice, show
from opforge.commands.session import session
from opforge.commands.spellings import PROJECT

commands = typer.Typer()


@commands.command(rich_help_panel=BUILDING)
def build(
    names: Annotated[list[str] | None, typer.Argument(help="Only these ops and models.")] = None,
    locked: Annotated[bool, typer.Option("--locked", help="Exit with 1 if anything differs from the lock.")] = False,
    targets: Annotated[list[str] | None, typer.Option("--target", "-t", help="Only this target or export.")] = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", show_default="the nearest opforge.toml")] = None,
    force: Force = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Build the ops and models of an opforge.toml, and write opforge.lock."""
    from opforge.project import building, config

    with session(as_json, PROJECT) as client:
        project = config.Project(file or config.find_project())
        entries = project.select(names or (), targets or ())
        outcomes = building.build(client, project, entries, locked, force, timeout)
    items, rows = [], []
    for each in outcomes:
        state = "not locked" if not each.locked else "changed" if each.is_changed else "unchanged"
        items.append({"name": each.key, "output": each.output, "lock": state, "job": each.job})
        verification = each.job.artifact.manifest["verification"] if each.job.artifact else {}
        verified = "verified" if verification.get("status") == "passed" else "not verified"
        rows.append((each.output, "cached" if each.job.cached else "built", verified, state))
        if not each.locked:
            notice(f"note: {each.key} is tuned by timing, so it is left out of {project.lock}")
    show(as_json, {"items": items}, columns(rows))
