"""TVM code that stands for a model's nodes, and a plugin's schedule."""

import numpy as np
import pytest
from tvm import te

from opforge.errors import InputError
from opforge.plugin import Registry
from ops.plugins import load_registry
from tests.support.building import Forge, parse_model, run_onnxruntime, values
from tests.support.tvm_code import MATMUL, source_of

X, W, FILTERS = values((1, 8, 6, 6)), values((36, 32), seed=1), values((8, 8, 3, 3), seed=2)
NET = """g (float[{}, 8, 6, 6] x) => (y) {{
    c = Conv<pads=[1, 1, 1, 1]>(x, filters)
    rows = Flatten<axis=2>(c)
    p = {}(rows, w)
    y = Relu(p)
}}"""
(WANTED,) = run_onnxruntime(parse_model(NET.format(1, "MatMul"), w=W, filters=FILTERS), X)
MAPS = '@maps("onnx", "acme.Product")'
SCHEDULED, IN_TE = MAPS + MATMUL, f"{MAPS}\ndef product(a, b):\n    return topi.matmul(a, b)\n"
REFERENCE = "\ndef reference(a, b):\n    return a @ b\n"


def convert(forge, source, batch=1, **options):
    model = parse_model(NET.format(batch, "acme.Product"), w=W, filters=FILTERS)
    return forge.files({"net.onnx": model.SerializeToString(), "ops.py": source_of(source).encode()}, **options)


@pytest.mark.parametrize(
    ("source", "to", "covers"),
    [
        (SCHEDULED + REFERENCE, "native", "source"),
        (SCHEDULED, "onnx", "compilation"),
        (IN_TE, "openvino", "compilation"),
    ],
)
def test_it_stands_for_a_node_in_every_output(forge, source, to, covers):
    built = convert(forge, source, to=to)
    np.testing.assert_allclose(built(X), WANTED, rtol=1e-3, atol=1e-2)
    assert (built.manifest.verification.status, built.manifest.verification.covers) == ("passed", covers)
    assert to != "native" or "stock_tvm" in built.kernels


def test_a_compute_takes_the_models_dimensions(forge):
    built = convert(forge, IN_TE + REFERENCE, "batch", dims={"batch": {"max": 4}})
    np.testing.assert_allclose(built(np.concatenate([X] * 3)), np.concatenate([WANTED] * 3), rtol=1e-3, atol=1e-2)


def test_a_nodes_attrs_and_a_prim_func_with_layouts_around_it(forge):
    source = """
    @maps("onnx", "acme.Shift")
    @T.prim_func(s_tir=True)
    def shift(x: T.Buffer((1, 8, 6, 6), "float32"), y: T.Buffer((1, 8, 6, 6), "float32"), by: T.float32):
        for c, i, j in T.grid(8, 6, 6):
            y[0, c, i, j] = x[0, c, i, j] + by * T.Cast("float32", c)
    """
    graph = "g (float[1, 8, 6, 6] x) => (y) {{ c = Conv<pads=[1, 1, 1, 1]>(x, f) s = {} y = Conv(s, f) }}"
    steps = np.arange(8, dtype="float32").reshape(8, 1, 1) * 2
    (wanted,) = run_onnxruntime(parse_model(graph.format("Add(c, steps)"), f=FILTERS, steps=steps), X)
    model = parse_model(graph.format("acme.Shift<by=2.0>(c)"), f=FILTERS)
    files = {"net.onnx": model.SerializeToString(), "ops.py": source_of(source).encode()}
    np.testing.assert_allclose(forge.files(files)(X), wanted, rtol=1e-3, atol=0.1)
    with pytest.raises(InputError, match="no formula that ONNX could say"):
        forge.files(files, to="onnx")


@pytest.mark.parametrize("source", [SCHEDULED, IN_TE])
def test_one_that_disagrees_with_its_reference_fails_the_model(forge, source):
    with pytest.raises(InputError, match=r"ops\.py, line \d+, column 1: \w+ disagrees with the source's reference"):
        convert(forge, source + REFERENCE.replace("a @ b", "a @ b * 1.1"))


@pytest.mark.parametrize(
    ("verify", "problem"), [(True, "line 7, column 1: wild writes outside"), (False, "crashed as they were timed")]
)
def test_loops_that_crash_are_refused_with_a_profile_too(forge, verify, problem):
    source = f"""
    {MAPS}
    @T.prim_func(s_tir=True)
    def wild(a: T.Buffer((8, 36), "float32"), b: T.Buffer((36, 32), "float32"), y: T.Buffer((8, 32), "float32")):
        for i in range(2**25):
            y[i, 0] = a[0, 0]
    """
    with pytest.raises(InputError, match=problem):
        convert(forge, source, profile=True, verify=verify)


def test_a_plugin_gives_a_kernel_a_schedule(tmp_path):
    registry = Registry()
    registry.include(load_registry())

    def product(a, b, *, adj_x, adj_y):
        k = te.reduce_axis((0, b.shape[0]))
        return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")

    def by_rows(schedule, target):
        i, j, k = schedule.get_loops("c")
        outer, lanes = schedule.split(j, [None, target.vector_bytes // 4])
        schedule.reorder(i, outer, k, lanes)
        schedule.vectorize(lanes)
        schedule.parallel(i)

    registry.kernel("by_rows", device="cpu", ops=["batch_matmul"], compute=product, schedule=by_rows)(lambda *_: 99)
    forge, rows = Forge(tmp_path, registry), X.reshape(8, 36)
    built = forge.op("batch_matmul", rows, W)
    np.testing.assert_allclose(built(rows, W), rows @ W, rtol=1e-4, atol=1e-4)
    assert built.kernels == ["by_rows"] and built.manifest.verification.status == "passed"
    dynamic = forge.spec(op="batch_matmul", inputs=[{"shape": ["n", 36]}, {"shape": [36, 32]}], dims={"n": {"max": 8}})
    assert "by_rows" not in dynamic.kernels
