"""Definitions, kernels and devices, added as a plugin adds them; and the verification that guards them."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from tvm import te

from opforge import InputError, OpforgeError
from opforge.plugin import Declined, Definition, Device, Kernel, Registry
from ops.catalogue import describe_ops, describe_targets
from ops.names import checked_name, default_name
from ops.plugins import load_registry
from tests.support.building import FOREIGN_TARGET, HOST, Forge, parse_model, values

TENSORFLOW_SAMPLES = """abs batch_matmul ceil cumprod equal exp expm1 floor greater_equal l2_loss log log1p logical_and
logical_not maximum minimum mod negative pow rint round sign sqrt square squared_difference subtract tile truncatemod"""
CAFFE_SAMPLES = "Concat Exp Log Power Reduction Tile Upsample"


@pytest.fixture
def forge_with(forge):
    def extended(*entries):
        registry = Registry()
        registry.include(load_registry())
        registry.add(*entries)
        return Forge(forge.root, registry)

    return extended


def kernel(name, score, compute=None, op="exp"):
    return Kernel(name, "cpu", lambda call, target: score, (op,), compute)


def test_the_36_ops_answer_to_their_sample_names():
    names = {f"custom_{op}": op for op in TENSORFLOW_SAMPLES.split()} | {
        "SpatialTransformer": "caffe.spatial_transformer"
    }
    names |= {f"custom_{op}": f"caffe.{op.lower()}" for op in CAFFE_SAMPLES.split()}
    assert len(names) == 36
    assert {alias: load_registry().definition(alias).name for alias in names} == names


@pytest.mark.parametrize(
    "entry",
    [
        Definition("exp", abs),
        Definition("mine", abs, aliases=("custom_exp",)),
        kernel("vector", 1),
        Device("cpu", (), abs),
    ],
)
def test_a_name_cannot_be_registered_twice(forge_with, entry):
    with pytest.raises(ValueError, match="registered twice"):
        forge_with(entry)


def test_a_plugins_op_is_listed_built_and_verified(forge_with):
    plugin = Registry()

    @plugin.define("acme.leak", reference=lambda x, slope: np.where(x < 0, x * np.float32(slope), x))
    def leak(x, *, slope: float = 0.5):
        """Negative values shrink"""
        return te.compute(x.shape, lambda i: te.if_then_else(x[i] < 0, x[i] * slope, x[i]))

    forge = forge_with(*plugin.definitions.values())
    assert forge.run("acme.leak", np.array([-8, 3], "float32"), attrs={"slope": 0.25}).tolist() == [-2, 3]
    listed = next(op for op in describe_ops(forge.builder.registry) if op["name"] == "acme.leak")
    assert (listed["summary"], listed["inputs"], listed["attrs"]["properties"]["slope"]["default"]) == (
        "Negative values shrink",
        ["x"],
        0.5,
    )


def test_a_plugins_device_is_listed_and_builds_its_targets(forge_with):
    cpu = load_registry().devices["cpu"]
    target = replace(load_registry().targets[HOST], name="acme-1", device="acme")
    forge = forge_with(
        Device("acme", (target,), cpu.build, takes_modules=True), Kernel("acme_exp", "acme", lambda *_: 1, ("exp",))
    )
    assert "acme-1" in [each["name"] for each in describe_targets(forge.builder.registry, HOST)]
    assert forge.op("exp", values(5), target="acme-1").kernels == ["acme_exp"]
    with pytest.raises(InputError, match='no kernel runs "log" on acme-1'):
        forge.op("log", values(5), target="acme-1")


def test_the_manifest_says_which_kernel_won_and_why_the_others_did_not(forge_with):
    rivals = [kernel("b_tied", 50), kernel("a_tied", 50), kernel("picky", Declined("only on Tuesdays"))]
    for entries in (rivals, rivals[::-1]):
        (choice,) = forge_with(*entries).op("exp", values(5)).manifest.kernels
        assert (choice.kernel, choice.score) == ("a_tied", 50)
        others = {other.kernel: other.declined or other.score for other in choice.others}
        assert others == {"b_tied": 50, "picky": "only on Tuesdays", "reference": 0, "vector": 10}


def test_reference_forces_the_plain_kernels(forge):
    (choice,) = forge.op("batch_matmul", values((9, 9)), values((9, 9)), kernels="reference").manifest.kernels
    assert choice.kernel == "reference"
    assert {other.declined for other in choice.others} == {"the request asks for the reference kernels"}


WRONG_KERNELS = {
    "slightly off": ("exp", lambda x: te.compute(x.shape, lambda i: te.exp(x[i]) * 1.000002)),
    "one element": ("exp", lambda x: te.compute(x.shape, lambda i: te.if_then_else(i < 998, te.exp(x[i]), x[i]))),
    "loses NaN": ("abs", lambda x: te.compute(x.shape, lambda i: te.if_then_else(te.abs(x[i]) > 0, te.abs(x[i]), 0.0))),
    "sign of zero": ("abs", lambda x: te.compute(x.shape, lambda i: te.if_then_else(x[i] < 0, -x[i], x[i]))),
    "reads outside": ("exp", lambda x: te.compute(x.shape, lambda i: te.exp(x[i + 1]))),
}


@pytest.mark.parametrize("fault", WRONG_KERNELS)
def test_a_wrong_kernel_fails_verification(forge_with, fault):
    op, compute = WRONG_KERNELS[fault]
    forge = forge_with(kernel("wrong", 99, compute, op))
    with pytest.raises(OpforgeError, match="disagrees with numpy") as failure:
        forge.op(op, values(999))
    assert (failure.value.code, failure.value.status) == ("verification_failed", 500)
    assert forge.op(op, values(999), kernels="reference").manifest.verification.status == "passed"


def test_a_kernel_for_an_op_also_serves_it_in_a_model_and_is_verified_there(forge_with):
    forge = forge_with(kernel("wrong", 99, WRONG_KERNELS["one element"][1]))
    with pytest.raises(
        OpforgeError, match=r'disagrees with onnxruntime .* 1 of 999 values of "y" differ; the first, at \[998\]'
    ):
        forge.model(parse_model("g (float[999] x) => (y) { a = Neg(x) y = Exp(a) }"))


def test_the_request_may_set_the_tolerance(forge, forge_with):
    sloppy = forge_with(kernel("sloppy", 99, WRONG_KERNELS["slightly off"][1]))
    assert sloppy.op("exp", values(999), verify={"rtol": 1e-5}).manifest.verification.status == "passed"
    with pytest.raises(InputError, match="the default tolerance is met, so loosen"):
        forge.op("exp", values(999), verify={"rtol": 0, "atol": 0})


def test_a_build_that_cannot_run_here_says_so(forge):
    verification = forge.op("exp", values(5), target=FOREIGN_TARGET).manifest.verification
    assert verification.status == "not_run"
    assert f"cannot run {FOREIGN_TARGET}" in verification.reason
    assert forge.op("exp", values(5), verify=False).manifest.verification.status == "not_run"
    with pytest.raises(InputError, match=r"verify\.required"):
        forge.op("exp", values(5), target=FOREIGN_TARGET, verify={"required": True})


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("batch_matmul", "batch_matmul"),
        ("exp", "x_exp"),
        ("int", "x_int"),
        ("timer", "x_timer"),
        ("m", "x_m"),
        ("3d net (1)", "x_3d_net_1"),
        ("模型", "x"),
    ],
)
def test_default_names_are_identifiers_that_clash_with_nothing(source, name):
    assert checked_name(default_name(source, "x")) == name


def test_opforge_imports_lightly_beside_a_project_of_the_same_names(tmp_path):
    for package in ("ops", "service", "workers"):
        (tmp_path / f"{package}.py").write_text("raise SystemExit('the wrong package')")
    script = "import sys, opforge, opforge.plugin; print(sorted({'tvm', 'sqlalchemy', 'ops'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[]\n"
