"""What `convert` takes for a Hugging Face folder, and what it says with no torch. tests/e2e/pytorch has the exports."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import opforge
from tests.opforge.client.helpers import command, job_of, scripted


@pytest.fixture(autouse=True)
def without_torch(monkeypatch):
    for name in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)


def folder_with(*names):
    for path in (Path("bert", name) for name in ("config.json", *names)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"model_type": "bert"}))
    return "bert"


@pytest.mark.parametrize(
    ("names", "flags"),
    [
        (["model.safetensors"], ""),
        (["model.safetensors", "onnx/model.onnx", "onnx/model_O4.onnx"], ""),
        (["model.safetensors", "model.onnx"], "--set format=pytorch"),
    ],
)
def test_a_hugging_face_folder_says_what_to_install(names, flags):
    assert "run `pip install torch transformers`" in command(f"convert {folder_with(*names)} {flags}", 2).stderr


@pytest.mark.parametrize(
    "names", [["model.onnx"], ["model.safetensors", "onnx/model.onnx"], ["a.safetensors", "saved_model.pb", "keras.pb"]]
)
def test_one_that_holds_a_model_of_another_format_is_sent_as_it_is(names):
    client, sent = scripted(job_of())
    client.convert(folder_with(*names), options={"to": "onnx"})
    assert b"bert.zip" in sent[0].content
    assert b'{"to": "onnx"}' in sent[0].content


def test_files_take_no_example_inputs():
    client, _ = scripted()
    with pytest.raises(opforge.InputError, match="example_inputs are for a torch"):
        client.convert("net.onnx", example_inputs=[1])
    with pytest.raises(TypeError, match=r"give \(files, options\)"):
        client.convert("net.onnx", [1], {"to": "onnx"})


def test_the_client_and_its_commands_do_not_import_the_exporter():
    script = "import sys, opforge.cli, opforge.client.api; opforge.cli.application(); print(sorted(sys.modules))"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "'opforge.client.sources'" in imported
    assert "torch" not in imported
