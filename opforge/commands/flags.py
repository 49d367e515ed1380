"""Flags that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

BUILDING, MANAGING = "Build", "Look up and manage"
ANY_FLAGS = {"ignore_unknown_options": True, "allow_extra_args": True}

Json = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as JSON.")]
Timeout = Annotated[
    float | None, typer.Option(min=0, metavar="SECONDS", help="Stop waiting after this long. The job goes on.")
]
Limit = Annotated[int, typer.Option(min=1, help="The most to list, the newest first.")]
InProject = Annotated[str | None, typer.Option(help="For an admin of the whole service: list only this project's.")]
Id = Annotated[str, typer.Argument(metavar="ID")]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="A folder to unpack the bundle in, or a .zip.", show_default="build/NAME"),
]
Force = Annotated[bool, typer.Option("--force", help="Replace files in the output that opforge did not write.")]
Target = Annotated[str | None, typer.Option("--target", "-t", help="One of `opforge targets`.", show_default="host")]
Name = Annotated[str | None, typer.Option(help="A C identifier: the prefix of the library's symbols.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any other key of the request, as tune=30 or verify.rtol=1e-3."),
]


class _ListsByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_bare = not args or (args[0].startswith("-") and args[0] != "--help")
        return super().parse_args(ctx, ["list", *args] if is_bare else args)


def group(parent: typer.Typer, name: str, summary: str) -> typer.Typer:
    """With no command of the group named, it runs `list`."""
    app = typer.Typer(help=summary, cls=_ListsByDefault)
    parent.add_typer(app, name=name, rich_help_panel=MANAGING)
    return app
