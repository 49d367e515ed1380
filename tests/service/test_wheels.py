"""A wheel's bytes, names and stubs. tests/e2e/production/test_packaging.py installs them."""

import ast
import base64
import csv
import hashlib
import io
import zipfile

import pytest
from packaging.utils import parse_wheel_filename

from opforge.errors import InputError
from opforge.manifest import Port
from ops.plugins import load_registry
from service.wheels.wheel import has_wheel, wheel_of
from tests.support.storing import MANIFEST

LIBRARY = bytes(range(256)) * 9000


def wheel(version=None, sha256="ab" * 32, **fields):
    manifest = MANIFEST.model_copy(update={"name": "Net_2", "library": "lib.so", "target": "x86-64-v3"} | fields)
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as bundle:
        for name, content in {"lib.so": LIBRARY, "lib.a": b"static", "manifest.json": b"{}"}.items():
            bundle.writestr(name, content)
    return wheel_of(manifest, zipfile.ZipFile(data), sha256, load_registry(), version)


def bytes_of(made, part=None):
    return b"".join(made.archive.read(part or range(made.archive.size)))


@pytest.mark.parametrize("zip64_from", [zipfile.ZIP64_LIMIT, 1000])
def test_it_is_a_zip_of_the_stated_size_whose_record_has_every_file(monkeypatch, zip64_from):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_from)
    made = wheel("1.2")
    data = bytes_of(made, range(10**9))
    archive = zipfile.ZipFile(io.BytesIO(data))
    assert (len(data), archive.testzip(), archive.read("Net_2/lib.so")) == (made.archive.size, None, LIBRARY)
    *rows, own = csv.reader(archive.read("net_2-1.2.dist-info/RECORD").decode().splitlines())
    assert [row[0] for row in [*rows, own]] == archive.namelist() and own[1:] == ["", ""]
    for name, digest, size in rows:
        content = archive.read(name)
        assert base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=") == hashlib.sha256(content).digest()
        assert int(size) == len(content)
    for part in (range(1), range(70, 2**20 + 99), range(len(data) - 900, len(data))):
        assert bytes_of(made, part) == data[part.start : part.stop]


@pytest.mark.parametrize(
    ("target", "platform"),
    [
        ("x86-64-any", "manylinux_2_28_x86_64"),
        ("aarch64+opencl", "manylinux_2_28_aarch64"),
        ("armv7", "manylinux_2_28_armv7l"),
        ("riscv64-v", "manylinux_2_28_riscv64"),
        ("macos-arm64", "macosx_11_0_arm64"),
        ("windows-x86-64", "win_amd64"),
    ],
)
def test_the_name_has_the_platform(target, platform):
    name, _, _, tags = parse_wheel_filename(wheel(target=target).file_name)
    assert (name, list(map(str, tags))) == ("net-2", [f"py3-none-{platform}"])


def test_each_build_has_its_own_version_unless_one_is_given():
    assert wheel().file_name != wheel(sha256="cd" * 32).file_name
    assert wheel("V1.0-rc1").file_name.startswith("net_2-1.0rc1-py3")
    assert wheel("1").fingerprint != wheel("2").fingerprint
    with pytest.raises(InputError, match="version: must be a version"):
        wheel('1"\r\nX: y')


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"name": "json"}, "one of Python's own modules"),
        ({"name": "lambda"}, "a keyword of Python"),
        ({"name": "NumPy"}, "the place of the package numpy"),
        ({"target": "wasm32"}, "cannot load a library for wasm32"),
        ({"library": None, "target": None, "to": "onnx"}, "has no library"),
    ],
)
def test_what_can_have_no_wheel_says_why(fields, complaint):
    with pytest.raises(InputError, match=complaint):
        wheel(**fields)
    assert not has_wheel(MANIFEST.model_copy(update={"library": "a", "target": "aarch64"} | fields), load_registry())


@pytest.mark.parametrize(
    ("names", "positional", "by_keyword"),
    [
        ([], [], []),
        (["image", "mask"], [], ["image", "mask"]),
        (["x:0", "x_0", "mask"], ["x_0_"], ["x_0", "mask"]),
        (["a", "out", "self", "class", "0", "__x"], ["a", "out_", "self_", "class_", "input_0", "x"], []),
        (['"""\nimport os\\', "ﬁ{x}\0"], ["import_os", "x"], []),
    ],
)
def test_the_stubs_name_the_inputs_and_their_names_stay_text(names, positional, by_keyword):
    made = wheel(inputs=[Port(name=name, shape=[2], dtype="int8") for name in names])
    archive = zipfile.ZipFile(io.BytesIO(bytes_of(made)))
    stubs, package = (ast.parse(archive.read(f"Net_2/__init__.{ending}")) for ending in ("pyi", "py"))
    call = [node for node in ast.walk(stubs) if getattr(node, "name", "") == "__call__"][-1]
    assert [each.arg for each in call.args.posonlyargs] == ["self", *positional]
    assert [each.arg for each in call.args.args] == by_keyword
    assert [key.value for key in next(node for node in ast.walk(stubs) if isinstance(node, ast.Dict)).keys] == names
    assert all(f"{name}: int8[2]" in ast.get_docstring(package, clean=False) for name in names)
