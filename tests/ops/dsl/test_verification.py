"""Verification passes right ops, however rounding moves them, and fails wrong ones."""

# ruff: noqa: E501

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

from opforge import OpforgeError, Verify
from ops.dsl.oracle import evaluate
from tests.ops.dsl.python import traced
from workers.verification.custom_ops import verify_custom_op
from workers.verification.verdict import NotRun

INPUTS = [{"shape": [96, 200]}, {"shape": [200, 96]}, {"shape": [96], "dtype": "int32"}]
# Each would set off a plain comparison with a tolerance.
TOUCHY = """
(x * x).mean(1) - x.mean(1) ** 2
(exp(x / 1000) - 1) / x + (x + 1e4) - 1e4
log(exp(x)) - x + w.T ** tanh(x)
floor(exp(x) * 1000) + round(x @ w @ x)
where(tanh(x) > 0.5, 1, x) + sign(x - x.mean(1, keepdims=True))
(x @ w > 0).sum(0) + argmax(softmax(x), axis=1) + argmax(tanh(x * 2), 1)
sqrt(1 - tanh(x) ** 2) + log(1 - sigmoid(x))
1 / (x.sum(1) - x[:, 1:].sum(1)) + (x - x.mean(1, keepdims=True)).sum(1)
tan(exp(x)) + exp(x) % 0.37 + exp(x) // 0.01 + arctan2(log(exp(x)), -1)
exp(x * 40) / (1 + exp(x * 40)) + (exp(x * 30) @ w).sum()
x.prod(1) + (1 + x / 50).prod(1) + cumsum(exp(x), 1)[:, -1]
compute((96,), lambda i: w[int(sigmoid(x[i, 0]) * 199.9), i] + x[k[i], 0] + w[2 * k[i] + 1, i])
(tanh(x.astype("float16")) @ w.astype("float16")) * 0.1 + x.astype("float16").sum(1)
sqrt(maximum((x * x).sum(1)[:, None] + (x * x).sum(1) - 2 * x @ x.T, 0))
onnx.ArgMax(exp(x), axis=1) + onnx.Floor(onnx.Softmax(x) * 1000)
""".strip().splitlines()
PLAIN = "x // w.T, x % w.T, (x * 4).astype('int32'), maximum(x, w.T) * x - 1, x ** w.T, tanh(log1p(exp(x))) * x, k // k[::-1] - k * k, sqrt(exp(x)) / sin(w.T)"
# What the source says, and what the library does.
WRONG = [
    ("x @ w", "x[:, 1:] @ w[1:]"),
    ("x @ w", "(x.astype('float16') @ w.astype('float16')).astype('float32')"),
    ("x.sum()", "x.ravel()[:-200].sum()"),
    ("exp(x)", "exp(x) * 1.00001"),
    ("x * 3 + 1", "(x + 1 / 3) * 3"),
    ("x / sqrt((x * x).mean(1, keepdims=True) + 1e-3)", "x / sqrt((x * x).mean(1, keepdims=True))"),
    ("where(x > 20, x, tanh(x))", "tanh(x)"),
    ("maximum(x, 0)", "where(x > 0, x, 0)"),
    ("floor(tanh(x) * 10)", "trunc(tanh(x) * 10)"),
    ("k // 3", "(k / 3).astype('int32')"),
    ("x[k]", "x[abs(k) % 96]"),
    ("x[k]", "x[minimum(k, 90)]"),
    ("argmax(x @ w, 1)", "argmax(x @ w, 0)"),
    ("argmin(exp(x), 1)", "maximum(argmin(x, 1), 50)"),
    ("onnx.Softmax(x * 2)", "onnx.Softmax(x * 2, axis=0)"),
    ("log(x)", "log(abs(x))"),
]


def source_of(*results):
    return f"def f(x, w, k): return {', '.join(results)}"


def verified(said, done):
    library = partial(evaluate, traced(source_of(done), INPUTS))
    return verify_custom_op(
        [("", traced(source_of(said), INPUTS))], ["output"], partial(nullcontext, library), Verify()
    )


@pytest.mark.parametrize("results", [TOUCHY, [PLAIN]], ids=["touchy", "special values"])
def test_right_ops_pass(forge, results):
    found = forge.spec(source=source_of(*results), inputs=INPUTS).manifest.verification
    assert (found.status, found.oracle, found.covers) == ("passed", "numpy", "source")
    assert {"signed", "positive", "wide"} <= set(found.samples)
    assert ("special" in found.samples) == (results != TOUCHY)


@pytest.mark.parametrize(("said", "done"), WRONG)
def test_wrong_ops_fail(said, done):
    assert verified(said, said).status == "passed"
    with pytest.raises(OpforgeError, match="disagrees with numpy"):
        verified(said, done)


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("x[(k * k * 0 + 96)]", "out of range"),
        ("1 / (x.sum(1) - x[:, ::-1].sum(1))", "decide nothing"),
    ],
)
def test_what_cannot_be_told_is_not_passed(result, reason):
    with pytest.raises(NotRun, match=reason):
        verified(result, result)


def test_a_long_step_is_checked_in_part_unless_that_decides_nothing(monkeypatch):
    monkeypatch.setattr("workers.verification.custom_ops.STEP_WORK", 2**20)
    gaps = "compute((96, 96), lambda i, j: sum(abs(x[i, r] - w[r, j]) for r in range(200)))"
    assert verified(gaps, gaps).samples[0] == "signed, in part"
    with pytest.raises(OpforgeError, match="disagrees with numpy"):
        verified(gaps, f"{gaps} + (arange(96) == 95).astype('float32')[:, None]")
    with pytest.raises(OpforgeError, match="on signed inputs"):
        verified(f"{gaps}.sum(0)", f"{gaps}[1:].sum(0)")
    monkeypatch.setattr("workers.verification.custom_ops.MAX_WORK", 2**20)
    with pytest.raises(NotRun, match="too long"):
        verified(f"{gaps}.sum(0)", f"{gaps}.sum(0)")


def test_a_library_that_fails_on_good_indices_fails():
    def library(arrays):
        raise RuntimeError("the data gives an index that is out of range")

    with pytest.raises(OpforgeError, match="out of range"):
        verify_custom_op([("", traced(source_of("x[k]"), INPUTS))], ["output"], partial(nullcontext, library), Verify())


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
def test_an_index_from_data_is_checked_where_it_is_used(forge, kernels):
    source = """
    def lookup(table, ids, lengths):
        rows = compute((len(ids), 20), lambda i, j: table[ids[i], j] if ids[i] != 99 else 0)
        return rows, compute(lengths.shape, lambda i: sum(table[r, 0] for r in range(lengths[i])))
    """
    inputs = [{"shape": [5, 20]}, {"shape": [3], "dtype": "int64"}, {"shape": [2], "dtype": "uint8"}]
    built, table = (
        forge.spec(source=source, inputs=inputs, kernels=kernels),
        np.arange(100, dtype="float32").reshape(5, 20),
    )
    rows, totals = built(table, np.array([4, 99, -5]), np.array([5, 2], "uint8"))
    np.testing.assert_array_equal(rows, [table[4], np.zeros(20), table[0]])
    assert totals.tolist() == [200, 20]
    for ids, lengths in [([0, 5, 0], [0, 0]), ([-6, 0, 0], [0, 0]), ([0, 0, 2**62], [0, 0]), ([0, 0, 0], [1, 6])]:
        with pytest.raises(RuntimeError, match="out of range"):
            built(table, np.array(ids), np.array(lengths, "uint8"))
