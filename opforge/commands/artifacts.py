"""`opforge artifacts`"""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

import opforge
from opforge.commands.flags import Force, Id, Limit, Output, group
from opforge.commands.output import describe_bundle, moment, table, tensor
from opforge.commands.requests import parse_shape
from opforge.commands.saving import save
from opforge.commands.session import Shown, command

commands = typer.Typer()
artifacts = group(commands, "artifacts", "List, download, pin and delete what is in the cache.")
INPUTS_SHOWN = 3


@command(artifacts, "list")
def list_artifacts(
    client: "opforge.Client",
    op: Annotated[str | None, typer.Option(help="An op's name or alias.")] = None,
    shapes: Annotated[list[str] | None, typer.Option("--shape", help="An input's, as 8x128. Repeat it.")] = None,
    target: Annotated[str | None, typer.Option(help="One of `opforge targets`.")] = None,
    limit: Limit = 20,
) -> Shown:
    """List what is in the cache."""
    sizes = [parse_shape(shape, "--shape") for shape in shapes or ()]
    found = list(islice(client.artifacts(op, sizes, target), limit))
    return {"items": found}, table("id name for size created pinned inputs", map(_row, found), "no artifacts")


def _row(artifact: "opforge.Artifact") -> tuple[object, ...]:
    ports = artifact.manifest.get("inputs", [])
    inputs = " ".join([*map(tensor, ports[:INPUTS_SHOWN]), *["..."] * (len(ports) > INPUTS_SHOWN)])
    kind, pinned = artifact.manifest.get("target") or artifact.manifest.get("to"), "yes" if artifact.pinned else "no"
    return artifact.id, artifact.name, kind, decimal(artifact.size), moment(artifact.created_at), pinned, inputs


def _shown(artifact: "opforge.Artifact") -> Shown:
    heading = f"{artifact.name}: {decimal(artifact.size)}{', pinned' * artifact.pinned}, SHA-256 {artifact.sha256}"
    return artifact, [heading, *describe_bundle(artifact.manifest)]


@command(artifacts, "show")
def show_artifact(client: "opforge.Client", artifact_id: Id) -> Shown:
    """Show an artifact. With --json, that has its whole manifest."""
    return _shown(client.artifact(artifact_id))


@command(artifacts)
def download(client: "opforge.Client", artifact_id: Id, output: Output = None, force: Force = False) -> Shown:
    """Download a bundle."""
    saved = save(client, client.artifact(artifact_id), output, force)
    return saved.as_json(), saved.lines()


@command(artifacts)
def wheel(
    client: "opforge.Client",
    artifact_id: Id,
    folder: Annotated[Path, typer.Option("--output", "-o", help="The folder to save it in.")] = Path("dist"),
    version: Annotated[str | None, typer.Option(help="As 1.2.0.", show_default="from its target and hash")] = None,
) -> Shown:
    """Download a library as a Python wheel, and print its path."""
    path = client.download_wheel(artifact_id, folder, version=version)
    return {"output": str(path)}, [str(path)]


@command(artifacts)
def pin(client: "opforge.Client", artifact_id: Id) -> Shown:
    """Keep an artifact from being evicted or deleted."""
    return _shown(client.pin(artifact_id))


@command(artifacts)
def unpin(client: "opforge.Client", artifact_id: Id) -> Shown:
    """Let an artifact be evicted again."""
    return _shown(client.unpin(artifact_id))


@command(artifacts)
def delete(client: "opforge.Client", artifact_id: Id) -> Shown:
    """Delete an artifact."""
    client.delete_artifact(artifact_id)
    return {"deleted": artifact_id}, [f"deleted {artifact_id}"]
