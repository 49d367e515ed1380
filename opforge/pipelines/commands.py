"""`opforge pipeline`"""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

import opforge
from opforge.client.texts import read_json
from opforge.commands.flags import Force, Id, Json, Limit, Timeout, group
from opforge.commands.output import columns, moment, notice, show, table
from opforge.commands.saving import save
from opforge.commands.session import Exit, Shown, command, session
from opforge.pipelines.tables import Table

commands = typer.Typer()
pipeline = group(commands, "pipeline", "Run PaddleCV configs on images and video, and manage the stored ones.")

FILES_HELP = "A folder with what the config names, or one such file. The config's own folder is searched last."
Files = Annotated[list[str] | None, typer.Option("--files", "-f", metavar="[NAME=]PATH", help=FILES_HELP)]
OUTPUT_HELP = "A folder for the pictures and result.json, or a .zip."
Output = Annotated[Path | None, typer.Option("--output", "-o", help=OUTPUT_HELP, show_default="build/results")]


def _stored(
    client: "opforge.Client", config: Path, files: list[str] | None, timeout: float | None
) -> "opforge.Pipeline":
    return client.create_pipeline(config, _named(files), timeout=timeout)


def _named(files: list[str] | None) -> list[Any]:
    return [each.partition("=")[::2] if "=" in each and not Path(each).exists() else each for each in files or ()]


@pipeline.command()
def run(
    config: Annotated[Path, typer.Argument(help="A YAML file, or the id of a stored pipeline.")],
    images: Annotated[list[Path], typer.Argument(help="Images, videos, zips and folders.")],
    files: Files = None,
    inputs: Annotated[Path | None, typer.Option(help="A JSON file with values such as that of input.bbox.")] = None,
    output: Output = None,
    force: Force = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Run a config, and print a record for each image or frame. If any has an error, the exit code is 2."""
    with session(as_json) as client:
        is_id = re.fullmatch("[0-9a-f]{28}", str(config)) and not config.exists()
        stored = client.pipeline(str(config)) if is_id else _stored(client, config, files, timeout)
        job = client.run_pipeline(stored, images, inputs=inputs and read_json(inputs), timeout=timeout)
        saved = save(client, job, output, force)
    show(as_json, saved.as_json(), (line for record in job.result for line in _lines(record)))
    failed = (record for record in job.result if "error" in record)
    errors = [f"error: {Table.of(record).title}: {record['error']['message']}" for record in failed]
    notice(*(f"notice: {each}" for each in stored.notices), *errors, f"saved to {saved.path}")
    if errors:
        raise typer.Exit(Exit.BAD_INPUT)


def _lines(record: Mapping[str, Any]) -> Iterator[str]:
    if "error" not in record:
        found = Table.of(record)
        yield found.title
        rows = columns([[key.upper() for key in found.columns], *found.rows]) if found.rows else []
        yield from (f"  {line}" for line in [*rows, *columns(found.facts.items())] or ["nothing found"])


def _shown(stored: "opforge.Pipeline") -> Shown:
    facts = [("id", stored.id), ("name", stored.name), ("keys", ", ".join(stored.keys))]
    facts += [("step", f"{each['name']}: {each['type']}({', '.join(each['inputs'])})") for each in stored.steps]
    facts += [("build", "{step} {shapes}: {status}".format(**each)) for each in getattr(stored, "builds", ())]
    return stored, columns([*facts, *(("notice", each) for each in stored.notices)])


@command(pipeline)
def add(client: "opforge.Client", config: Path, files: Files = None, timeout: Timeout = None) -> Shown:
    """Check a config and store it with its files, for the dashboard and for others."""
    return _shown(_stored(client, config, files, timeout))


@command(pipeline)
def index(
    client: "opforge.Client",
    config: Annotated[Path, typer.Argument(help="A YAML file whose FeatureExtractionOp has an Index.")],
    gallery: Annotated[Path, typer.Argument(help="Images, each labelled by its folder in here, or by its own name.")],
    files: Files = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder for the two files.")] = Path("build/index"),
    force: Force = False,
    timeout: Timeout = None,
) -> Shown:
    """Build the index and the id map that a config names, from a folder of images."""
    from opforge.pipelines.galleries import build_index

    built = build_index(client, config, _named(files), gallery, output, force, timeout)
    notice(*(f"notice: left out {name}: {cause}" for name, cause in built["left_out"].items()))
    return built, [f"saved {built['images']} images of {built['labels']} labels to {' and '.join(built['files'])}"]


@command(pipeline, "list")
def list_pipelines(client: "opforge.Client", limit: Limit = 20) -> Shown:
    """List the stored pipelines."""
    found = list(islice(client.pipelines(), limit))
    rows = ((each.id, each.name, moment(each.created_at), " ".join(each.keys)) for each in found)
    return {"items": found}, table("id name created keys", rows, "no pipelines")


@command(pipeline, "show")
def show_pipeline(client: "opforge.Client", pipeline_id: Id) -> Shown:
    """Show a pipeline's steps, and the builds that its runs have started."""
    return _shown(client.pipeline(pipeline_id))


@command(pipeline)
def delete(client: "opforge.Client", pipeline_id: Id) -> Shown:
    """Delete a pipeline and its files."""
    client.delete_pipeline(pipeline_id)
    return {"deleted": pipeline_id}, [f"deleted {pipeline_id}"]


@command(pipeline)
def steps(client: "opforge.Client") -> Shown:
    """List the steps and entries that a config may use."""
    found = client.steps()
    rows = ((each["name"], each["kind"], each["summary"]) for each in found)
    return {"items": found}, table("name kind summary", rows, "no steps")
