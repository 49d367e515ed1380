"""The templates of a bundle's files."""

import re

import jinja2

from workers.compiler.zig import TEMPLATES

C_TYPES = {"float16": "uint16_t", "bfloat16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}
MAX_NAME_CHARACTERS = 100


def _c_string(text: str) -> str:
    data = text[:MAX_NAME_CHARACTERS].replace("\0", "_").encode(errors="replace")
    return '"' + re.sub(rb"[^\w ,.:;/-]", lambda found: b"\\%03o" % found[0][0], data).decode() + '"'


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
# Tensor names come from users' files, and must not be able to end a comment or a string.
_environment.filters["comment"] = lambda text: re.sub(r"[^A-Za-z0-9_.:/-]", "_", text)[:MAX_NAME_CHARACTERS]
_environment.filters["c_string"] = _c_string
_environment.filters["c_type"] = lambda dtype: C_TYPES.get(dtype, f"{dtype}_t")


def template(file: str) -> jinja2.Template:
    return _environment.get_template(f"{file}.jinja")
