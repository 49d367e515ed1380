"""What the reader makes of a program. `make test-pytorch` holds each mapping to PyTorch itself."""

import numpy as np
import pytest

from opforge.errors import InputError
from opforge.loader import Bundle
from tests.support.building import values
from tests.support.formats.pytorch_files import Program, dense_layer, meta

X, W = values((4, 6)), values((5, 3), seed=1)


def test_a_write_through_a_view_reaches_the_other_views(forge):
    p = Program()
    y = p.call("aten.clone", [4, 6], p.input("x", [4, 6]), name="y")
    row = p.call("aten.select.int", [6], y, 0, 1)
    turned = p.call("aten.t", meta([6, 4], strides=[1, 6]), y)
    before, copy = p.call("aten.neg", [6], row), p.call("aten.reshape", [24], turned, [-1])
    odd = meta([3, 4], strides=[2, 6], offset=1)
    p.call("aten.mul_.Tensor", odd, p.call("aten.slice.Tensor", odd, turned, 0, 1, 6, 2), 3)
    p.call("aten.add_.Tensor", [24], p.call("aten.reshape", [24], y, [-1]), 1)
    p.call("aten.relu_", [24], copy)
    wanted = X.copy()
    wanted.T[1::2] *= 3
    wanted += 1
    got = forge.mapped(p.returns(y, row, before, copy).files(), X)
    for ours, theirs in zip(got, [wanted, wanted[1], -X[1], np.maximum(X.T.ravel(), 0)], strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_types_are_promoted_by_category(forge):
    p, n = Program(), np.array([-7, 0, 200], "int32")
    x, u = p.input("n", [3], "int32"), p.input("u", [3], "uint8")
    p.returns(
        p.call("aten.gt.Scalar", meta([3], "bool"), x, -0.5),
        p.call("aten.div.Tensor", [3], x, 2),
        p.call("aten.div.Tensor_mode", meta([3], "int32"), x, 2, rounding_mode="floor"),
        p.call("aten.add.Tensor", meta([3], "uint8"), u, 100),
        p.call("aten.eq.Tensor", meta([3], "bool"), x, u),
    )
    u = n.astype("uint8")
    wanted = [n > -0.5, (n / 2).astype("float32"), n // 2, u + 100, n == u]
    for ours, theirs in zip(forge.mapped(p.files(), n, u), wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_a_mutated_buffer_is_state(forge, is_decomposed):
    p = Program()
    total = p.weight("total", X, "buffer")
    y = p.call("aten.add.Tensor" if is_decomposed else "aten.add_.Tensor", [4, 6], total, p.input("x", [4, 6]))
    built = forge.files(p.returns(y, **{"total": y} if is_decomposed else {}).files())
    with Bundle(built.folder, 1) as bundle:
        for times in (2, 3):
            np.testing.assert_allclose(*bundle(X), X * times, rtol=1e-6)
        bundle.reset()
        np.testing.assert_array_equal(*bundle(X), X * 2)


def test_a_buffer_that_is_written_and_never_read_exports_to_openvino(forge):
    p = Program()
    total, _ = p.weight("total", X, "buffer"), p.weight("length", np.array(1), "buffer")
    y = p.call("aten.add.Tensor", [4, 6], total, p.input("x", [4, 6]))
    length = p.call("aten.add.Tensor", meta([], "int64"), p.input("position", [], "int64"), 1)
    built = forge.files(p.returns(y, total=y, length=length).files(), to="openvino")
    np.testing.assert_array_equal(built(X, np.array(3)), X * 2)


def subgraph(target, *args):
    p = Program()
    return p.returns(p.call(target, [4, 6], p.input("x", [4, 6]), *args, name="y"))


def test_branches_and_no_grad(forge):
    p = Program()
    x, flag = p.input("x", [4, 6]), p.input("flag", [], "bool")
    y = p.call("aten.clone", [4, 6], x, name="y")
    p.call("higher_order.wrap_with_set_grad_enabled", [4, 6], False, subgraph("aten.mul_.Tensor", 2), y)
    p.returns(p.call("higher_order.cond", [4, 6], flag, subgraph("aten.neg"), subgraph("aten.relu"), [y]))
    built = forge.files(p.files(), to="onnx", verify=False)
    np.testing.assert_array_equal(built(X, np.array(True)), -2 * X)
    np.testing.assert_array_equal(built(X, np.array(False)), np.maximum(2 * X, 0))


def test_attention_is_fused_and_a_masked_row_gives_zeros(forge):
    p, (q, k, v) = Program(), values((3, 1, 2, 16, 8)) / 4
    inputs = [p.input(name, q.shape) for name in "qkv"]
    p.returns(p.call("aten.scaled_dot_product_attention", q.shape, *inputs, p.input("mask", [16, 16], "bool")))
    built, mask = forge.files(p.files()), np.tri(16, k=-1, dtype=bool)
    weights = np.exp(q @ k.swapaxes(2, 3) / 8**0.5) * mask
    np.testing.assert_allclose(built(q, k, v, mask), weights @ v / weights.sum(3, keepdims=True).clip(1e-30), atol=1e-5)
    assert "fused_attention" in built.kernels


def test_a_batch_norm_goes_into_its_convolution(forge):
    p, x, (scale, bias, mean, variance) = Program(), values((1, 3, 2, 2)), np.abs(values((4, 5, 1, 1)))
    y = p.call("aten.conv2d", [1, 5, 2, 2], p.input("x", x.shape), p.weight("w", W[..., None, None]))
    statistics = [p.weight(f"s{at}", each.ravel()) for at, each in enumerate((scale, bias, mean, variance))]
    built = forge.files(
        p.returns(p.call("aten.batch_norm", [1, 5, 2, 2], y, *statistics, False, 0.1, 0.01, False)).files()
    )
    wanted = (np.einsum("nchw,oc->nohw", x, W) - mean) / np.sqrt(variance + 0.01) * scale + bias
    np.testing.assert_allclose(built(x), wanted, atol=1e-4)
    assert [each.op for each in built.manifest.kernels] == ["onnx.Conv"]


def test_a_symbolic_size_has_the_files_range(forge):
    p = Program(s0=(3, 9))
    x = p.input("x", ["s0", 6])
    count = p.call("aten.sym_size.int", "size", x, 0)
    built = forge.files(
        p.returns(p.call("aten.div.Tensor", [6, "s0"], p.call("aten.view", [6, "s0"], x, [6, count]), count)).files()
    )
    assert [(each.name, each.min, each.max) for each in built.manifest.dims] == [("s0", 3, 9)]
    for x in (values((3, 6)), values((9, 6))):
        np.testing.assert_allclose(built(x), x.reshape(6, -1) / len(x), rtol=1e-6)


EVEN, NOT_SEVEN = "(L['x'].size()[0] % 2) == 0", "L['x'].size()[0] != 7"


def test_a_request_is_narrowed_to_the_files_min_and_guards(forge):
    files = dense_layer(W, "s0", s0=(3, None), guards=[EVEN]).files()
    built = forge.files(files, inputs=[{"name": "x", "shape": ["n", 3]}], dims={"n": {"max": 9}})
    assert [(each.name, each.min, each.max, each.step) for each in built.manifest.dims] == [("n", 4, 8, 2)]


@pytest.mark.parametrize(
    ("program", "options", "problem"),
    [
        ({"s0": (2, None)}, {}, '"dims": {"s0": {"max"'),
        ({"s0": (3, 9)}, {"dims": {"s0": {"max": 10}}}, "exported for sizes from 3 to 9"),
        ({"s0": (3, 9)}, {"dims": {"s0": 2}}, "exported for sizes from 3 to 9"),
        ({"s0": (3, 9)}, {"inputs": [{"name": "x", "shape": [4, 4]}]}, 'axis 1 of "x" was exported for the size 3'),
        ({"s0": (3, 9), "guards": [EVEN]}, {"dims": {"s0": 5}}, r"fails at x.shape\[0\] = 5"),
        ({"s0": (3, 9), "guards": [NOT_SEVEN]}, {}, r"fails at x.shape\[0\] = 7"),
    ],
)
def test_sizes_that_the_graph_does_not_hold_for_are_refused(forge, program, options, problem):
    with pytest.raises(InputError, match=problem):
        forge.files(dense_layer(W, "s0", **program).files(), **options)


def test_a_cut_names_the_graphs_tensors(forge):
    files = dense_layer(W).files()
    np.testing.assert_allclose(forge.mapped(files, X[:2, :3], outputs=["linear"]), X[:2, :3] @ W.T, atol=1e-5)
    np.testing.assert_array_equal(forge.mapped(files, X[:2, :5], inputs=[{"name": "linear"}]), X[:2, :5].clip(0))


@pytest.mark.parametrize("spelling", ["acme.tilt", "acme::tilt", "torch.ops.acme.tilt.default"])
def test_a_custom_op_takes_a_users_function(forge, spelling):
    p = Program()
    x = p.input("x", [4, 6])
    y = p.call("acme.tilt", [4, 6], x, p.weight("w", X[0]), slope=2.0)
    source = f'@maps("pytorch", "{spelling}")\ndef tilt(x, w, *, slope: float):\n    return x * slope + w\n'
    files = p.returns(p.call("aten.relu_", [4, 6], y)).files() | {"ops.py": source.encode()}
    np.testing.assert_allclose(forge.mapped(files, X), np.maximum(X * 2 + X[0], 0), rtol=1e-6)


@pytest.mark.parametrize(
    ("target", "result", "args", "kwargs", "problem"),
    [
        (
            "acme.tilt",
            [4, 6],
            [],
            {"slope": 2.0},
            r'@maps\("pytorch", "acme.tilt"\)\ndef tilt_node\(x, \*, slope: float',
        ),
        ("acme.scribble", None, [], {}, "acme.scribble, which may write to its operands"),
        ("aten.gelu", [4, 6], [], {"approximate": "cubic"}, 'the approximation "cubic"'),
        ("aten.gelu", [4, 6], [], {"novel": 1}, "novel"),
        ("aten.relu", [4, 6], [3], {}, "too many positional arguments"),
        ("aten.dropout", [4, 6], [0.5, True], {}, r"model.eval\(\)"),
        ("aten.relu", [4, 7], [], {}, r"the file says that it gives the shape \(4, 7\)"),
    ],
)
def test_a_node_is_refused_with_its_cause(forge, target, result, args, kwargs, problem):
    p = Program()
    x = p.call("aten.neg", [4, 6], p.input("x", [4, 6]))
    y = p.call(target, result, x, *args, **kwargs)
    with pytest.raises(InputError, match=problem):
        forge.files(p.returns(y if result else x).files(), to="onnx")


def test_a_check_lists_what_would_not_convert(forge):
    p = Program()
    y = p.call("aten.relu", [4, 6], p.call("aten.digamma", [4, 6], p.input("x", [4, 6]), name="odd"))
    built = forge.files(p.returns(y).files(), to="check")
    assert [(each.name, each.type) for each in built.manifest.report.nodes] == [("odd", "aten.digamma")]


def test_a_write_through_an_unknown_view_is_not_lost(forge):
    p = Program()
    x = p.call("aten.neg", [4, 6], p.input("x", [4, 6]))
    p.call("aten.relu_", [4, 6], p.call("aten._neg_view", [4, 6], x))
    with pytest.raises(InputError, match="_neg_view, which may be a view"):
        forge.files(p.returns(x).files(), to="onnx")


def test_a_cache_that_grows_may_be_asked_for_as_state(forge):
    p = Program(s0=(2, 3))
    present = p.call("aten.cat", ["s1", 6], [p.input("past", ["s0", 6]), p.input("x", [1, 6])], name="present")
    p.returns(p.call("aten.sum.dim_IntList", [6], present, [0]), present)
    with Bundle(forge.files(p.files(), state=[{"input": "past", "output": "present"}]).folder, 1) as bundle:
        for step in range(3):
            np.testing.assert_allclose(*bundle(X[step : step + 1]), X[: step + 1].sum(0), atol=1e-6)
