"""`opforge compile`, `convert` and `check`"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import opforge
from opforge.commands import requests
from opforge.commands.flags import BUILDING, Force, Json, Name, Output, Settings, Target, Timeout
from opforge.commands.output import describe_bundle, describe_nodes, show
from opforge.commands.saving import DEFAULT_FOLDER, save, save_batch, show_batch
from opforge.commands.session import Exit, session
from opforge.commands.spellings import COMPILE, CONVERT, Spellings, respelled
from opforge.errors import InputError

commands = typer.Typer()
LONE_NUMBER = re.compile(r".+=\d+")

Files = Annotated[
    list[Path],
    typer.Argument(help="The model's files or folder, or a Hugging Face folder; any sample.npz and @maps files."),
]
Kind = Annotated[Literal["native", "tvm", "onnx", "openvino"] | None, typer.Option("--to", show_default="native")]
ModelInputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input", "-i", metavar="NAME=SHAPE", help="As x=1x3x224x224 or x=batch,8:int32; or JSON. Repeat it."
    ),
]
Values = Annotated[
    list[str] | None,
    typer.Option(
        "--value", metavar="NAME=VALUE", help="Make an input a constant, as sr=16000 or size=[1,3]. Repeat it."
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option(
        "--dim", "-d", metavar="NAME=RANGE", help="As tokens=1..512 or width=32..1280,step=32,typical=640. Repeat it."
    ),
]
Tensors = Annotated[
    list[str] | None, typer.Option("--output-tensor", metavar="NAME", help="A tensor to give as an output. Repeat it.")
]
State = Annotated[
    list[str] | None,
    typer.Option(
        metavar="INPUT=OUTPUT", help="Keep an output for the next run's input, as 'past.*=present.*'. Repeat it."
    ),
]
Options = Annotated[str, typer.Option(metavar="JSON", help="The options of /convert, as text or in a file.")]
Precision = Annotated[str | None, typer.Option(metavar="bfloat16|int8|int4", help="Lower a float model's precision.")]
Dataset = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A .npz of samples, which checks the build and calibrates int8.")
]
Weights = Annotated[
    Literal["auto", "embedded", "file"] | None,
    typer.Option(help="Keep the weights in the library, or in a file beside it.", show_default="auto, by their size"),
]
MinCosine = Annotated[float | None, typer.Option(help="Keep layers in float until each output's cosine is this high.")]
MaxDrop = Annotated[float | None, typer.Option(help="Keep layers in float until top-1 drops by no more than this.")]


@commands.command("compile", rich_help_panel=BUILDING)
def compile_op(
    op: Annotated[
        str, typer.Argument(help="An op's name, a .py file, or JSON of a spec or a list: text, a file or -.")
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", "-i", metavar="SHAPE", help="As 8x128 or rows,128:float16; or JSON. One for each input."
        ),
    ] = None,
    dims: Dims = None,
    attrs: Annotated[list[str] | None, typer.Option("--attr", "-a", metavar="KEY=VALUE", help="As axis=1.")] = None,
    entry: Annotated[
        str | None, typer.Option(metavar="NAME", help="What to build of TVM code.", show_default="its last definition")
    ] = None,
    to: Annotated[Literal["native", "tvm"] | None, typer.Option("--to", show_default="native")] = None,
    target: Target = None,
    name: Name = None,
    settings: Settings = None,
    output: Output = None,
    force: Force = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Build a library for one op, as in: opforge compile exp --input 8x128"""
    with session(as_json, COMPILE) as client:
        given = requests.op_request(op)
        if is_batch := isinstance(given, list):
            if inputs or dims or attrs or entry or to or name or settings:
                raise InputError(
                    "bad_request",
                    "a list of specs takes no --input, --dim, --attr, --entry, --to, --name or --set; edit it",
                )
            bundles = save_batch(client, given, target, output or DEFAULT_FOLDER, force, timeout)
        else:
            flags = {
                "inputs": list(map(requests.op_input, inputs or ())),
                "entry": entry,
                "to": to,
                "target": target,
                "name": name,
            }
            spec = requests.amended(requests.with_dims(requests.amended(given, flags, ()), dims or ()), {}, settings)
            if not spec.keys() & {"inputs", "language"}:
                raise InputError("bad_request", "the op has no inputs; give each one's shape, as --input 8x128")
            if attrs:
                spec["attrs"] = requests.amended(spec.get("attrs", {}), {}, ()) | requests.attributes(attrs)
            bundles = [save(client, client.compile(spec, timeout=timeout), output, force)]
    show_batch(as_json, bundles) if is_batch else bundles[0].show(as_json)


def _options(
    text: str,
    inputs: list[str] | None,
    dims: list[str] | None,
    values: list[str] | None,
    settings: list[str] | None,
    **flags: Any,
) -> requests.Request:
    flags["inputs"] = list(map(requests.model_input, inputs or ()))
    request = requests.with_dims(requests.amended(requests.json_or_file(text, "--options"), flags, ()), dims or ())
    return requests.amended(requests.with_values(request, values or ()), {}, settings)


@contextmanager
def _doubting_shapes(inputs: Sequence[str]) -> Iterator[None]:
    """`--input sr=16000` gives a shape, and may well have meant a value."""
    try:
        yield
    except InputError as error:
        for text in filter(LONE_NUMBER.fullmatch, inputs if error.code == "bad_shape" else ()):
            error.message += f"\nhint: --input {text} is a shape; to give that value, write --value {text}"
        raise


@commands.command(rich_help_panel=BUILDING)
def convert(
    files: Files,
    output: Output = None,
    to: Kind = None,
    inputs: ModelInputs = None,
    dims: Dims = None,
    values: Values = None,
    tensors: Tensors = None,
    state: State = None,
    target: Target = None,
    name: Name = None,
    precision: Precision = None,
    weights: Weights = None,
    dataset: Dataset = None,
    min_cosine: MinCosine = None,
    max_top1_drop: MaxDrop = None,
    options: Options = "{}",
    settings: Settings = None,
    force: Force = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Build a library, a TVM module, or an ONNX or OpenVINO file, from a model."""
    with session(as_json, CONVERT) as client, _doubting_shapes(inputs or ()):
        goal = {"min_cosine": min_cosine, "max_top1_drop": max_top1_drop}
        settings = [f"accuracy.{key}={share}" for key, share in goal.items() if share is not None] + (settings or [])
        flags = {"to": to, "outputs": tensors, "target": target, "name": name, "precision": precision}
        asked = _options(options, inputs, dims, values, settings, weights=weights, state=requests.state(state), **flags)
        saved = save(client, client.convert(files, asked, dataset=dataset, timeout=timeout), output, force)
    saved.show(as_json)


def describe_check(found: "opforge.Check", spellings: Spellings) -> list[str]:
    report = found.model_dump(exclude_none=True)
    counts = report["node_types"]
    lines = [f"{report['format']}: {sum(counts.values())} nodes of {len(counts)} types"]
    lines += describe_bundle({side: report[side] for side in ("inputs", "outputs")})
    for kind, converts in report["converts"].items():
        problem = report["problems"].get(kind)
        first = next((other for other, same in report["problems"].items() if same == problem), kind)
        cause = (problem or "see the nodes below") if first == kind else f"as for {first}"
        lines.append(f"{kind}: converts" if converts else f"{kind}: does not convert: {cause}")
    return [respelled(line, spellings) for line in lines + describe_nodes(report["nodes"])]


@commands.command(rich_help_panel=BUILDING)
def check(
    files: Files,
    to: Kind = None,
    inputs: ModelInputs = None,
    dims: Dims = None,
    values: Values = None,
    tensors: Tensors = None,
    state: State = None,
    options: Options = "{}",
    settings: Settings = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """List a model's inputs and outputs, and what would not convert. Exits with 1 if it would not."""
    with session(as_json, CONVERT) as client:
        asked = _options(options, inputs, dims, values, settings, to=to, outputs=tensors, state=requests.state(state))
        found = client.check(files, asked, timeout=timeout)
    show(as_json, found, describe_check(found, CONVERT))
    if not found.converts.get(str(asked.get("to")), found.converts["native"]):
        raise typer.Exit(Exit.CHECK_FAILED)
