"""Short programs that fetch an artifact and run it. No name from a model is in them: only the artifact's C name."""

import json
import math
import re
import shlex
from dataclasses import dataclass

from opforge.manifest import Manifest, Port

# For a dynamic dimension after the first. Most image networks take it.
SOME_SIZE = 224


@dataclass(frozen=True)
class Snippet:
    title: str
    language: str
    code: str
    file: str
    command: str


def fetching(name: str, url: str) -> str:
    """Shell lines that end in the unpacked bundle's folder."""
    download = f'curl --fail -o {name}.zip -H "Authorization: Bearer $OPFORGE_TOKEN" \\\n  {shlex.quote(url)}'
    return f"{download}\nunzip -o -d {name} {name}.zip && cd {name}"


def snippets_of(manifest: Manifest, example: str) -> list[Snippet]:
    """`example` is the bundle's example.c, if any. Its first comment says how the target's system builds it."""
    found, manifest = [], _at_least_sizes(manifest) if manifest.state else manifest
    if is_wasm(manifest):
        found.append(Snippet("JavaScript", "js", _javascript(manifest), "main.mjs", "node main.mjs"))
    elif manifest.library or manifest.model:
        found.append(Snippet("Python", "python", _python(manifest), "main.py", "python main.py"))
    if line := re.search(r"^ \* +(.* example\.c .*)", example, re.MULTILINE):
        command = re.sub(r"\bexample\b(?!\.lib)", "main", line[1])
        found.append(Snippet("C", "c", _c(manifest), "main.c", command))
    return found


def _at_least_sizes(manifest: Manifest) -> Manifest:
    """The largest may not follow on from an empty state."""
    least, twin = {each.name: each.min for each in manifest.dims or ()}, manifest.model_copy(deep=True)
    for each in twin.dims or ():
        each.max = each.min
    for port in (port for port in twin.inputs if port.axes and port.shape):
        port.shape = [least.get(name or "", size) for name, size in zip(port.axes or (), port.shape or (), strict=True)]
    return twin


def is_wasm(manifest: Manifest) -> bool:
    return (manifest.library or "").endswith(".wasm")


_PYTHON = {
    "native": ("from opforge_bundle import Bundle", "with Bundle() as bundle:\n    outputs = bundle(*inputs)"),
    "tvm": (
        "import tvm_ffi",
        'module = tvm_ffi.load_module("./{library}")\n'
        "outputs = [np.empty(shape, dtype) for shape, dtype in zip(module.output_shapes(*inputs), {dtypes})]\n"
        "module.main(*inputs, *outputs)",
    ),
    "onnx": (
        "import onnxruntime",
        'session = onnxruntime.InferenceSession("model.onnx")\n'
        "names = [port.name for port in session.get_inputs()]\n"
        "outputs = session.run(None, dict(zip(names, inputs)))",
    ),
    "openvino": (
        "import openvino",
        'model = openvino.compile_model("model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})\n'
        "outputs = model(inputs).values()",
    ),
}


def _ones(port: Port) -> str:
    given = [None] if port.shape is None else port.shape
    sizes = [(SOME_SIZE if axis else 1) if size is None else size for axis, size in enumerate(given)]
    note = "  # The model leaves sizes open: choose your own." if None in given else ""
    note = note or "  # The manifest has the ranges of these sizes." * any(port.axes or ())
    return f"    np.ones({sizes}, {port.dtype!r}),{note}\n".replace("'", '"')


def _with_bits_for_bfloat16(manifest: Manifest) -> Manifest:
    """NumPy hands no bfloat16 to DLPack."""
    twin = manifest.model_copy(deep=True)
    for port in twin.inputs + twin.outputs:
        port.dtype = port.dtype.replace("bfloat", "uint")
    return twin


def _python(manifest: Manifest) -> str:
    imports, run = _PYTHON[manifest.to]
    if manifest.to == "tvm":
        manifest = _with_bits_for_bfloat16(manifest)
        run = run.format(library=manifest.library, dtypes=json.dumps([port.dtype for port in manifest.outputs]))
    # NumPy knows the name once this is imported.
    imports += "\nimport ml_dtypes" * any(port.dtype == "bfloat16" for port in manifest.inputs)
    return f"""\
import numpy as np
{imports}

inputs = [
{"".join(map(_ones, manifest.inputs))}]
{run}
for output in outputs:
    print(output.dtype, output.shape, output.ravel()[:4])
"""


def _typed_array(port: Port) -> str:
    dtype = {"bool": "uint8", "float16": "uint16", "bfloat16": "uint16"}.get(port.dtype, port.dtype)
    size = math.prod(size or 0 for size in port.shape or ())
    one = {"float16": "0x3c00", "bfloat16": "0x3f80", "int64": "1n", "uint64": "1n"}.get(port.dtype, "1")
    array = f"new {'Big' * dtype.endswith('int64')}{dtype.capitalize()}Array({size}).fill({one})"
    return f"  {{ data: {array}, shape: {port.shape} }},\n" if any(port.axes or ()) else f"  {array},\n"


def _javascript(manifest: Manifest) -> str:
    return f"""\
import {{ load }} from "./opforge_bundle.mjs";

// Dense and row-major. Put your data in place of the ones.
const inputs = [
{"".join(map(_typed_array, manifest.inputs))}];
const bundle = await load();
for (const {{ shape, data }} of bundle.run(...inputs)) console.log(shape, data.slice(0, 4));
"""


_C_FORMATS = {"float32": ("%g", "double"), "float64": ("%g", "double"), "uint64": ("%llu", "unsigned long long")}


def _c_type(port: Port) -> str:
    """C has no half floats, so those are their bits."""
    odd = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t", "bool": "uint8_t"}
    return odd.get(port.dtype, f"{port.dtype}_t")


def _c_input(name: str, position: int, port: Port) -> str:
    array, size = f"input_{position}", f"{name}_INPUT_{position}_BYTES"
    one = {"float16": "0x3c00; /* 1.0 */", "bfloat16": "0x3f80; /* 1.0 */"}.get(port.dtype, "1;")
    return f"""\
    {_c_type(port)} *{array} = malloc({size});
    for (size_t i = 0; i < {size} / sizeof *{array}; i++) {array}[i] = {one}
"""


def _c_printing(name: str, position: int, port: Port) -> str:
    array, is_half = f"output_{position}", port.dtype.endswith("float16")
    form, cast = ("0x%04x", "unsigned") if is_half else _C_FORMATS.get(port.dtype, ("%lld", "long long"))
    return f"""\
    printf("{array}, {port.dtype}{" as bits" * is_half}:");
    for (size_t i = 0; i < 4 && i < count({name}_output_shape(context, {position}), {len(port.shape or ())}); i++)
        printf(" {form}", ({cast}){array}[i]);
    printf("\\n");
"""


def _c(manifest: Manifest) -> str:
    name, inputs, outputs = manifest.name, list(enumerate(manifest.inputs)), list(enumerate(manifest.outputs))
    buffers = [f"    {_c_type(port)} *output_{n} = malloc({name}_OUTPUT_{n}_BYTES);\n" for n, port in outputs]
    largest = ", ".join(str(each.max) for each in manifest.dims or ())
    sizing = f"""
    /* In the manifest's order. Sizes under the largest use the start of each buffer. */
    const int64_t dims[] = {{{largest}}};
    if ({name}_set_dims(context, dims)) return 1;
"""
    return f"""\
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "{manifest.header}"

static size_t count(const int64_t *shape, int rank) {{
    size_t product = 1;
    while (rank--) product *= (size_t)shape[rank];
    return product;
}}

int main(void) {{
    void *context = {name}_create(0); /* 0: a thread for each core */
    if (!context) {{
        fprintf(stderr, "this machine cannot run {manifest.target}\\n");
        return 1;
    }}
{sizing if largest else ""}
    /* Dense and row-major. Put your data in place of the ones. */
{"".join(_c_input(name, *each) for each in inputs)}{"".join(buffers)}\
    const void *inputs[] = {{{", ".join(f"input_{n}" for n, _ in inputs) or "NULL"}}};
    void *outputs[] = {{{", ".join(f"output_{n}" for n, _ in outputs)}}};
    int status = {name}_run(context, inputs, outputs);
    if (status) {{
        fprintf(stderr, "the run returned %d, which {manifest.header} explains\\n", status);
        return 1;
    }}

{"".join(_c_printing(name, *each) for each in outputs)}
    {name}_destroy(context);
    return 0;
}}
"""
