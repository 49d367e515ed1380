"""`"dump": true` adds each pass's text to a bundle, and changes nothing else."""

import re
import runpy
from pathlib import Path

import pytest

from opforge import InputError
from opforge.client.folders import drafted
from tests.support.building import parse_model
from workers.artifacts import write_zip
from workers.compiler.passes import PASSES

ROOT = Path(__file__).parents[3]
LOOP = """g (float[3] x) => (y) { y = Loop<body = b (int64 i, bool c, float[3] v) => (bool d, float[3] u) {
    d = Identity(c) u = Exp(v) }>(n, , x) }"""
LOW_PRECISION_PASSES = ("fuse-qdq", "keep-weights-small", "fuse-bfloat16", "fold-requantization", "hoist-parameters")
DECODER_PASSES = ("bind-state", "fuse-attention", "pack-panels", "check-sizes")
BUILDS = {
    "an op": lambda forge, **keys: forge.spec(op="cumprod", inputs=[{"shape": [4, 9]}], **keys),
    "a custom op": lambda forge, **keys: forge.spec(
        source="def f(x): return sum(x * x)", inputs=[{"shape": [9]}], **keys
    ),
    "a subgraph": lambda forge, **keys: forge.model(parse_model(LOOP, n=2), **keys),
    "a split graph": lambda forge, **keys: forge.model(
        parse_model("g (float[99999] x) => (y) { a = Sin(x) b = Exp(a) y, i = TopK(b, k) }", k=[3]),
        target="opencl",
        **keys,
    ),
}


def dumps(built):
    return {file.name: file.read_text() for file in sorted((built.folder / "ir").iterdir())}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_each_pass_leaves_a_file_and_the_library_is_the_same(forge, build):
    plain, dumped = (build(forge, dump=dump, verify=False) for dump in (False, True))
    assert len({(each.folder / each.manifest.library).read_bytes() for each in (plain, dumped)}) == 1
    assert not (plain.folder / "ir").exists()
    ran = [
        each.name
        for each in PASSES
        if each.name not in ("cancel-transposes", "hoist-constraints", "tune", *LOW_PRECISION_PASSES, *DECODER_PASSES)
    ]
    assert list(dumps(dumped)) == [f"{number:02}-{name}.txt" for number, name in enumerate(["read", *ran])]
    assert all(dumps(dumped).values())


def test_a_name_cannot_start_a_line(forge):
    model = parse_model("g (float[3] x) => (y) { y = Exp(x) }")
    model.graph.node[0].name = model.graph.input[0].name = model.graph.node[0].input[0] = "a\nforged"
    assert not any("\nforged" in text for text in dumps(forge.model(model, dump=True)).values())


def test_an_export_has_no_passes_to_dump(forge):
    with pytest.raises(InputError, match=r"options\.dump: only a native build"):
        forge.model(parse_model("g (float[3] x) => (y) { y = Exp(x) }"), to="onnx", dump=True)


def test_the_dumps_are_unpacked_and_leave_with_their_bundle(forge, tmp_path):
    for dump in (True, True, False):
        write_zip(BUILDS["an op"](forge, dump=dump, verify=False).folder, tmp_path / "bundle.zip")
        with drafted(tmp_path / "bundle.zip", tmp_path / "out") as draft:
            draft.check(force=False)
            draft.install()
        assert [(tmp_path / name).exists() for name in ("out/ir", "out/ir/01-lower.txt")] == [dump, dump]


def test_the_manual_quotes_real_dumps_of_every_pass(forge, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples" / "compiler" / "make_model.py")
    real = dumps(forge.files({"net.onnx": Path("net.onnx").read_bytes()}, dump=True, target="x86-64-v3", verify=False))
    page = (ROOT / "docs" / "compiler.md").read_text()
    quoted = re.findall(r"```text\n# (\S+\.txt)\n(.*?)```", page, re.S)
    assert len(quoted) > 5
    for name, text in quoted:
        assert [
            line for line in text.splitlines() if line.strip() != "..." and line not in real[name].splitlines()
        ] == []
    assert [each.name for each in PASSES if f"`{each.name}`" not in page] == []
