"""`opforge dataset`"""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer

from opforge.commands import requests
from opforge.commands.flags import BUILDING, Json
from opforge.commands.output import columns, show, tensor
from opforge.commands.session import failures
from opforge.dtypes import DType
from opforge.errors import invalid

commands = typer.Typer()
NOT_IN_NUMPY = ("bfloat16", "int4", "uint4")


@commands.command(rich_help_panel=BUILDING)
def dataset(
    folders: Annotated[list[Path], typer.Argument(help="For each input, a folder of images or .npy files.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", "-i", metavar="SHAPE", help="As 1x3x224x224 or 1x224x224x3:uint8. One for each folder."
        ),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("dataset.npz"),
    fit: Annotated[
        Literal["stretch", "crop", "pad"], typer.Option(help="How an image gets the input's proportions.")
    ] = "stretch",
    reverse_channels: Annotated[bool, typer.Option("--reverse-channels", help="BGR in place of RGB.")] = False,
    mean: Annotated[str, typer.Option(metavar="R,G,B", help="Subtracted from pixels of 0 to 255.")] = "",
    std: Annotated[str, typer.Option(metavar="R,G,B", help="What they are then divided by.")] = "",
    labels: Annotated[
        str, typer.Option(metavar="FILE|folders", help="Lines such as `cat.jpg 281`, or a subfolder for each class.")
    ] = "",
    expected: Annotated[
        list[Path] | None,
        typer.Option(metavar="FOLDER", help="The source framework's results, as .npy files. One for each output."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only so many samples, from all over.")] = None,
    as_json: Json = False,
) -> None:
    """Make a dataset.npz, which checks a build and calibrates int8. It needs no service."""
    from opforge.datasets.folders import labels_by_folder, labels_in, matched
    from opforge.datasets.images import ImageSteps
    from opforge.datasets.writing import Column, write_dataset

    with failures(as_json):
        if output.suffix.lower() != ".npz":
            raise invalid("bad_request", "--output", f'"{output}" is no .npz file; name one, such as dataset.npz')
        ports = list(map(_port, inputs)) if inputs else [(None, None) for _ in folders]
        if len(ports) != len(folders):
            raise invalid("bad_request", "--input", f"give one for each of the {len(folders)} folders, in their order")
        steps = ImageSteps(fit, reverse_channels, _numbers(mean, "--mean"), _numbers(std, "--std"))
        names, files = matched([*folders, *(expected or ())], limit)
        arrays = {f"input_{at}": Column(files[at], *port) for at, port in enumerate(ports)}
        arrays |= {f"output_{at}": Column(each) for at, each in enumerate(files[len(folders) :])}
        classes = []
        if labels:
            is_word = labels == "folders"
            classes = labels_by_folder(folders[0], names) if is_word else labels_in(Path(labels), names, files[0])
        written = write_dataset(output, arrays, steps, classes)
    lines = [f"  {line}" for line in columns((each["name"], tensor(each)) for each in written)]
    found = {"output": output, "samples": len(names), "arrays": written}
    show(as_json, found, [f"{len(names)} sample{'s' * (len(names) > 1)}, saved to {output}", *lines])


def _port(text: str) -> tuple[tuple[int, ...] | None, str | None]:
    """It may have the input's name in front, as for `convert`."""
    sizes, _, dtype = text.rpartition("=")[2].partition(":")
    shape = requests.parse_shape(sizes, "--input")
    if None in shape:
        raise invalid("bad_shape", "--input", f'"{text}" has an open size; all samples have one shape, so give it')
    if dtype and (DType(dtype).kind == "other" or dtype in NOT_IN_NUMPY):
        raise invalid("bad_dtype", "--input", f'"{dtype}" is no dtype of NumPy; use one such as float32 or uint8')
    return tuple(size or 0 for size in shape), dtype or None


def _numbers(text: str, flag: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.strip("[]() ").replace(",", " ").split()))
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise invalid("bad_request", flag, f'"{text}" is no list of numbers; write it as 127.5 or 123.7,116.3,103.5')
    if flag == "--std" and 0 in numbers:
        raise invalid("bad_request", flag, "must not be 0, since the pixels are divided by it")
    return numbers
