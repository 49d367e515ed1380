"""Libraries for a mixed fleet."""

from dataclasses import replace

import numpy as np
import pytest

from opforge import InputError
from opforge.errors import OpforgeError
from ops import plugins
from ops.backends.cpu.gemm import microkernels
from tests.support.building import HOST, RUNNABLE_TARGETS, parse_model, run_onnxruntime, values
from tests.support.quantized import qdq_network

pytestmark = pytest.mark.skipif("x86-64-v3" not in RUNNABLE_TARGETS, reason="needs two x86-64 targets that run here")

# Winograd's filters transformed ahead and late, and columns that end within a vector.
NETWORK = parse_model(
    """g (float[1, 24, 28, 28] x) => (y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1)
        b = Conv<strides = [4, 4]>(a, w2)
        c = Conv<pads = [1, 1, 1, 1]>(b, w3)
        d = GlobalMaxPool(c)
        e = Flatten(d)
        y = MatMul(e, w4)
    }""",
    w1=(43, 24, 3, 3),
    w2=(256, 43, 1, 1),
    w3=(248, 256, 3, 3),
    w4=(248, 1003),
)


def each_variant(built, monkeypatch):
    for variant in set(built.manifest.variants) & set(RUNNABLE_TARGETS):
        monkeypatch.setenv("OPFORGE_VARIANT", variant)
        yield


def size_of(built):
    return (built.folder / built.manifest.library).stat().st_size


def test_float_variants_are_right_and_share_their_weights(forge, monkeypatch):
    built, x = forge.model(NETWORK, target="x86-64-any", verify=False), values((1, 24, 28, 28))
    assert (built.manifest.target, built.manifest.variants) == ("x86-64-any", ["x86-64-v4", "x86-64-v3", "x86-64-v2"])
    (wanted,) = run_onnxruntime(NETWORK, x)
    for _ in each_variant(built, monkeypatch):
        np.testing.assert_allclose(built(x), wanted, 0, 1e-4 * np.abs(wanted).max())
    assert size_of(built) < 1.1 * size_of(forge.model(NETWORK, target="x86-64-v4", verify=False))


def test_quantised_variants_give_the_same_bits(forge, monkeypatch):
    net = qdq_network()
    built = forge.model(net.model, target="x86-64-any", verify=False)
    assert built.manifest.variants == ["x86-64-v4-vnni", "x86-64-v4", "x86-64-v3-vnni", "x86-64-v3", "x86-64-v2"]
    for _ in each_variant(built, monkeypatch):
        net.check(built(*net.arrays))


def test_a_fault_in_the_poorest_variant_fails_the_job(forge, monkeypatch):
    rows = microkernels.MICROKERNELS
    broken = [replace(row, step=lambda total, *_: total) if row.name == "sse_bytes" else row for row in rows]
    monkeypatch.setattr(microkernels, "MICROKERNELS", broken)
    model = parse_model("g (uint8[2, 8] x) => (y) { y = MatMulInteger(x, w) }", w=values((8, 16), "int8"))
    with pytest.raises(OpforgeError, match="disagrees with onnxruntime"):
        forge.model(model, target="x86-64-any")


def test_a_variant_that_the_worker_cannot_run_leaves_the_library_unverified(forge, monkeypatch):
    flags = plugins._cpu_flags() - {"avx512f"}
    monkeypatch.setattr(plugins, "_cpu_flags", lambda: flags)
    verification = forge.op("exp", values(40), target="x86-64-any").manifest.verification
    assert verification.status == "not_run"
    assert verification.reason.startswith("its code for x86-64-v4 was not run: the worker's CPU lacks avx512")


def test_it_is_never_the_host_and_is_not_timed_or_paired(forge):
    assert not HOST.endswith("-any")
    with pytest.raises(InputError, match="name the one to time"):
        forge.op("exp", values(40), target="x86-64-any", profile=True)
    with pytest.raises(InputError, match="several CPUs"):
        forge.op("exp", values(40), target="x86-64-any+opencl")
