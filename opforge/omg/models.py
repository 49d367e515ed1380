"""From the flags that describe a model to the files and options of a conversion."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from opforge.client.records import Check
from opforge.errors import InputError, invalid
from opforge.omg.aipp import AippOp
from opforge.omg.flags import items_of
from opforge.omg.shapes import shape_options
from opforge.specs import has_mappings

Options = dict[str, Any]

FRAMEWORKS = {"0": "caffe", "3": "tensorflow", "5": "onnx"}
# The service knows a file's role by its ending, and OMG by its flag.
ENDINGS = {"caffe": (".prototxt",), "tensorflow": (".pb", ".pbtxt"), "onnx": (".onnx",), "weight": (".caffemodel",)}
DTYPES = {"FP16": "float16", "FP32": "float32", "DOUBLE": "float64"} | {
    f"{sign}INT{bits}": f"{sign}int{bits}".lower() for sign in ("", "U") for bits in (8, 16, 32, 64)
}
LAYOUTS = ("NCHW", "NHWC", "ND", "NCDHW", "NDHWC")


def _framework(flags: Mapping[str, str]) -> str | None:
    if (number := flags.get("framework")) not in (None, *FRAMEWORKS):
        problem = f'"{number}" is not supported; use 0 for Caffe, 3 for TensorFlow or 5 for ONNX'
        raise invalid("unsupported_flag", "--framework", problem)
    return FRAMEWORKS.get(number or "")


def files_of(flags: Mapping[str, str]) -> dict[str, Path]:
    if "model" not in flags:
        raise invalid("bad_flag", "--model", "is missing; give the model's file, or --singleop")
    kind, files = _framework(flags), {}
    if "weight" in flags and kind not in (None, "caffe"):
        raise invalid("bad_flag", "--weight", "only a Caffe model has one; remove it, or use --framework=0")
    for flag, role in (("model", kind), ("weight", "weight")):
        if flag in flags:
            if not (path := Path(flags[flag]).expanduser()).is_file():
                raise invalid("missing_file", f"--{flag}", f'there is no file "{path}"')
            endings = ENDINGS.get(role or "", ("",))
            is_named = path.name.lower().endswith((*endings, ".zip"))
            files[path.name if is_named else path.name + endings[0]] = path
    return files


def mappings_of(flags: Mapping[str, str]) -> dict[str, Path]:
    """The folder may also hold an op's TE code, which is Python too."""
    files: dict[str, Path] = {}
    for folder in (Path(place).expanduser() for place in items_of(flags.get("plugin_path", ""))):
        if not folder.is_dir():
            raise invalid("missing_file", "--plugin_path", f'there is no folder "{folder}"')
        for path in sorted(folder.glob("*.py")):
            if has_mappings(path.read_bytes()) and not files.setdefault(path.name, path).samefile(path):
                raise invalid("bad_flag", "--plugin_path", f'two of its folders have a "{path.name}"; rename one')
    return files


def options_of(flags: Mapping[str, str]) -> Options:
    outputs = items_of(flags.get("out_nodes", ""))
    kind, layout = _framework(flags), flags.get("input_format", "ND").upper()
    if layout not in LAYOUTS or (kind == "caffe" and layout not in ("NCHW", "ND")):
        problem = f'"{layout}" is not supported; give the model\'s own layout'
        raise invalid("unsupported_flag", "--input_format", problem)
    options = {
        "format": kind,
        **shape_options(flags),
        "outputs": outputs,
        "output_dtype": _output_dtype(items_of(flags.get("output_type", "")), outputs),
        "target": flags.get("target"),
    }
    return {key: value for key, value in options.items() if value}


def _output_dtype(items: list[str], outputs: list[str]) -> str | dict[str, str]:
    dtypes = {}
    for node, _, kind in (item.rpartition(":") for item in items):
        if kind.upper() not in DTYPES:
            raise invalid("unsupported_flag", "--output_type", f'"{kind}" is not supported; use {", ".join(DTYPES)}')
        if not node and len(items) == 1:
            return DTYPES[kind.upper()]
        if node not in outputs:
            advice = 'give one type for all outputs, or "node:0:FP16" for each of those'
            raise invalid("bad_flag", "--output_type", f'"{node}" is not in --out_nodes; {advice}')
        dtypes[node] = DTYPES[kind.upper()]
    return dtypes


def with_aipp(options: Options, blocks: list[AippOp], layout: str, check: Callable[[Options], Check]) -> Options:
    """A block names its input by position, so this asks the service for the model's inputs."""
    shaped = options.get("inputs", [])
    found = check(options)
    inputs = _all_inputs(options, found)
    names = [entry["name"] for entry in inputs]
    default = "NHWC" if found.format == "tensorflow" else "NCHW"
    if (layout := layout.upper() or default) not in ("NCHW", "NHWC"):
        raise invalid("bad_flag", "--input_format", "must be NCHW or NHWC with --insert_op_conf")
    for block in blocks:
        position = _position(block, names)
        if not block.name and ("outputs" in options or (shaped and len(names) > 1)):
            own = [port.name for port in check({"format": found.format}).inputs]
            if position >= len(own) or own[position].removesuffix(":0") != names[position].removesuffix(":0"):
                cause = "--input_shape or --out_nodes gives the inputs other positions than the model does"
                raise block.refusal("related_input_rank", f"is ambiguous, as {cause}; use related_input_name")
        if "preprocess" in inputs[position]:
            raise block.refusal("related_input_rank", f'two blocks are for input "{names[position]}"; keep one')
        shape = found.inputs[position].shape or []
        steps = block.preprocess(names[position], shape, layout)
        if layout != default and shape[default.index("C")] in (1, 3, 4):
            problem = f'input "{names[position]}" of {shape} would be read as {default}, which fits it too'
            raise InputError("unsupported_flag", f"--input_format: {problem}; use a larger image")
        inputs[position] = inputs[position] | {"preprocess": steps}
    return options | {"inputs": inputs}


def with_float16_inputs(options: Options, names: list[str], check: Callable[[Options], Check]) -> Options:
    """The inputs keep their order, so this asks the service for them."""
    inputs = _all_inputs(options, check(options))
    places = {entry["name"].removesuffix(":0"): position for position, entry in enumerate(inputs)}
    for name in names:
        if (position := places.get(name.removesuffix(":0"))) is None:
            raise invalid("bad_flag", "--input_fp16_nodes", f'there is no input "{name}"; use {", ".join(places)}')
        if "preprocess" in inputs[position]:
            raise invalid("bad_flag", "--input_fp16_nodes", f'"{name}" takes bytes through AIPP; leave it out of one')
        inputs[position] = inputs[position] | {"dtype": "float16"}
    return options | {"inputs": inputs}


def _all_inputs(options: Options, found: Check) -> list[Options]:
    """Those that have a shape come first, by the names that it was given under."""
    shaped: list[Options] = options.get("inputs", [])
    return shaped + [{"name": port.name} for port in found.inputs[len(shaped) :]]


def _position(block: AippOp, names: list[str]) -> int:
    if block.name in names:
        return names.index(block.name)
    if block.name or block.rank not in range(len(names)):
        field = "related_input_name" if block.name else "related_input_rank"
        raise block.refusal(field, f"there is no such input; the model has {', '.join(names)}", "bad_aipp")
    return int(block.rank)


def check_report(name: str, found: Check) -> dict[str, Any]:
    """ATC's keys beside our own. Its `op` has only the nodes that fail."""
    failed = [node for node in found.nodes if "native" in (node.blocks or ["native"])]
    total = max(sum(found.node_types.values()), len(failed))
    ops = []
    for node in failed:
        cause = [{"code": node.code, "message": node.reason}]
        ops.append({"name": node.name, "type": node.type, "result": "failed", "cause": cause})
    counts = {"total": total, "pass": total - len(failed), "fail": len(failed)}
    result = "success" if found.converts["native"] else "failed"
    return {"name": name, "result": result, **counts, "op": ops, **found.model_dump()}
