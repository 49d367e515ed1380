"""The commands, the client and their pages of the manual, against one live service."""

import json
import os
import platform
import pty
import re
import shutil
import subprocess
import tomllib
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

import opforge
from tests.e2e.production.light_install import ROOT, new_machine, new_repository
from tests.opforge.client.helpers import command, json_of
from tests.support.building import parse_model
from tests.support.fixtures import require
from tests.support.formats.caffe_building import caffemodel, input_layer, layer
from tests.support.running import OPFORGE, PLUGIN, Server

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.normal(size=(1, 3, 32, 32)).astype("float32")
MODEL = """<ir_version: 10, opset_import: ["": 21]> net (float[N, 3, H, W] x) => (float[N, 3, 1, 1] y) {
    positive = Relu(x)
    y = GlobalAveragePool(positive) }"""
POOLED = np.maximum(IMAGE, 0).mean((2, 3), keepdims=True)


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def shell(script, environment):
    run = subprocess.run(["bash", "-ec", script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), PYTHONPATH=PLUGIN) as running:
        yield running


@pytest.fixture(autouse=True)
def project(server, tmp_path, monkeypatch):
    """The files that the manual names, in a project with its own `ops` and `service`."""
    for name in ("OPFORGE_URL", "OPFORGE_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPFORGE_HOME", str(server.home))
    for package in ("ops", "service"):
        (tmp_path / "project" / package).mkdir(parents=True)
        (tmp_path / "project" / package / "__init__.py").write_text("raise SystemExit('the project was imported')")
    monkeypatch.chdir(tmp_path / "project")
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.save("image.npy", IMAGE)
    shutil.copy(ROOT / "examples" / "ops" / "mish.py", "ops")
    (text,) = blocks("ci.md", "toml")
    Path("opforge.toml").write_text(text if platform.machine() == "x86_64" else text.replace("x86-64-v3", "aarch64"))


def test_the_first_commands_of_the_manual():
    assert "--input x=1x3x224x224" in command("convert model.onnx", 2).stderr
    assert "--input x=1x3x224x224" in command("check model.onnx", 1).stdout
    checking, *lines = (
        line.partition("#")[0].removeprefix("opforge ") for line in blocks("cli.md", "sh")[0].splitlines()
    )
    assert "y: float32[1, 3, 1, 1]" in command(checking).stdout
    converted, *_ = map(command, lines)
    assert "uploading" not in converted.stderr, "the service had the file"
    np.testing.assert_allclose(np.load("results/output_0.npy"), POOLED, rtol=1e-5)

    np.savez("pair.npz", x=(x := RANDOM.normal(size=(8, 128, 64)).astype("float32")), y=x[::-1])
    assert json_of("run matmul pair.npz -o product.npy --repeat 2")["milliseconds"] > 0
    np.testing.assert_allclose(np.load("product.npy"), x @ x[::-1].transpose(0, 2, 1), atol=1e-4)

    job = json_of("convert model.onnx --to onnx --output-tensor positive -o net.zip")
    assert sha256(Path("net.zip").read_bytes()).hexdigest() == job["artifact"]["sha256"]
    assert [port["name"] for port in job["artifact"]["manifest"]["outputs"]] == ["positive"]
    assert "has no library" in command("run net.zip image.npy", 2).stderr


def test_looking_up_and_managing(server, monkeypatch):
    command("ops save ops/mish.py")
    assert [op["name"] for op in json_of("ops --search softplus(")["items"]] == ["mish"]
    job = json_of("compile mish -i 77")
    artifact = job["artifact"]["id"]
    assert job["id"] in command("jobs --status succeeded --limit 1").stdout
    assert "verification passed" in command(f"jobs log {job['id']}").stdout
    assert [each["id"] for each in json_of("artifacts --shape 77 --target host")["items"]] == [artifact]
    command(f"artifacts download {artifact} -o again")
    assert Path("again/libmish.so").read_bytes() == Path("build/mish/libmish.so").read_bytes()
    assert "pinned" in command(f"artifacts pin {artifact}").stdout
    assert f"opforge artifacts unpin {artifact}" in command(f"artifacts delete {artifact}", 2).stderr
    for line in (f"artifacts unpin {artifact}", f"artifacts delete {artifact}", "ops delete mish"):
        command(line)
    command(f"artifacts show {artifact}", 2)
    assert re.search(rf"{job['artifact']['target']} +native +\(host\)", command("targets").stdout)
    assert "tflite" in command("formats").stdout
    assert "adj_y=false" in command("ops show batch_matmul").stdout

    hanging = json_of("compile exp -i 7003 --timeout 0.1", 5)["error"]["details"]["job"]
    assert json_of(f"jobs cancel {hanging}")["status"] == "cancelled"
    command(f"jobs wait {hanging}", 5)

    token = json_of("tokens create ci --scope read")
    assert re.search(rf"{token['id']} +read .* ci", command("tokens").stdout)
    with monkeypatch.context() as reader:
        reader.setenv("OPFORGE_TOKEN", token["token"])
        command("compile exp -i 78", 4)
        assert server.http.delete(f"/tokens/{token['id']}").is_success
        command("jobs", 4)


def test_a_terminal_gets_a_live_line_and_clean_output():
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "CI"} | {"TERM": "xterm"}
    with subprocess.Popen(
        [OPFORGE, "compile", "-", "--json"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=environment,
    ) as process:
        os.close(theirs)
        process.stdin.write(b'{"op": "exp", "inputs": [{"shape": [1024]}]}')
        process.stdin.close()
        drawn = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while chunk := terminal.read(4096):
                drawn += chunk
        assert json.loads(process.stdout.read())["output"] == "build/op_exp"
    assert b"downloading op_exp.zip: 100%" in drawn
    assert b"\x1b[2K" in drawn


def test_omg_with_a_plugin_and_aipp():
    weights = RANDOM.normal(size=3).astype("float32")
    layers = input_layer("data", [1, 3, 4, 6]) + layer("scale", "Scale", "data", "scaled")
    Path("net.prototxt").write_text(layers + layer("act", "Snake", "scaled", "out"))
    Path("net.caffemodel").write_bytes(caffemodel(("scale", weights)))
    Path("aipp.cfg").write_text(blocks("omg.md", "text")[0])
    check = "omg --model net.prototxt --weight net.caffemodel --framework 0 --mode 3"
    assert "Snake" in command(check, 1).stdout
    report = json.loads(Path("check_result.json").read_text())
    assert (report["result"], report["fail"], report["op"][0]["name"]) == ("failed", 1, "act")

    Path("../plugin").mkdir()
    Path("../plugin/snake.py").write_text(blocks("custom-nodes.md", "python")[0])
    Path("../plugin/libcaffe_snake_layer.so").write_bytes(b"\x7fELF")
    line = blocks("omg.md", "sh")[0].replace("\\\n", "").removeprefix("opforge ")
    notices = command(f"{line} --out_nodes='act:0;scale:0' --output_type=scale:0:FP16").stderr
    assert "not an .om file" in notices
    assert "C++ plugins are not loaded" in notices
    pixels = RANDOM.integers(256, size=(1, 4, 6, 3), dtype="uint8")
    scaled = ((pixels[..., ::-1] - np.float64([104, 117, 123])) * 0.017 * weights).transpose(0, 3, 1, 2)
    with opforge.load("net") as net:
        out, half = net(pixels)
    np.testing.assert_allclose(out, scaled + np.sin(scaled) ** 2, atol=1e-5)
    assert half.dtype == "float16"
    np.testing.assert_allclose(half, scaled, rtol=1e-3)


def test_omg_with_an_input_of_float16():
    onnx.save(parse_model("g (float[4] a, float[4] b) => (y) { y = Sub(a, b) }"), "net.onnx")
    assert "use a, b" in command("omg --model net.onnx --output net --input_fp16_nodes=c", 2).stderr
    command("omg --model net.onnx --output net --input_fp16_nodes=b")
    a, b = RANDOM.normal(size=4).astype("float32"), RANDOM.normal(size=4).astype("float16")
    with opforge.load("net") as net:
        assert [port["dtype"] for port in net.manifest["inputs"]] == ["float32", "float16"]
        np.testing.assert_array_equal(net(a, b)[0], a - b, strict=True)


def test_omg_with_single_ops():
    described = [{"format": "ND", "shape": [5], "type": "float"}]
    entry = {"op": "Square", "input_desc": described, "output_desc": described}
    Path("ops.json").write_text(json.dumps([entry, entry | {"op": "Sqare"}]))
    line = "omg --singleop=ops.json --output=op_models --soc_version=Ascend310"
    assert "entry 1: op: " in command(line, 2).stderr
    assert not Path("op_models").exists()
    Path("ops.json").write_text(json.dumps([entry]))
    (item,) = json_of(line)["items"]
    np.testing.assert_array_equal(opforge.load(item["output"])(np.arange(5, dtype="float32"))[0], [0, 1, 4, 9, 16])


def test_the_ci_jobs_and_python_examples_with_only_the_client_installed(server, tmp_path):
    require("git")
    command("build")
    lock = tomllib.loads(Path("opforge.lock").read_text())["bundles"]
    assert len(lock) == 4
    github, gitlab = map(yaml.safe_load, blocks("ci.md", "yaml"))
    scripts = [[step["run"] for step in github["jobs"]["libraries"]["steps"] if "run" in step]]
    scripts += [script for script in [gitlab["libraries"]["script"]] if script not in scripts]
    machine = new_machine(tmp_path / "machine") | {"OPFORGE_URL": server.url}
    machine["OPFORGE_SOURCE"] = new_repository(tmp_path / "repository")
    reader = machine | {"OPFORGE_TOKEN": command("tokens create ci --scope read").stdout.strip()}
    for script in scripts:
        shutil.rmtree("build")
        shell("\n".join(script), reader)
        for key, bundle in lock.items():
            for name, want in bundle["files"].items():
                assert sha256(Path("build/opforge", key, name).read_bytes()).hexdigest() == want
    assert "this is the client alone" in shell("opforge serve --port 0 || test $? = 2", machine).stderr

    checks = """
import importlib, importlib.util, pkgutil
assert (y == 1).all() and (outputs[0] == 1).all()
assert not any(map(importlib.util.find_spec, ["tvm", "sqlalchemy", "fastapi", "onnx", "workers", "migrations"]))
for module in pkgutil.walk_packages(opforge.__path__, "opforge."):
    module.name.endswith("__main__") or ".pytorch." in module.name or importlib.import_module(module.name)
"""
    Path("example.py").write_text("\n".join(blocks("client.md", "python")) + checks)
    shell("python example.py", machine | {"OPFORGE_TOKEN": (server.home / "admin-token").read_text()})


def test_a_lock_holds_on_a_fresh_service_and_catches_each_change(server, tmp_path, monkeypatch):
    command("build")
    lock, config = Path("opforge.lock"), Path("opforge.toml")
    written, text = lock.read_text(), config.read_text()
    # Only to spare the time that Zig takes to build the C library's stubs.
    shutil.copytree(server.home / "zig-cache", tmp_path / "elsewhere" / "zig-cache", symlinks=True)
    with Server(tmp_path / "elsewhere", cwd=tmp_path, PYTHONHASHSEED=1) as fresh, monkeypatch.context() as elsewhere:
        elsewhere.setenv("OPFORGE_HOME", str(fresh.home))
        elsewhere.setenv("OPFORGE_TOKEN", command("tokens create ci --scope read").stdout.strip())
        assert "4 builds failed" in command("build --locked", 4).stderr
        elsewhere.delenv("OPFORGE_TOKEN")
        assert [item["job"]["cached"] for item in json_of("build --locked")["items"]] == [False] * 4

    shutil.rmtree("build")
    lock.write_text(re.sub(r'(libmish\.so" = ")\w+', r"\g<1>" + "0" * 64, written))
    assert "the same request gave another libmish.so" in command("build --locked", 1).stderr
    assert not Path("build").exists()
    assert [item["lock"] for item in json_of("build mish")["items"]] == ["changed"]
    assert lock.read_text() == written

    config.write_text(text.replace('"batch_matmul"', '"batch_matmull"').replace("32, 32]", "-1, 32]"))
    assert len(json_of("build", 2)["error"]["details"]["failures"]) == 2
    assert lock.read_text() == written
    config.write_text(re.sub(r"\[ops\.mish\].*?\n\n", "", text, flags=re.S))
    monkeypatch.chdir("ops")
    command("build")
    assert sorted(path.name for path in Path("../build/opforge").iterdir()) == ["classifier", "scores"]
    assert "mish" not in Path("../opforge.lock").read_text()


def test_the_page_on_precision_and_its_cache_key():
    Path("photos").mkdir()
    for number in range(4):
        Image.fromarray(RANDOM.integers(0, 256, (40, 48, 3), "uint8")).save(f"photos/{number}.jpg")
    graph = "net (float[N,3,H,W] x) => (y) { a = Conv(x, w) r = Relu(a) y = Conv(r, v) }"
    onnx.save(parse_model(graph, w=(8, 3, 3, 3), v=(4, 8, 1, 1)), "model.onnx")
    making, converting = (line.partition("#")[0][8:] for line in blocks("precision.md", "sh")[0].splitlines())
    command(making)
    assert re.search(r"accuracy +y: cosine 0\.999", command(converting).stdout)
    assert json_of(converting)["cached"]
    assert not json_of(converting.replace("0.999", "0.99"))["cached"]
    command(f"{making} --limit 3")
    assert json_of(converting)["artifact"]["manifest"]["accuracy"]["samples"] == 3
    command(making.replace("1x3", "3"))
    assert json_of(converting, 2)["error"]["details"]["array"] == "input_0"
    assert '--precision: "int3" is not supported' in command(converting.replace("int8", "int3"), 2).stderr
    assert "give one with --dataset" in command(converting.replace("--dataset dataset.npz", ""), 2).stderr
