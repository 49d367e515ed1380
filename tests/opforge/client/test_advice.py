"""The commands repeat the service's advice in their own flags, which can be pasted."""

import shlex
import tomllib
from pathlib import Path

import opforge
from opforge.commands import requests
from opforge.commands.output import describe_nodes
from opforge.commands.spellings import CONVERT, OMG, PROJECT, respelled
from ops.ir.sizes import Dimension
from tests.opforge.client.helpers import command, refusal, scripted
from workers.graph.open_shapes import OpenShapes
from workers.graph.types import TensorType

OPEN = OpenShapes({"x:0": TensorType("float32"), 'it\'s "$h"': TensorType("float32", (None, 8))}).message
SHAPES = [{"name": "x:0", "shape": [1, 3, 224, 224]}, {"name": 'it\'s "$h"', "shape": [1, 8]}]
UNDECIDED = 'give it a value, for example "inputs": [{"name": "on", "value": [true, true]}], or use "to": "onnx"'


def example(message, spellings):
    return respelled(message, spellings).partition("for example ")[2]


def test_shapes_are_spelled_for_each_way_in():
    words = shlex.split(example(OPEN, CONVERT))
    assert (words[::2], list(map(requests.model_input, words[1::2]))) == (["--input"] * 2, SHAPES)
    assert shlex.split(example(OPEN, OMG)) == ['--input_shape=x:0:1,3,224,224;it\'s "$h":1,8']
    assert tomllib.loads(example(OPEN, PROJECT)) == {"inputs": SHAPES}


def test_values_are_spelled_for_each_way_in():
    assert example(UNDECIDED, CONVERT) == "--value 'on=[true,true]', or use --to onnx"
    assert example(UNDECIDED, PROJECT) == 'inputs = [{ name = "on", value = [true, true] }], or use to = "onnx"'


def test_a_shape_that_may_have_meant_a_value_is_pointed_out(monkeypatch):
    monkeypatch.setattr(opforge, "Client", lambda **_: scripted(refusal(422, "bad_shape"))[0], raising=False)
    Path("net.onnx").write_bytes(b"model")
    lines = command("convert net.onnx -i x=1x8 -i sr=16000", 2).stderr.splitlines()
    assert lines[-2:] == [
        "error: bad_shape",
        "hint: --input sr=16000 is a shape; to give that value, write --value sr=16000",
    ]


def test_nodes_with_one_cause_are_shown_once_with_what_they_block():
    odd = [{"name": f"n{at}", "type": "Odd", "reason": "no", "outputs": ["y"], "blocks": ["onnx"]} for at in range(300)]
    assert describe_nodes([*odd, {"name": "last", "type": "Det", "reason": "nor"}]) == [
        "  n0, n1, n2, n3, n4 and 295 more (Odd): no",
        "    blocks the output y, to onnx",
        "  last (Det): nor",
        "  --json lists all 301 nodes",
    ]


def test_ranges_are_spelled_for_each_way_in():
    given = [Dimension("n", 0, 2, 8, 2, 4)]
    error = OpenShapes({"x": TensorType("float32").with_shape(["n", 3, None, None])}, dims=given)
    flags, toml, omg = (respelled(error.message, each).rpartition("dynamic, ")[2] for each in (CONVERT, PROJECT, OMG))
    words = shlex.split(flags.partition("for example ")[2])
    assert words == shlex.split("--input x=n,3,height,width --dim n=2..8,step=2 --dim height=1..640 --dim width=1..640")
    assert [requests.model_input(words[1])] == error.details["example"]["inputs"]
    assert tomllib.loads(toml.partition("for example ")[2].replace(" and ", "\n")) == error.details["example"]
    assert omg == "write a range in place of a size, as 1~8"


def test_names_and_ranges_as_people_type_them():
    assert requests.op_input("[max_len, 3x4]:int8") == {"shape": ["max_len", 3, 4], "dtype": "int8"}
    assert requests.with_dims({"dims": {"a": 1}}, ["b=4", "c = ..9", "d=8..64, step=8,typical=16"])["dims"] == {
        "a": 1,
        "b": 4,
        "c": {"max": 9},
        "d": {"min": 8, "max": 64, "step": 8, "typical": 16},
    }
    assert "with names as batch,3,224,224" in command("compile exp -i Nx3x224x224", 2).stderr
    assert "write it as tokens=1..512" in command("compile exp -i n -d n=1-9", 2).stderr
