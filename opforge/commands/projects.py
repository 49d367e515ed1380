"""`opforge projects` and `opforge audit`"""

from itertools import islice
from typing import Annotated

import typer
from pydantic import ByteSize

import opforge
from opforge.commands.flags import MANAGING, InProject, Limit, group
from opforge.commands.output import moment, table
from opforge.commands.session import Shown, command

commands = typer.Typer()
projects = group(commands, "projects", "List the service's projects, and set their quotas.")


def _table(found: list["opforge.Project"]) -> list[str]:
    def size(count: int | None) -> str:
        return "none" if count is None else ByteSize(count).human_readable()

    return table("name used quota", ((x.name, size(x.used_bytes), size(x.quota_bytes)) for x in found), "no projects")


@command(projects, "list")
def list_projects(client: "opforge.Client") -> Shown:
    """List the projects, with what each stores."""
    found = client.projects()
    return {"items": found}, _table(found)


@command(projects)
def quota(
    client: "opforge.Client",
    name: str,
    size: Annotated[str, typer.Argument(help='Such as 50GiB, or "default" for the service\'s.')],
) -> Shown:
    """Set how much a project may store."""
    project = client.set_quota(name, None if size == "default" else size)
    return project, _table([project])


@command(commands, rich_help_panel=MANAGING)
def audit(
    client: "opforge.Client",
    action: Annotated[str | None, typer.Option(help="Such as made, revoked, pinned or deleted.")] = None,
    kind: Annotated[str | None, typer.Option(help="token, artifact, op, pipeline, job or project.")] = None,
    project: InProject = None,
    limit: Limit = 50,
) -> Shown:
    """Show who made, revoked, pinned or deleted what."""
    found = list(islice(client.audit(action, kind, project), limit))
    rows = (
        (moment(x.created_at), x.project, x.by.name, x.action, x.subject.kind, x.subject.id, x.subject.name)
        for x in found
    )
    return {"items": found}, table("when project by action kind id name", rows, "nothing is on record")
