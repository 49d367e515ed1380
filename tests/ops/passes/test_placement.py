"""Where the nodes of a graph go, beside an accelerator. It needs no driver."""

import json
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from opforge import InputError
from opforge.plugin import Registry
from ops.plugins import load_registry
from tests.support.building import Forge, assert_identical, parse_model, values
from tests.support.gpu_models import DETECTOR


@pytest.fixture
def forge_with_acme(forge, monkeypatch):
    """With the example plugin's device, at these costs."""
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples" / "plugin")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    example = import_module("acme_ops.device").registry

    def make(**costs):
        registry = Registry()
        registry.include(load_registry())
        registry.add(replace(example.devices["acme"], **costs), *example.kernels.values())
        return Forge(forge.root, registry)

    return make


def places(built):
    kernels = json.loads((built.folder / "manifest.json").read_bytes())["kernels"]
    return {each["node"]: (each["device"], each["reason"]) for each in kernels}


def test_the_manifest_has_each_nodes_place_and_reason(forge):
    built = forge.model(DETECTOR, target="opencl", verify=False)
    found = places(built)
    assert {found[node] for node in ("stem", "box_head", "score_head", "mask_head")} == {
        ("opencl", "opencl accepts it")
    }
    assert found["nms"] == ("cpu", "opencl declines it: a size is known only at run time")
    assert all(device and reason for device, reason in found.values())
    assert "KERNEL(256) k" in (built.folder / "net.cl").read_text()


def test_a_small_island_stays_on_the_cpu_and_a_large_one_does_not(forge):
    text = "g (float[64,256] x) => (z) { [heavy] y = MatMul(x, w) [sort] top, _ = TopK(y, one) [light] z = Exp(top) }"
    found = places(forge.model(parse_model(text, w=(256, 256), one=[1]), target="opencl", verify=False))
    assert [found[node][0] for node in ("heavy", "sort", "light")] == ["opencl", "cpu", "cpu"]
    figures = f"64 operations, where the trip and 512 copied bytes cost {200_000 + 4 * 512}"
    assert found["light"][1] == f"its island is too small for opencl: {figures}"


@pytest.mark.parametrize(("trip_cost", "device"), [(100, "acme"), (101, "cpu")])
def test_an_island_pays_only_for_the_tensors_that_cross_its_edge(forge_with_acme, trip_cost, device):
    """It has 200 operations, and 800 bytes cross."""
    model = parse_model("g (float[100] x) => (y) { [a] a = Neg(x) [b] b = Sub(a, x) [c] y = Abs(b) }")
    built, x = forge_with_acme(byte_cost=1 / 8, trip_cost=trip_cost).model(model, target="acme"), values(100)
    assert [place for place, _ in places(built).values()] == [device, device, "cpu"]
    assert_identical(built(x), abs(-x - x))


def test_the_split_follows_dependencies_and_not_the_order_of_nodes(forge_with_acme):
    text = "g (float[9] x) => (y) { [a] a = Neg(x) [b] b = Abs(x) [c] c = Sub(a, x) [d] d = Abs(b) [e] y = Sub(c, d) }"
    built, x = forge_with_acme().model(parse_model(text), target="acme"), values(9)
    assert [step.nodes for step in built.manifest.steps if "acme_part" in step.symbol] == [["a", "c", "e"]]
    assert_identical(built(x), -x - x - abs(x))


def test_without_fallback_the_nodes_that_need_the_cpu_are_refused_by_name(forge):
    with pytest.raises(InputError, match=r'fallback: is false.*"nms" \(onnx.NonMaxSuppression\).*"top"') as refusal:
        forge.model(DETECTOR, target="opencl", fallback=False)
    assert refusal.value.code == "unsupported_ops"
    assert [node["name"] for node in refusal.value.details["nodes"]] == ["nms", "top", "kept"]


def test_a_dtype_that_a_device_lacks_goes_to_the_cpu_or_is_refused_by_name(forge_with_acme):
    forge, x = forge_with_acme(), values(5, "int16")
    with pytest.raises(InputError, match=r"\(negative\): acme declines it: it takes only float32, not int16"):
        forge.op("negative", x, target="acme", fallback=False)
    assert_identical(forge.run("negative", x, target="acme"), np.negative(x))
