"""`opforge tokens`"""

from typing import Annotated

import typer

import opforge
from opforge.commands.flags import Id, InProject, Json, group
from opforge.commands.output import moment, notice, show, table
from opforge.commands.session import Shown, command, session

commands = typer.Typer()
tokens = group(commands, "tokens", "List, create and revoke tokens.")


@command(tokens, "list")
def list_tokens(client: "opforge.Client", project: InProject = None) -> Shown:
    """List the tokens."""
    found = list(client.tokens(project))
    rows = ((t.id, ",".join(t.scopes), moment(t.expires_at), moment(t.revoked_at), t.project, t.name) for t in found)
    return {"items": found}, table("id scopes expires revoked project name", rows, "no tokens")


@tokens.command()
def create(
    name: Annotated[str, typer.Argument(help="Who or what it is for.")],
    scopes: Annotated[list[str], typer.Option("--scope", help="read, build, code or admin.")],
    expires_in_days: Annotated[float | None, typer.Option(show_default="never")] = None,
    project: Annotated[str | None, typer.Option(help="A new name makes a project.", show_default="your own")] = None,
    as_json: Json = False,
) -> None:
    """Make a token. It is the only thing on standard output, and is never shown again."""
    with session(as_json) as client:
        token = client.create_token(name, ",".join(scopes).split(","), expires_in_days, project=project)
    notice(f"made the token {token.id} of the project {token.project}; keep it now, as it is not shown again")
    show(as_json, token, [str(token.token)])


@command(tokens)
def revoke(
    client: "opforge.Client",
    token_id: Id,
    force: Annotated[bool, typer.Option("--force", help="Even if it is its project's last admin token.")] = False,
) -> Shown:
    """Revoke a token at once."""
    client.revoke_token(token_id, force=force)
    return {"revoked": token_id}, [f"revoked {token_id}"]
