"""`opforge run`"""

import statistics
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import opforge
from opforge.commands.flags import BUILDING, Json
from opforge.commands.output import columns, show, tensor
from opforge.commands.session import failures
from opforge.errors import InputError

commands = typer.Typer()
VALUES_SHOWN = 6


@commands.command(rich_help_panel=BUILDING)
def run(
    bundle: Annotated[Path, typer.Argument(help="A native bundle's folder or zip.")],
    inputs: Annotated[
        list[str] | None, typer.Argument(help="A .npy file for each input, in order or as NAME=FILE; or one .npz.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder for output_0.npy and so on, a .npz, or a .npy.")
    ] = None,
    threads: Annotated[int, typer.Option(min=0, max=1024, help="0 means one for each core.")] = 0,
    repeat: Annotated[int, typer.Option(min=0, help="Run it this many more times, and show the median time.")] = 0,
    as_json: Json = False,
) -> None:
    """Run a bundle on NumPy files, on this machine. It needs no service."""
    from opforge.commands.arrays import read_inputs, write_outputs

    with failures(as_json), opforge.load(bundle, threads) as loaded:
        arrays = read_inputs(inputs or [], loaded.manifest["inputs"])
        try:
            results = loaded(*arrays)
        except ValueError as error:
            raise InputError("bad_input", str(error)) from None
        except RuntimeError as error:
            raise InputError("run_failed", str(error)) from None
        times = [_milliseconds(loaded, arrays) for _ in range(repeat)]
        files = write_outputs(results, output) if output else [None] * len(results)
    ports = [
        {"name": port["name"], "dtype": port["dtype"], "shape": list(array.shape), "file": file}
        for port, array, file in zip(loaded.manifest["outputs"], results, files, strict=True)
    ]
    median = statistics.median(times) if times else None
    lines = columns((port["name"], tensor(port), _start(array)) for port, array in zip(ports, results, strict=True))
    lines += [f"saved to {output}"] if output else []
    lines += [f"{median:.4g} ms, the median of {repeat} runs"] if times else []
    show(as_json, {"outputs": ports, "milliseconds": median}, lines)


def _milliseconds(loaded: "opforge.Bundle", arrays: list[Any]) -> float:
    start = time.perf_counter()
    loaded(*arrays)
    return (time.perf_counter() - start) * 1000


def _start(array: Any) -> str:
    first = array.flat[:VALUES_SHOWN].tolist()
    values = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in first]
    return " ".join(values + ["..."] * (array.size > VALUES_SHOWN))
