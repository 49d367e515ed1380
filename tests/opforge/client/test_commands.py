"""What the commands make of their flags and files, before a service is involved."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import opforge
from opforge.commands import requests
from opforge.commands.arrays import read_inputs
from opforge.commands.output import columns
from opforge.project.config import Project
from opforge.project.lock import Locked, read_lock, request_hash, write_lock
from tests.opforge.client.helpers import command, job_of, json_of, refusal, scripted

ROOT = Path(__file__).parents[3]
OP = '[ops.a]\nop = "exp"\ninputs = [{ shape = [4] }]\n'


def test_help_loads_nothing_heavy_beside_a_projects_own_packages():
    for package in ("ops", "service", "workers"):
        Path(package).mkdir()
        Path(package, "__init__.py").write_text("raise SystemExit('the project was imported')")
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "opforge", "--help"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-500:]
    assert {"convert", "omg", "build", "serve"} <= set(run.stdout.split())
    loaded = {line.split("|")[-1].strip().partition(".")[0] for line in run.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"tvm", "sqlalchemy", "fastapi", "celery", "onnx", "numpy", "httpx", "ops", "workers"}


def test_the_two_packages_agree():
    whole, light = (tomllib.loads((ROOT / at / "pyproject.toml").read_text())["project"] for at in (".", "client"))
    assert whole["version"] == light["version"] == opforge.__version__
    assert {each for each in light["dependencies"] if not each.startswith("numpy")} <= set(whole["dependencies"])
    assert all(getattr(opforge, name) for name in opforge.__all__)


@pytest.mark.parametrize(
    ("status", "code", "exit_code"), [(422, "bad_shape", 2), (500, "crash", 3), (401, "no", 4), (409, "cancelled", 5)]
)
def test_exit_codes(monkeypatch, status, code, exit_code):
    monkeypatch.setattr(opforge, "Client", lambda **_: scripted(refusal(status, code))[0], raising=False)
    assert json_of("compile exp -i 4", exit_code)["error"]["code"] == code


def test_flags_become_a_request(monkeypatch):
    client, sent = scripted(job_of(status="queued"), job_of(status="queued"))
    monkeypatch.setattr(opforge, "Client", lambda **_: client, raising=False)
    Path("spec.json").write_text('\ufeff{"op": "f", "attrs": {"a": 1}, "verify": true, "target": "x"}\r\n')
    inputs = """-i 8x2 -i '[1, 2]:int8' -i [] -i null -i '{"value": 2}'"""
    command(
        f"compile spec.json {inputs} -a b=SUM -a c=[1,2] -t y --set verify.rtol=1e-3 --set new=False --timeout 0", 5
    )
    assert json.loads(sent[0].content) == {
        "op": "f",
        "inputs": [{"shape": [8, 2]}, {"shape": [1, 2], "dtype": "int8"}, {"shape": []}, None, {"value": 2}],
        "attrs": {"a": 1, "b": "SUM", "c": [1, 2]},
        "target": "y",
        "verify": {"rtol": 0.001},
        "new": False,
    }


def test_values_join_the_inputs_of_their_names():
    request = {"inputs": [requests.model_input("size:0=2"), requests.model_input("x=1x8")]}
    assert requests.with_values(request, ["sr=16000", "size:0=[1,3]", "training=False", "floor=-inf"])["inputs"] == [
        {"name": "size:0", "shape": [2], "value": [1, 3]},
        {"name": "x", "shape": [1, 8]},
        {"name": "sr", "value": 16000},
        {"name": "training", "value": False},
        {"name": "floor", "value": "-inf"},
    ]
    for text in ("size=1,3", "sr=", "sr=null", "16000"):
        with pytest.raises(opforge.InputError, match=r"^--value: "):
            requests.with_values({}, [text])


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("x:0", {"name": "x:0"}),
        ("x:0=?x3:uint8", {"name": "x:0", "shape": [None, 3], "dtype": "uint8"}),
        ("x:0:1,3", {"name": "x:0", "shape": [1, 3]}),
        ("x=5", {"name": "x", "shape": [5]}),
    ],
)
def test_a_models_input(text, want):
    assert requests.model_input(text) == want


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile exp", "--input 8x128"),
        ("compile exp -i 8xx2", '"8xx2" is no shape'),
        ("compile exp -i 4 -a axis", "KEY=VALUE"),
        ("compile exp -i 4 -a axes=[1,", "--attr axes is not valid JSON"),
        ("compile exp -i 4 --set inputs.3.dtype=int8", 'no "inputs.3.dtype"'),
        ("""compile '{"op": "a", "op": "b"}'""", '"op" twice'),
        ("compile spec.json", '"spec.json": No such file'),
        ("convert net.onnx", 'no file or folder "net.onnx"'),
        ("convert . -i 1x3", "NAME=1x3"),
        ("run . x.npy", "is not a bundle"),
        ("build", "there is no opforge.toml"),
    ],
)
def test_bad_input_is_named(line, message):
    assert message in command(line, 2).stderr


def test_other_peoples_names_stay_text():
    assert columns([("::error::\n\x1b[2J", "é")]) == [r"\::error::\n\x1b[2J  é"]


def test_inputs_go_by_position_name_or_archive():
    ports = [{"name": "a", "shape": [2, 2], "dtype": "float32"}, {"name": "b:0", "shape": [], "dtype": "int8"}]
    a, b = np.float32([[1, 2], [3, 4]]), np.int8(5)
    np.save("a.npy", np.asfortranarray(a).astype(">f4"))
    np.save("b.npy", b)
    np.save("wide.npy", a.astype("float64"))
    np.savez("sample.npz", input_1=b, input_0=a, output_0=a)
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-1])
    for arguments in (["a.npy", "b.npy"], ["b:0=b.npy", "a.npy"], ["sample.npz"]):
        first, second = read_inputs(arguments, ports)
        assert (first.tobytes(), second.tobytes(), second.shape) == (a.tobytes(), b"\5", ())
    for file, message in (("wide.npy", "not float64.*astype"), ("cut.npy", "no whole NumPy"), ("c=a.npy", "no input")):
        with pytest.raises(opforge.InputError, match=message):
            read_inputs([file, "b.npy"], ports)


def project(text):
    Path("opforge.toml").write_text(text, newline="")
    return Project(Path("opforge.toml"))


def test_a_project_has_a_bundle_for_each_target_and_export():
    Path("m.onnx").touch()
    text = 'targets = ["t", "u"]\n[defaults]\nverify = false\n[ops.my-op]\nop = "onnx.Clip"\ninputs = [{}]\n'
    text += 'target = "v"\nverify = true\n[models.m]\nfiles = "m.onnx"\nto = ["native", "onnx"]\ntune = 5'
    assert {entry.key: entry.request for entry in project(text).entries} == {
        "my-op/v": {"name": "my_op", "op": "onnx.Clip", "inputs": [None], "verify": True, "target": "v"},
        "m/t": {"name": "m", "verify": False, "tune": 5, "target": "t"},
        "m/u": {"name": "m", "verify": False, "tune": 5, "target": "u"},
        "m/onnx": {"name": "m", "verify": False, "to": "onnx"},
    }
    assert "m/t is tuned by timing, so it cannot be locked" in command("build --locked", 2).stderr


def test_a_projects_tvm_module_takes_the_place_of_its_native_bundle():
    Path("m.onnx").touch()
    text = '[models.m]\nfiles = "m.onnx"\ntarget = "t"\nto = '
    (entry,) = project(text + '"tvm"').entries
    assert (entry.key, entry.request) == ("m/t", {"name": "m", "to": "tvm", "target": "t"})
    Path("opforge.toml").write_text(text + '["tvm", "native"]')
    assert "keep one of the two" in command("build", 2).stderr


def test_a_windows_checkout_has_the_same_request_hash():
    def hashed(start, end):
        Path("f.py").write_text(f"{start}def f(x):{end}    return x{end}", newline="")
        return request_hash(project(f'{start}[ops.f]{end}file = "f.py"{end}').entries[0], None)

    assert hashed("", "\n") == hashed("\ufeff", "\r\n") != hashed("\n", "\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing to build"),
        ("[ops.a]\nop =\xa0'exp'", r"line 2, column 5): " + r'"op =\xa0'),
        ('target = "x"\n' + OP, "target: is no key of this file; use targets"),
        ('[[ops]]\nop = "exp"', "such as [ops.NAME]"),
        ('[ops]\nop = "exp"', "such as [ops.NAME]"),
        ('[ops."../a"]\nop = "exp"', "a name is a letter"),
        (OP + 'targets = ["../x"]', '"../x" is no target'),
        (OP + 'file = "a.py"', "give one of"),
        (OP + '[models.A]\nfiles = "x"', "another op or model has this name"),
        ('[models.m]\nfiles = ["m.onnx"]', 'models.m.files: there is no "m.onnx"'),
        ('[models.m]\nfiles = "."', "holds this project and its lock"),
    ],
)
def test_a_faulty_project_is_named(text, message):
    Path("opforge.toml").write_text(text)
    assert message in command("build", 2).stderr


def test_a_stale_lock_fails_before_anything_is_sent():
    request = request_hash(project(OP + OP.replace(".a", ".b") + OP.replace(".a", ".c")).entries[0], None)
    assert "opforge.lock is missing" in command("build --locked", 1).stderr
    bundles = dict.fromkeys(["a/host", "b/host", "d/host"], Locked(request=request, files={"liba.so": "0" * 64}))
    write_lock(lock := Path("opforge.lock"), bundles)
    assert read_lock(lock) == bundles
    assert json_of("build --locked", 1)["error"]["details"]["differences"] == {
        "b/host": "its options or its files have changed",
        "c/host": "it is not in the lock",
        "d/host": "it is no longer in opforge.toml",
    }
    lock.write_text(lock.read_text().replace("d/host", "../host"))
    assert "is damaged" in command("build", 2).stderr
