"""`opforge ops`, `targets` and `formats`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import opforge
from opforge.client.texts import read_text
from opforge.commands.flags import MANAGING, group
from opforge.commands.output import columns, table
from opforge.commands.session import Shown, command

commands = typer.Typer()
ops = group(commands, "ops", "List the ops, and save your own for the team.")
OpName = Annotated[str, typer.Argument(metavar="NAME")]
OpFile = Annotated[Path, typer.Argument(help="A custom op's Python file.")]
SavedName = Annotated[str | None, typer.Option(show_default="the file's")]
Search = Annotated[str, typer.Option("--search", "-s", help="Text in a name, an alias or a summary.")]


@command(ops, "list")
def list_ops(client: "opforge.Client", search: Search = "") -> Shown:
    """List the ops."""
    every = client.ops()
    found = [op for op in every if search.lower() in f"{op['name']} {op['aliases']} {op.get('summary')}".lower()]
    rows = ((op["name"], op.get("summary")) for op in found)
    return {"items": found}, table("name summary", rows, f'no op matches "{search}"')


def _describe(op: dict[str, Any]) -> list[str]:
    rows = [(key, ", ".join(op[key])) for key in ("aliases", "inputs", "dtypes", "kernels") if op.get(key)]
    for name, attr in op.get("attrs", {}).get("properties", {}).items():
        default = f"={json.dumps(attr['default'])}" if "default" in attr else " (required)"
        choices = f", one of {', '.join(map(str, attr['enum']))}" if "enum" in attr else ""
        rows.append(("attr", f"{name}{default}{choices}"))
    rows += [("maps", f"{each['format']} {each['type']}") for each in op.get("maps", ())]
    heading = ": ".join(filter(None, [op["name"], op.get("summary")]))
    return [heading, *(f"  {line}" for line in columns(rows)), *op.get("source", "").expandtabs().splitlines()]


@command(ops, "show")
def show_op(client: "opforge.Client", name: OpName) -> Shown:
    """Show an op's inputs, dtypes and attrs."""
    op = client.op(name)
    return op, _describe(op)


@command(ops)
def save(client: "opforge.Client", file: OpFile, name: SavedName = None) -> Shown:
    """Save a custom op, which then compiles by name and maps nodes in every conversion."""
    op = client.save_op(name or file.stem, read_text(file))
    return op, _describe(op)


@command(ops)
def delete(client: "opforge.Client", name: OpName) -> Shown:
    """Delete a saved op."""
    client.delete_op(name)
    return {"deleted": name}, [f"deleted {name}"]


@command(commands, rich_help_panel=MANAGING)
def targets(client: "opforge.Client") -> Shown:
    """List what the service builds for, and how it verifies each."""
    found = client.targets()
    rows = ((each["name"], each["runs"] or "no", _target_summary(each)) for each in found)
    return {"items": found}, table("name verified summary", rows, "no targets")


def _target_summary(target: dict[str, Any]) -> str:
    return "; ".join(filter(None, ["(host) " * target["host"] + target["summary"], target["caveat"]]))


@command(commands, rich_help_panel=MANAGING)
def formats(client: "opforge.Client") -> Shown:
    """List the model formats. With --json, that has their node types."""
    found = client.formats()
    rows = ((each["name"], len(each["nodes"]), each["summary"]) for each in found)
    return {"items": found}, table("name node-types summary", rows, "no formats")
