"""TE and TOPI computes, which get our own schedules."""

import numpy as np
import pytest

from tests.support.building import assert_identical, parse_model, run_onnxruntime, values
from tests.support.tvm_code import FIRST_LINE, build, refusal_of

X, Y = values((6, 20)), values((6, 20), seed=1)
N, M = values((6, 20), "int32"), values((6, 20), "int32", seed=1) | 1


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def reducing(term, extent="20", reducer="te.sum"):
    return f"te.compute((6,), lambda i: (lambda k: {reducer}({term}, axis=k))(te.reduce_axis((0, {extent}))))"


# fmt: off
FORMULAS = [
    ("topi.nn.softmax(x)", softmax(X)),
    ("topi.nn.log_softmax(x)", np.log(softmax(X))),
    ("topi.nn.relu(topi.matmul(x, y, transp_b=True))", np.maximum(X @ Y.T, 0)),
    ("topi.nn.pad(x, (1, 2), (0, 3), 7.0)", np.pad(X, ((1, 0), (2, 3)), constant_values=7)),
    ("topi.concatenate([x, y], 0)", np.concatenate([X, Y])),
    ("topi.reshape(topi.transpose(x), (4, 30))", X.T.reshape(4, 30)),
    ("topi.strided_slice(x, [4, 1], [0, 20], [-2, 3])", X[4:0:-2, 1::3]),
    ("topi.sum(x * y)", (X * Y).sum()),
    ("topi.prod(x / 2.0, axis=0)", (X / 2).prod(0)),
    ("topi.min(n, axis=1, keepdims=True)", N.min(1, keepdims=True)),
    ("topi.any(topi.greater(x, 3.5), axis=1)", (X > 3.5).any(1)),
    ("topi.all(topi.greater(x, -3.5), axis=1)", (X > -3.5).all(1)),
    ("topi.sigmoid(x) + topi.tanh(y) * topi.rsqrt(topi.abs(x))", 1 / (1 + np.exp(-X)) + np.tanh(Y) / np.sqrt(abs(X))),
    ("topi.log2(topi.abs(x)) + topi.log10(topi.abs(y))", np.log2(abs(X)) + np.log10(abs(Y))),
    ("topi.round(topi.cast(n, 'float32') / 2.0)", np.rint(N / 2).astype("float32")),
    ("topi.cast(x * 9.0, 'int8')", (X * 9).astype("int8")),
    ("te.compute(n.shape, lambda *i: te.truncdiv(n(*i), m(*i)))", np.trunc(N / M).astype("int32")),
    ("te.compute(n.shape, lambda *i: te.truncmod(n(*i), m(*i)))", np.fmod(N, M)),
    ("te.compute(n.shape, lambda *i: n(*i) // m(*i) + n(*i) % m(*i))", N // M + N % M),
    ("te.compute(n.shape, lambda *i: (n(*i) << 3 ^ ~m(*i)) >> 1)", (N << 3 ^ ~M) >> 1),
    ("te.compute((20,), lambda j: te.truncdiv(j - 7, 3))", np.trunc((np.arange(20) - 7) / 3).astype("int32")),
    ("te.compute((20,), lambda j: j * 1103515245 // 7)", np.arange(20, dtype="int32") * np.int32(1103515245) // 7),
    ("te.compute((20,), lambda j: x[te.abs(n[0, j]) % 6, j])", X[abs(N[0]) % 6, np.arange(20)]),
    ("te.compute((20,), lambda j: tirx.Select(j > 0, x[0, j - 1], 0.0))", np.append(np.float32(0), X[0, :-1])),
    (reducing("x[i, k]", "i + 1"), np.tril(X).sum(1)),
    ("topi.einsum('ij,kj->ik', x, y)", X @ Y.T),
    ("x", X),
]
# fmt: on


@pytest.fixture(scope="module")
def results(forge):
    """One build has an output for each."""
    source = f"def formulas(x, y, n, m):\n    return [{', '.join(text for text, _ in FORMULAS)}]"
    built = build(forge, source, X, Y, N, M)
    assert "stock_tvm" not in built.kernels
    assert [port.name for port in built.manifest.inputs] == ["x", "y", "n", "m"]
    assert (built.manifest.verification.status, built.manifest.verification.covers) == ("passed", "compilation")
    return built(X, Y, N, M)


@pytest.mark.parametrize("number", range(len(FORMULAS)), ids=[text for text, _ in FORMULAS])
def test_a_compute_means_what_numpy_does(results, number):
    got, want = results[number], np.asarray(FORMULAS[number][1])
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_allclose(got, want, rtol=2e-5 * (got.dtype.kind == "f"), atol=2e-5)


BY_HAND = """
def f(x):
    r, k = te.reduce_axis((0, 20)), te.reduce_axis((0, {}))
    peak = te.compute((6,), lambda i: te.max(x[i, r], axis=r))
    total = te.compute((6,), lambda i: te.sum(te.exp(x[i, k] - peak[i]), axis=k))
    return te.compute(x.shape, lambda i, j: te.exp(x[i, j] - peak[i]) / total[i])
"""


@pytest.mark.parametrize(("terms", "is_softmax"), [(20, True), (19, False)])
def test_only_a_true_softmax_is_written_as_the_built_in_one(forge, terms, is_softmax):
    built = build(forge, BY_HAND.format(terms), X, dump=True)
    np.testing.assert_allclose(built(X), np.exp(X) / np.exp(X)[:, :terms].sum(1, keepdims=True), rtol=1e-5)
    assert ("1 / total" in next(built.folder.glob("ir/*lower-to-loops.txt")).read_text()) == is_softmax


def test_floats_are_not_simplified_as_reals(forge):
    x = np.array([1, np.nan, np.inf], "float32")
    built = build(forge, "def f(x):\n    return te.compute((3,), lambda i: x[i] != x[i]), x - x", x)
    with np.errstate(invalid="ignore"):
        for got, want in zip(built(x), (x != x, x - x), strict=True):
            assert_identical(got, want)


def test_a_stage_that_is_no_formula_of_ours_goes_to_tvm_alone(forge):
    source = """
    def f(x, y):
        scores = topi.matmul(x, y, transp_b=True)
        return topi.argmax(scores, axis=1), topi.cumsum(scores, axis=1) + 1.0
    """
    built = build(forge, source, X, Y)
    best, totals = built(X, Y)
    np.testing.assert_array_equal(best, (X @ Y.T).argmax(1))
    np.testing.assert_allclose(totals, (X @ Y.T).cumsum(1) + 1, rtol=1e-4, atol=1e-4)
    assert built.kernels.count("stock_tvm") == 2 and {"packed_matmul", "dot_matmul"} & set(built.kernels)


def test_attrs_constants_and_the_entry(forge):
    source = """
    def scaled(x, w, alpha=1.0, *, shift=0.0):
        return x * w * alpha + shift

    def other(x):
        return x

    def reference(x, w, alpha, shift):
        return x * w * alpha + shift
    """
    inputs = [{"shape": [6, 20]}, {"value": Y.tolist()}]
    built = build(forge, source, entry="scaled", inputs=inputs, attrs={"alpha": 3})
    np.testing.assert_allclose(built(X), X * Y * 3, rtol=1e-6)
    assert (built.manifest.name, built.manifest.verification.covers) == ("scaled", "source")


def test_dimensions_are_variables_of_the_shapes(forge):
    source = """
    def f(x):
        return topi.nn.softmax(x), te.compute((x.shape[0] * 2,), lambda i: x[i // 2, 0])

    def reference(x):
        return np.exp(x) / np.exp(x).sum(1, keepdims=True), x[:, 0].repeat(2)
    """
    built = build(forge, source, inputs=[{"shape": ["rows", 20]}], dims={"rows": {"max": 9}})
    for x in (X, X[:1]):
        shares, firsts = built(x)
        np.testing.assert_allclose(shares, softmax(x), rtol=1e-5)
        assert_identical(firsts, x[:, 0].repeat(2))


def test_an_index_from_the_data_is_checked_in_the_run(forge):
    ids = np.array([5, 0, 2], "int32")
    built = build(forge, "def f(x, ids):\n    return te.compute((3, 20), lambda i, j: x[ids[i], j])", X, ids)
    assert_identical(built(X, ids), X[ids])
    for wrong in (ids + 1, ids - 1):
        with pytest.raises(RuntimeError, match="out of range"):
            built(X, wrong)


# fmt: off
CONVOLUTIONS = [
    ("topi.nn.conv2d_nchw(x, w, 2, 1, 1)", (2, 8, 9, 9), (12, 8, 3, 3), "strides=[2,2], pads=[1,1,1,1]", False),
    ("topi.nn.conv2d_nchw(x, w, 1, 0, 2)", (1, 8, 9, 11), (12, 8, 3, 2), "dilations=[2,2]", False),
    ("topi.nn.conv2d_nhwc(x, w, 1, 1, 1)", (1, 8, 9, 9), (12, 8, 3, 3), "pads=[1,1,1,1]", True),
    ("topi.nn.conv1d_ncw(x, w, 2, 2, 1)", (1, 8, 19), (12, 8, 5), "strides=[2], pads=[2,2]", False),
]
# fmt: on


@pytest.mark.parametrize(("call", "image", "filters", "attrs", "channels_last"), CONVOLUTIONS)
def test_a_convolution_gets_the_built_in_kernels(forge, call, image, filters, attrs, channels_last):
    x, w = values(image), values(filters, seed=1)
    model = parse_model(f"g (float{list(image)} x) => (y) {{ y = Conv<{attrs}>(x, w) }}", w=w)
    (want,) = run_onnxruntime(model, x)
    if channels_last:
        x, w, want = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), want.transpose(0, 2, 3, 1)
    built = build(forge, f"def f(x, w):\n    return {call}", x, w)
    np.testing.assert_allclose(built(x, w), want, rtol=1e-4, atol=1e-3)
    assert "direct_conv" in built.kernels


# fmt: off
REFUSALS = [
    ("def f(x):\n    y = x + 1.0\n    return y / undefined", 3, "bad_source", "NameError: name 'undefined'"),
    ("def g():\n    raise ValueError('no good')\ndef f(x):\n    g()", 2, "bad_source", "ValueError: no good"),
    ("import no_such_package\ndef f(x):\n    return x", 1, "bad_source", "ModuleNotFoundError"),
    ("def f(x):\n    return topi.reshape(x, 'wide')", 2, "bad_source", "TypeError"),
    ("def f(x):\n    raise SystemExit(0)", 2, "bad_source", "SystemExit"),
    ("def f(x):\n    import os\n    os._exit(0)", 1, "bad_source", "ended its process"),
    ("def f(x):\n    import ctypes\n    ctypes.string_at(0)", 1, "bad_source", "crashed"),
    ("def f(x):\n    return x +", 2, "bad_source", "not valid Python"),
    ("def f(x):\n    pass", 1, "bad_source", "gives nothing; return tensors"),
    ("def f(x, y):\n    return x", 1, "wrong_arity", "missing a required argument: 'y'"),
    ("def f(x):\n    return x + te.placeholder((20,), name='w')", 1, "bad_source", 'placeholder "w" is none of'),
    ("def f(x):\n    return te.compute((6,), lambda i: x[i + 1, 0], name='up')", 1, "bad_index", '"up", this index'),
    ("def f(x):\n    return topi.sort(x)", 0, "unsupported_ops", "only TVM's runtime has"),
    ("def f(x):\n    return topi.broadcast_to(x, (2**20, 2**10, 6, 20))", 1, "tensor_too_large", "the limit is"),
    ("def f(x):\n    return x\ndef reference(x):\n    return x * 1.01", 1, "verification_failed", "source's reference"),
    ("def f(x):\n    return x\ndef reference(x):\n    return x.T", 1, "verification_failed", "gives [20, 6]"),
    ("def f(x):\n    return x\ndef reference(x):\n    return x[9]", 4, "bad_source", "IndexError"),
]
# fmt: on


@pytest.mark.parametrize(("source", "line", "code", "words"), REFUSALS)
def test_a_fault_of_the_source_is_told_by_its_line(forge, source, line, code, words):
    refusal = refusal_of(forge, source, X)
    assert words in refusal.message and refusal.code == code
    assert refusal.details.get("line") == (FIRST_LINE + line - 1 if line else None)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("from tvm import nothing", "from 'tvm' (tvm/__init__.py)"),
        ("from json import nothing", "from 'json' (json/__init__.py)"),
        ("from workers import nothing", "from 'workers' (workers/__init__.py)"),
        ("from opforge_source import nothing", "(opforge_source.py)"),
        ("import pathlib; pathlib.Path('weights.npy').resolve().read_bytes()", "directory: 'weights.npy'"),
        ("raise ValueError(np)", "from 'numpy/__init__.py'"),
        ("np.load('/my/weights.npy')", "directory: '/my/weights.npy'"),
    ],
)
def test_a_fault_shows_no_path_of_the_worker(forge, capfd, statement, words):
    assert words in refusal_of(forge, f"{statement}\ndef f(x):\n    return x", X).message
    log = capfd.readouterr().err
    assert 'File "opforge_source.py"' in log and 'File "/' not in log


def test_a_builder_outside_the_sandbox_runs_no_source(forge, tmp_path, monkeypatch):
    monkeypatch.setattr(forge.builder, "code_refusal", type(forge.builder)(tmp_path, forge.builder.limits).code_refusal)
    assert refusal_of(forge, "raise ValueError\ndef f(x):\n    return x", X).code == "no_sandbox"


def test_a_few_sums_that_cancel_do_not_fail_against_the_reference(forge):
    source = """
    def f(x):
        return te.compute(x.shape, lambda i: tirx.Select(i < 2, 2e-8, x[i]))

    def reference(x):
        return np.concatenate([[1.8e-8] * 2, x[2:]])
    """
    assert build(forge, source, values(500)).manifest.verification.status == "passed"
