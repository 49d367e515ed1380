"""A bundle's graph.json, and a report's stub."""

import json

import pytest

from opforge.errors import InputError
from tests.support.building import parse_model

NET = "net (float[N,2] x) => (y) { a = MatMul(x, w) y = acme.Odd(a) }"


def test_the_graph_is_the_whole_model_without_its_weights_whatever_the_cut(forge):
    built = forge.model(parse_model(NET, w=(2, 3)), to="check", outputs=["a"])
    graph = json.loads((built.folder / "graph.json").read_text())
    assert [(node["type"], node["inputs"], node["outputs"]) for node in graph["nodes"]] == [
        ("MatMul", ["x"], ["a"]),
        ("acme.Odd", ["a"], ["y"]),
    ]
    assert (graph["outputs"], graph["tensors"]["a"]) == (["y"], {"dtype": "float32", "shape": ["N", 3]})
    assert built.manifest.report.stub is None


def test_a_node_names_those_in_its_branches(forge):
    branches = "then_branch = t () => (a) { a = acme.Odd(x) }, else_branch = e () => (b) { b = Neg(x) }"
    built = forge.model(parse_model(f"net (bool c, float[2] x) => (y) {{ y = If<{branches}>(c) }}"), to="check")
    (node,) = json.loads((built.folder / "graph.json").read_text())["nodes"]
    assert node == {"name": "y", "type": "If", "inputs": ["c", "x"], "outputs": ["y"], "inner": ["a", "b"]}


def test_a_report_has_the_stub_of_a_type_that_nothing_maps(forge):
    report = forge.model(parse_model(NET, w=(2, 3)), to="check").manifest.report
    assert report.stub.startswith('@maps("onnx", "acme.Odd")')


@pytest.mark.parametrize("to", ["check", "onnx"])
def test_only_a_check_that_fails_has_the_graph_in_its_error(forge, to):
    with pytest.raises(InputError) as refusal:
        forge.model(parse_model(NET, w=(2, 3)), to=to, outputs=["nowhere"])
    assert ("graph" in refusal.value.details) == (to == "check")
