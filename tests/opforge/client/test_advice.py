"""The commands repeat the service's advice in their own flags, which can be pasted."""

import shlex
import tomllib

from opforge.commands import requests
from opforge.commands.output import describe_nodes
from opforge.commands.spellings import CONVERT, OMG, PROJECT, respelled
from workers.graph.open_shapes import OpenShapes
from workers.graph.types import TensorType

DYNAMIC = OpenShapes({"x:0": TensorType("float32"), 'it\'s "$h"': TensorType("float32", (None, 8))}).message
SHAPES = [{"name": "x:0", "shape": [1, 3, 224, 224]}, {"name": 'it\'s "$h"', "shape": [1, 8]}]
UNDECIDED = 'give it a value, for example "inputs": [{"name": "on", "value": [true, true]}], or use "to": "onnx"'


def example(message, spellings):
    return respelled(message, spellings).partition("for example ")[2]


def test_shapes_are_spelled_for_each_way_in():
    words = shlex.split(example(DYNAMIC, CONVERT))
    assert (words[::2], list(map(requests.model_input, words[1::2]))) == (["--input"] * 2, SHAPES)
    assert shlex.split(example(DYNAMIC, OMG)) == ['--input_shape=x:0:1,3,224,224;it\'s "$h":1,8']
    assert tomllib.loads(example(DYNAMIC, PROJECT)) == {"inputs": SHAPES}


def test_values_are_spelled_for_each_way_in():
    assert example(UNDECIDED, CONVERT) == "--value 'on=[true,true]', or use --to onnx"
    assert example(UNDECIDED, PROJECT) == 'inputs = [{ name = "on", value = [true, true] }], or use to = "onnx"'


def test_nodes_with_one_cause_are_shown_once_with_what_they_block():
    odd = [{"name": f"n{at}", "type": "Odd", "reason": "no", "outputs": ["y"], "blocks": ["onnx"]} for at in range(300)]
    assert describe_nodes([*odd, {"name": "last", "type": "Det", "reason": "nor"}]) == [
        "  n0, n1, n2, n3, n4 and 295 more (Odd): no",
        "    blocks the output y, to onnx",
        "  last (Det): nor",
        "  --json lists all 301 nodes",
    ]
