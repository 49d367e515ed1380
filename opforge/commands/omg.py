"""`opforge omg`"""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import typer

import opforge
from opforge.client.folders import replacing
from opforge.client.texts import read_json
from opforge.commands.builds import describe_check
from opforge.commands.flags import ANY_FLAGS, BUILDING, Json
from opforge.commands.output import notice, show
from opforge.commands.saving import Saved, save, save_batch, show_batch
from opforge.commands.session import Exit, failures, session
from opforge.commands.spellings import OMG
from opforge.errors import InputError, invalid
from opforge.omg import flags as omg_flags

commands = typer.Typer()

HELP = """Take the command line of Huawei's OMG or ATC, and build a bundle.

\b
--model=FILE --weight=FILE --framework=0|3|5   Caffe, TensorFlow or ONNX
--output=FOLDER
--input_shape="a:1,3,224,224;b:1,10" --input_format=NCHW|NHWC
--input_shape_range="a:[1~8,3,224,224]"        or -1 in --input_shape, with one of:
--dynamic_batch_size=1,4,8 --dynamic_image_size="224,224;448,448" --dynamic_dims="1,64;8,128"
--out_nodes="node:0;other:1" --output_type=FP16 --input_fp16_nodes="a;b"
--insert_op_conf=FILE          static AIPP, for NV12, NV21, RGB or grey images
--plugin_path=FOLDER           of @maps files
--mode=3 --check_report=FILE   only check the model
--singleop=FILE                in place of a model
--target, --name, --timeout and --force are as in `opforge convert`.
"""
Values = dict[str, str]


@commands.command(help=HELP, rich_help_panel=BUILDING, context_settings=ANY_FLAGS)
def omg(context: typer.Context, as_json: Json = False) -> None:
    with failures(as_json):
        flags = omg_flags.parse(context.args)
        values = flags.values
        if not context.args or values.keys() & {"help", "h"}:
            print(context.get_help())
            raise typer.Exit(0 if context.args else Exit.BAD_INPUT)
        timeout = _timeout(values)
        _check_mode(values)
    if flags.chips:
        result = f"a bundle for the target {values.get('target', 'host')}, not an .om file"
        notice(f"note: the result is {result}; ignoring {', '.join(flags.chips)}")
    if flags.ignored:
        notice(f"note: ignoring what only steers Huawei's compiler: {', '.join(flags.ignored)}")
    if "singleop" in values:
        _single_ops(values, timeout, as_json)
    else:
        _model(values, timeout, as_json)


def _timeout(values: Values) -> float | None:
    if "timeout" in values and not re.fullmatch(r"[0-9]+(\.[0-9]*)?", values["timeout"]):
        raise invalid("bad_flag", "--timeout", "give a number of seconds")
    return float(values["timeout"]) if "timeout" in values else None


def _check_mode(values: Values) -> None:
    if (mode := values.pop("mode", "0")) == "3":
        values["mode"] = mode
    elif mode != "0":
        raise invalid("unsupported_flag", "--mode", f'"{mode}" is not supported; use 0 to build, or 3 to check')
    elif "output" not in values:
        raise invalid("bad_flag", "--output", "is missing; name a folder for the result")
    for name in (name for name in (*omg_flags.MODEL_FLAGS, "name") if name in values and "singleop" in values):
        raise invalid("bad_flag", f"--{name}", "does not go with --singleop; remove one of them")


def _single_ops(values: Values, timeout: float | None, as_json: bool) -> None:
    with session(as_json) as client:
        if not isinstance(entries := read_json(Path(values["singleop"]).expanduser()), list):
            raise invalid("bad_request", "--singleop", "the file must hold a list of ops; put [ and ] around it")
        folder = Path(values["output"]).expanduser()
        bundles = save_batch(client, entries, values.get("target"), folder, "force" in values, timeout)
    show_batch(as_json, bundles)


def _model(values: Values, timeout: float | None, as_json: bool) -> None:
    from opforge.client.uploads import Uploads
    from opforge.omg import aipp, models, shapes

    with session(as_json, OMG) as client:
        files, options, mappings = models.files_of(values), models.options_of(values), models.mappings_of(values)
        blocks = aipp.read_aipp(Path(values["insert_op_conf"]).expanduser()) if "insert_op_conf" in values else []
        if "plugin_path" in values:
            taken = ", ".join(mappings) or "none"
            notice(f"note: C++ plugins are not loaded; the @maps files in --plugin_path are: {taken}")
        with Uploads(files | mappings) as uploads:
            check = partial(client.check, uploads, timeout=timeout)
            if shapes.may_share_dimensions(values, options):
                options = shapes.with_the_models_names(options, check({"format": options.get("format")}))
            if blocks:
                options = models.with_aipp(options, blocks, values.get("input_format", ""), check)
            if halves := omg_flags.items_of(values.get("input_fp16_nodes", "")):
                options = models.with_float16_inputs(options, halves, check)
            if values.keys() & {"mode", "check_report"}:
                report = models.check_report(Path(values["model"]).stem, found := check(options))
                with replacing(Path(values.get("check_report", "check_result.json")).expanduser()) as file:
                    file.write(json.dumps(report, indent=2).encode() + b"\n")
            saved = None if "mode" in values else _convert(client, uploads, options, values, timeout)
    if saved:
        return saved.show(as_json)
    show(as_json, report, describe_check(found, OMG))
    if not found.converts["native"]:
        raise typer.Exit(Exit.CHECK_FAILED)


def _convert(
    client: "opforge.Client", uploads: Any, options: dict[str, Any], values: Values, timeout: float | None
) -> Saved:
    """It is named after --output where C allows, so that two builds of one model link side by side."""
    folder = Path(values["output"].removesuffix(".om")).expanduser()
    name = values.get("name") or re.sub(r"\W+", "_", folder.name, flags=re.ASCII)
    try:
        job = client.submit_convert(uploads, options | {"name": name})
    except InputError as error:
        if error.code != "bad_name" or "name" in values:
            raise
        job = client.submit_convert(uploads, options)
    return save(client, client.wait(job, timeout=timeout), folder, "force" in values)
