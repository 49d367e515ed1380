"""bfloat16 in op specs and models. Expected values are ml_dtypes' roundings of NumPy's float32."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opforge.errors import InputError
from tests.e2e.devices.catalogue import OPS, build_ops, check_ops
from tests.support.building import HOST, assert_identical, parse_model, values

EVERY = np.arange(2**16, dtype="uint16").view(bfloat16)


def assert_same(got, want):
    assert_identical(got, want.astype(bfloat16))


def rounded(x):
    return x.astype(bfloat16).astype("float32")


def test_every_value_and_every_tie_is_cast_as_ml_dtypes_does(forge):
    ends = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (np.arange(2**16, dtype="uint32")[:, None] << 16 | ends).view("float32")
    with np.errstate(invalid="ignore"):
        assert_same(forge.run("onnx.Cast", x, attrs={"to": 16}).view(bfloat16), x)
    wide = forge.run("onnx.Cast", EVERY, attrs={"to": 1})
    np.testing.assert_array_equal(wide.view("uint32"), EVERY.view("uint16").astype("uint32") << 16)


@pytest.mark.parametrize(
    ("op", "reference"), [("subtract", np.subtract), ("maximum", np.maximum), ("onnx.Div", np.divide)]
)
def test_an_op_computes_in_float32_and_rounds_once(forge, op, reference):
    x, y = (values((5, 37), seed=seed).astype(bfloat16) for seed in (0, 1))
    built = forge.op(op, x, y)
    assert built.manifest.verification.status == "passed"
    assert_same(built(x, y), reference(x.astype("float32"), y.astype("float32")))


def test_every_op_of_floats_agrees_with_its_reference(forge):
    graph, artifact, _ = build_ops(forge, HOST, [(op, "bfloat16") for op in OPS])
    assert len(graph.calls) > 30
    with artifact.start() as run:
        check_ops(graph, run)


def test_a_sum_is_not_rounded_on_the_way(forge):
    """In bfloat16, 256 + 1 is 256."""
    ones = np.ones((1, 1024), bfloat16)
    built = forge.spec(
        op="batch_matmul",
        inputs=[{"shape": [1, 1024], "dtype": "bfloat16"}, {"value": [[1, 0.5]] * 1024, "dtype": "bfloat16"}],
    )
    assert built(ones).astype("float32").tolist() == [[1024, 512]]


def test_the_loader_takes_bits_and_needs_no_ml_dtypes(forge):
    built = forge.op("negative", np.zeros(2, bfloat16))
    script = """
import sys
sys.modules["ml_dtypes"] = None
import numpy, opforge_bundle
print(opforge_bundle.Bundle()(numpy.array([0x3F80, 0xC000], "uint16")))"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=built.folder, text=True)
    assert printed == f"[array([{0xBF80}, {0x4000}], dtype=uint16)]\n"
    with pytest.raises(ValueError, match="must be bfloat16"):
        built(np.zeros(2, "float16"))


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_a_model_with_bfloat16_ports_and_weights(forge, to):
    x, w, v = (values(shape, seed=1).astype(bfloat16) for shape in ((1, 4, 5, 5), (8, 4, 1, 1), (25, 3)))
    model = parse_model(
        """net (bfloat16[1,4,5,5] x) => (bfloat16[8,3] y) {
            a = Conv(x, w) r = Relu(a) f = Flatten<axis=2>(r) y = MatMul(f, v) }""",
        22,
        w=w,
        v=v,
    )
    built = forge.model(model, to=to)
    assert (built.manifest.verification.status, built.manifest.outputs[0].dtype) == ("passed", "bfloat16")
    if to == "native":
        maps = rounded(w.astype("float32").reshape(8, 4) @ x.astype("float32").reshape(4, 25)).clip(0)
        assert_same(built(x), maps @ v.astype("float32"))


def test_each_node_of_a_model_rounds(forge):
    nodes = "h = Cast<to=16>(x) a = Add(h, big) s = Sub(a, big) y = Cast<to=1>(s)"
    built = forge.model(parse_model(f"net (float[3] x) => (y) {{ {nodes} }}", big=np.array(256, bfloat16)))
    assert built(np.float32([1, 3, 0.4])).tolist() == [0, 4, 0]


def test_a_table_takes_two_bytes_for_each_value(forge):
    w = values((512, 512)).astype(bfloat16)
    nodes = "rows = Gather(table, i) h = Add(rows, rows) y = Cast<to=1>(h)"
    built = forge.model(parse_model(f"net (int64[2] i) => (y) {{ {nodes} }}", table=w))
    assert (built.folder / built.manifest.library).stat().st_size < 1.2 * w.nbytes
    np.testing.assert_array_equal(built(np.array([0, -1])), 2 * w[[0, -1]].astype("float32"))


@pytest.mark.parametrize(
    "spec",
    [
        {"source": "def f(x):\n    return x.astype('bfloat16')", "inputs": [{"shape": [2]}]},
        {"op": "abs", "inputs": [{"value": [3.4e38], "dtype": "bfloat16"}]},
    ],
)
def test_what_bfloat16_cannot_do_is_refused(forge, spec):
    with pytest.raises(InputError, match="bfloat16"):
        forge.spec(**spec)


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_a_deep_model_is_verified_though_its_roundings_fall_both_ways(forge, to):
    layers = " ".join(f"m{n} = MatMul(h{n}, w{n}) t{n} = Tanh(m{n}) h{n + 1} = Add(t{n}, h{n})" for n in range(12))
    weights = {f"w{n}": (values((96, 96), seed=n) / 16).astype(bfloat16) for n in range(12)}
    graph = f"net (float[16,96] x) => (y) {{ h0 = Cast<to=16>(x) {layers} y = Cast<to=1>(h12) }}"
    assert forge.model(parse_model(graph, **weights), to=to).manifest.verification.status == "passed"


def test_a_loop_carries_bfloat16(forge):
    body = "b (int64 i, bool go, bfloat16[2] s) => (bool on, bfloat16[2] t) { on = Identity(go) t = Add(s, x) }"
    model = parse_model(f'net (bfloat16[2] x) => (bfloat16[2] y) {{ y = Loop<body={body}>(n, "", x) }}', n=3)
    assert_same(forge.model(model)(np.array([1, -0.5], bfloat16)), np.float32([4, -2]))
