"""`opforge tokens`"""

from typing import Annotated

import typer

import opforge
from opforge.commands.flags import Id, Json, group
from opforge.commands.output import moment, notice, show, table
from opforge.commands.session import Shown, command, session

commands = typer.Typer()
tokens = group(commands, "tokens", "List, create and revoke tokens.")


@command(tokens, "list")
def list_tokens(client: "opforge.Client") -> Shown:
    """List the tokens."""
    found = list(client.tokens())
    rows = ((t.id, ",".join(t.scopes), moment(t.expires_at), moment(t.revoked_at), t.name) for t in found)
    return {"items": found}, table("id scopes expires revoked name", rows, "no tokens")


@tokens.command()
def create(
    name: Annotated[str, typer.Argument(help="Who or what it is for.")],
    scopes: Annotated[list[str], typer.Option("--scope", help="read, build, code or admin.")],
    expires_in_days: Annotated[float | None, typer.Option(show_default="never")] = None,
    as_json: Json = False,
) -> None:
    """Make a token. It is the only thing on standard output, and is never shown again."""
    with session(as_json) as client:
        token = client.create_token(name, ",".join(scopes).split(","), expires_in_days)
    notice(f"made the token {token.id}; keep it now, as it is not shown again")
    show(as_json, token, [str(token.token)])


@command(tokens)
def revoke(client: "opforge.Client", token_id: Id) -> Shown:
    """Revoke a token at once."""
    client.revoke_token(token_id)
    return {"revoked": token_id}, [f"revoked {token_id}"]
