"""Paddle models in bfloat16. Expected values are ml_dtypes' roundings of NumPy's float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ops.onnx_runtime import open_session, with_bfloat16_arrays
from tests.support.building import assert_identical, values
from tests.support.formats.paddle_building import Case, JsonProgram, in_each_form, op, pdmodel

X, W = values((4, 6)).astype(bfloat16), values((6, 3), seed=1).astype(bfloat16)
WIDE, GAIN, IDS = X.astype("float64"), values(6, seed=2), np.array([3, 0, 1])
NORMAL = (WIDE - WIDE.mean(1, keepdims=True)) / np.sqrt(WIDE.var(1, keepdims=True) + 1e-5)
# bfloat16 holds no odd number above 256.
LINE = values((1, 1, 1, 301), seed=3).astype(bfloat16)


def rounded(x):
    return np.asarray(x).astype(bfloat16)


def old_net():
    ops = [
        op("cast", "x", "narrow", in_dtype="float32", out_dtype="bfloat16"),
        op("matmul_v2", {"X": "narrow", "Y": "w"}, "product"),
        op("elementwise_mul", {"X": "product", "Y": "product"}, "y"),
    ]
    return pdmodel(ops, {"x": X.shape}, "y", {"w": W})


def new_net():
    net = JsonProgram()
    narrow = net.op("cast", net.input("x", values(X.shape)), dtype="bfloat16")
    product = net.op("matmul", narrow, net.weight("w", W))
    return net.files(net.op("multiply", product, product))


@pytest.mark.parametrize("files", [old_net, new_net])
def test_weights_and_casts_are_read_and_each_op_rounds(forge, files):
    built = forge.files(files())
    assert (built.manifest.verification.status, built.manifest.outputs[0].dtype) == ("passed", "bfloat16")
    product = rounded(WIDE @ W.astype("float64")).astype("float64")
    assert_identical(built(values(X.shape)).view(bfloat16), rounded(product**2))


CASES = [
    Case("scale", {"X": X, "scale": 0.3}, rounded(WIDE * 0.3 + 0.7), bias=0.7),
    Case("layer_norm", {"X": X, "Scale": GAIN}, rounded(NORMAL * GAIN), "Y"),
    Case("softmax", X, rounded(np.exp(WIDE) / np.exp(WIDE).sum(1, keepdims=True)), axis=-1),
    Case("add elementwise_add", {"X": X, "Y": GAIN}, (WIDE + GAIN).astype("float32")),
    Case("less_than", {"X": X, "Y": X[::-1].copy()}, np.less(WIDE, WIDE[::-1])),
    Case("sum reduce_sum", X, np.float32(WIDE.sum()), new={"dtype": "float32"}, old={"out_dtype": "float32"}),
    Case("cast", X, WIDE.astype("float32"), new={"dtype": "float32"}, old={"out_dtype": "float32"}),
    Case("full_like fill_any_like", {"X": X, "value": 0.3}, rounded(np.full(X.shape, 0.3)), dtype="bfloat16"),
    Case(
        "embedding lookup_table_v2", {"Ids": IDS, "W": X}, rounded(np.where(IDS[:, None], WIDE[IDS], 0)), padding_idx=0
    ),
    Case("concat", {"X": (X, X), "axis": 0}, np.concatenate([X, X])),
    Case("- bilinear_interp_v2", LINE, LINE.repeat(2, 2), out_h=2, out_w=301, align_corners=False),
]


@pytest.mark.parametrize(("case", "form"), in_each_form(CASES))
def test_an_op_computes_in_float32_and_rounds_once(forge, case, form):
    built = forge.files(case.files(form), to="onnx", verify=False)
    session = with_bfloat16_arrays(open_session((built.folder / "model.onnx").read_bytes()))
    assert_identical(session.run(None, case.inputs)[0], np.asarray(case.want[0]))
