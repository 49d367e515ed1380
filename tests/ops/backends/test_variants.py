"""Libraries for a mixed fleet."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from opforge import InputError
from opforge.errors import OpforgeError
from ops import plugins
from ops.backends.cpu.gemm import microkernels
from ops.backends.cpu.winograd import integers
from ops.backends.cpu.winograd.integer_filters import SliverFilters
from tests.support.building import HOST, RUNNABLE_TARGETS, parse_model, run_onnxruntime, values
from tests.support.quantized import Quantized, integer_products, qdq_network
from tests.support.wide_vectors import avx512_on_avx2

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
    # The variants that cannot transform `w3` as they run share one transformed copy.
    copy = 248 * 256 * 16 * 4
    assert size_of(built) < 1.1 * (size_of(forge.model(NETWORK, target="x86-64-v4", verify=False)) + copy)


def test_quantised_variants_give_the_same_bits(forge, monkeypatch):
    net = qdq_network()
    built = forge.model(net.model, target="x86-64-any", verify=False)
    assert built.manifest.variants == ["x86-64-v4-vnni", "x86-64-v4", "x86-64-v3-vnni", "x86-64-v3", "x86-64-v2"]
    for _ in each_variant(built, monkeypatch):
        net.check(built(*net.arrays))


def dense_convolutions():
    """For Winograd: in several chunks, with a last panel that moves back, and with channels that fill no strip."""
    net = Quantized()
    for channels, filters in ((320, 256), (32, 48), (16, 40), (20, 21)):
        x, w = net.input((1, channels, 13, 14), "uint8"), net.drawn((filters, channels, 3, 3), "int8") // 4
        net.outputs.append(net.op("ConvInteger", x, net.constant(w), pads=[1] * 4))
    return net, ReferenceEvaluator(net.finished()).run(None, {f"x{n}": x for n, x in enumerate(net.arrays)})


def test_variants_without_vnni_run_winograd_on_the_same_filters(forge, monkeypatch):
    (net, wanted), stored = dense_convolutions(), integers.stored_filters
    layouts = set()

    def noted(code, *arguments):
        layouts.add((code.target.name, type(filters := stored(code, *arguments))))
        return filters

    monkeypatch.setattr(integers, "stored_filters", noted)
    built = forge.model(net.model, target="x86-64-any", verify=False, weights="file")
    assert {name for name, layout in layouts if layout is SliverFilters} == {"x86-64-v2", "x86-64-v3", "x86-64-v4"}
    assert built.manifest.weights_bytes < 1.1 * sum(len(each.raw_data) for each in net.model.graph.initializer)
    for _ in each_variant(built, monkeypatch):
        net.check(built(*net.arrays), wanted)


def test_the_widest_tiles_read_several_slivers(forge, monkeypatch):
    target = avx512_on_avx2(monkeypatch, in_fleet=True)
    for net, wanted in (integer_products(), dense_convolutions()):
        net.check(forge.model(net.model, target=target, verify=False)(*net.arrays), wanted)
    (wanted,) = run_onnxruntime(NETWORK, x := values((1, 24, 28, 28)))
    got = forge.model(NETWORK, target=target, verify=False)(x)
    np.testing.assert_allclose(got, wanted, 0, 1e-4 * np.abs(wanted).max())


def test_a_fault_in_the_poorest_variant_fails_the_job(forge, monkeypatch):
    rows = microkernels.MICROKERNELS
    broken = [replace(row, step=lambda total, *_: total) if row.name == "sse_pairs" else row for row in rows]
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
