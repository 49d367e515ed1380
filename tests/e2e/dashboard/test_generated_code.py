"""Listings against objdump, and the snippets that the browser's tests do not reach."""

import re
import subprocess
import sys
import zipfile

import pytest

from service.api.errors import HttpError
from service.dashboard import bundles
from service.dashboard.snippets import snippets_of
from tests.support.building import parse_model, values
from tests.support.fixtures import require


def listing(tmp_path, library, symbol):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as archive:
        archive.writestr("library.a", library)
        return bundles.assembly_of(archive, "library.a", symbol)


def test_a_listing_has_the_instructions_that_objdump_finds(forge, tmp_path):
    require("objdump")
    source = "def f(a): return cumprod(batch_matmul(a, a))"
    built = forge.spec(source=source, inputs=[{"shape": [64, 64]}], verify=False)
    library, symbol = built.folder / built.manifest.static_library, built.manifest.steps[0].symbol
    dumped = subprocess.check_output(["objdump", f"--disassemble={symbol}", "--no-show-raw-insn", library], text=True)
    wanted = [int(address, 16) for address in re.findall(r"^ +(\w+):\t", dumped, re.M)]
    # Ours runs on to the next function, through its padding.
    text = re.sub(r"(\n *\w+: +nop.*)+\s*$", "", listing(tmp_path, library.read_bytes(), symbol))
    found = [int(address, 16) for address in re.findall(r"^ *(\w+): ", text, re.M)]
    assert len(wanted) > 20 and found == [address - wanted[0] for address in wanted]


def test_a_library_that_cannot_be_read_gets_an_error(tmp_path):
    with pytest.raises(HttpError, match="llvm-objdump"):
        listing(tmp_path, b"!<arch>\n" + b"x" * 100, "f")


def test_the_disassembler_can_open_no_file():
    script = "from service.dashboard.disassembler import confine; confine(); open('/dev/null')"
    assert b"PermissionError" in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr


def printed_by(built):
    snippet = snippets_of(built.manifest, "")[0]
    (built.folder / snippet.file).write_text(snippet.code)
    command = snippet.command.replace("python", sys.executable).split()
    return subprocess.check_output(command, cwd=built.folder, text=True)


def test_the_openvino_snippet_runs(forge):
    model = parse_model("net (float[N,2] x, float[2] y) => (float[N,2] z) { z = Add(x, y) }")
    assert printed_by(forge.model(model, to="openvino", verify=False)) == "float32 (1, 2) [2. 2.]\n"


def test_the_c_snippet_prints_each_kind_of_value(forge):
    require("cc")
    ports = "(float16[2] h, int64[1] n, double[3] d) => (float16[2] a, int64[1] b, bool[3] c)"
    built = forge.model(parse_model(f"net {ports} {{ a = Neg(h) b = Neg(n) c = Equal(d, d) }}"), verify=False)
    snippet = snippets_of(built.manifest, (built.folder / "example.c").read_text())[-1]
    (built.folder / snippet.file).write_text(snippet.code)
    printed = subprocess.check_output(snippet.command, shell=True, cwd=built.folder, text=True)
    assert printed == "output_0, float16 as bits: 0xbc00 0xbc00\noutput_1, int64: -1\noutput_2, bool: 1 1 1\n"


def test_the_javascript_snippet_runs(forge):
    require("node")
    built = forge.op("equal", values(3, "int64"), values(3, "int64"), target="wasm32", verify=False)
    assert printed_by(built) == "[ 3 ] Uint8Array(3) [ 1, 1, 1 ]\n"
