"""Attention that is spelled out becomes one kernel, which gives what float64 does."""

import numpy as np
import pytest

from opforge.loader import Bundle
from tests.support.building import ONE_OF_EACH_WIDTH, parse_model, run_onnxruntime, values

LEAST, ZERO, HIDDEN = np.finfo("float32").min, np.float32(0), np.float32(-np.inf)
PRODUCT = "kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt)"
POSITIONS = """qs = Shape(q) ks = Shape(k) n = Gather(qs, two) t = Gather(ks, two) start = Sub(t, n)
    own = Range(start, t, one) rows = Unsqueeze(own, ones) keys = Range(zero, t, one) back = Sub(rows, keys)"""
NUMBERS = {"zero": 0, "one": 1, "two": 2, "ones": [1], "nothing": ZERO, "least": LEAST, "hidden": HIDDEN}


@np.errstate(all="ignore")
def attended(q, k, v, change=lambda scores: scores):
    scores = change(q.astype("float64") @ k.swapaxes(-1, -2))
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def model_of(body, queries="n", keys="t", depth=16, width=16, ports="", **weights):
    shapes = f"float[2, 3, {queries}, {depth}] q, float[2, 3, {keys}, {depth}] k, float[2, 3, {keys}, {width}] v"
    used = {name: value for name, value in NUMBERS.items() if name in body}
    return parse_model(f"g ({shapes}{ports}) => (y) {{ {body} }}", **used | weights)


def arrays(queries, keys, depth=16, width=16):
    return [
        values((2, 3, n, d), seed=seed) / 3
        for seed, (n, d) in enumerate([(queries, depth), (keys, depth), (keys, width)])
    ]


def fused(forge, model, **options):
    built = forge.model(model, **{"verify": False} | options)
    assert built.kernels.count("fused_attention") == 1
    return built


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize("depth,width", [(64, 64), (15, 20), (3, 1), (40, 88)])
def test_any_lengths(forge, target, depth, width):
    model = model_of(f"{PRODUCT} p = Softmax(s) y = MatMul(p, v)", depth=depth, width=width)
    built = fused(forge, model, target=target, dims={"n": {"max": 600}, "t": {"max": 600}})
    with Bundle(built.folder, 3) as bundle:
        for sizes in ((600, 530), (1, 1), (1, 600), (5, 257), (6, 3), (13, 256), (289, 33)):
            inputs = arrays(*sizes, depth, width)
            close(bundle(*inputs)[0], attended(*inputs))


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
def test_a_window_of_positions_is_never_stored_and_its_keys_are_skipped(forge, target):
    body = f"""{PRODUCT} {POSITIONS} past = GreaterOrEqual(back, zero) near = Less(back, size) sees = And(past, near)
        mask = Where(sees, nothing, least) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)"""
    built = fused(forge, model_of(body, size=70), target=target, dims={"n": {"max": 2**15}, "t": {"max": 2**15}})
    assert built.manifest.arena_bytes < 2**25
    for queries, keys in ((300, 300), (2, 400), (50, 700)):
        q, k, v = arrays(queries, keys)
        back = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        want = attended(q, k, v, lambda s: np.where((back >= 0) & (back < 70), s, -np.inf))  # noqa: B023
        v[:, :, : max(keys - queries - 70, 0)] = np.nan
        close(built(q, k, v), want)


@pytest.mark.parametrize("queries", [2, 30])
@pytest.mark.parametrize(
    "ending,empty",
    [
        ("y = MatMul(p, v)", np.nan),
        ("bad = IsNaN(p) w = Where(bad, nothing, p) y = MatMul(w, v)", 0),
        (
            """off = Equal(m, hidden) on = Not(off) c = Cast<to=6>(on) top = ReduceMax(c, last) any = Cast<to=9>(top)
            none = Not(any) w = Where(none, nothing, p) y = MatMul(w, v)""",
            0,
        ),
        (
            "c = Cast<to=6>(sees) top = ReduceMax(c, last) any = Cast<to=9>(top) "
            "w = Where(any, p, nothing) y = MatMul(w, v)",
            0,
        ),
    ],
)
def test_rows_that_see_no_key(forge, queries, ending, empty):
    body = f"{PRODUCT} m = Where(sees, s, hidden) p = Softmax(m) {ending}"
    model = model_of(
        body, queries, 45, ports=f", bool[2, 1, {queries}, 45] sees", **{"last": [-1]} if "last" in ending else {}
    )
    sees = values((2, 1, queries, 45), "bool")
    sees[0, 0, 1], sees[1, 0, :, :20] = False, False
    want = attended(*arrays(queries, 45), lambda s: np.where(sees, s, -np.inf))
    want[0, :, 1] = empty
    close(fused(forge, model)(*arrays(queries, 45), sees), want)


def test_a_row_that_is_all_masked_by_a_finite_number_takes_the_mean(forge):
    model = model_of(
        f"{PRODUCT} m = Add(mask, s) p = Softmax(m) y = MatMul(p, v)", 9, 20, ports=", float[2, 1, 1, 20] mask"
    )
    mask, inputs = np.full((2, 1, 1, 20), LEAST), arrays(9, 20)
    mask[0, ..., 3:9] = 0
    got = fused(forge, model)(*inputs, mask)
    close(got[1], np.broadcast_to(inputs[2][1].mean(1, keepdims=True), got[1].shape))
    close(got, run_onnxruntime(model, *inputs, mask)[0])


def test_a_constant_causal_mask_is_not_in_the_library(forge):
    mask = np.triu(np.full((500, 500), HIDDEN), 1)
    built = fused(forge, model_of(f"{PRODUCT} m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)", 500, 500, mask=mask))
    assert (built.folder / "libnet.so").stat().st_size < mask.nbytes / 4
    close(built(*arrays(500, 500)), attended(*arrays(500, 500), lambda s: s + mask))


@pytest.mark.parametrize("queries", [1, 20])
def test_special_values(forge, queries):
    built = fused(forge, model_of(f"{PRODUCT} p = Softmax(s) y = MatMul(p, v)", queries, 300))
    q, k, v = arrays(queries, 300)
    k[0, 0, 280, 3], v[0, 1, 7, 2], q[0, 2] = np.nan, np.inf, q[0, 2] * 1e4
    v[1, 0], v[1, 1], q[1, 2, 0, 0] = 3e38, v[1, 1] * 1e-30, np.inf
    want = attended(q, k, v)
    np.testing.assert_allclose(
        built(q, k, v) / (sizes := np.nan_to_num(abs(want), nan=1, posinf=1).max(3, keepdims=True) + 1e-40),
        want / sizes,
        atol=1e-3,
    )


FORMS = {
    "scales, a bias and a cap": (
        "float[2, 3, 9, 16] q, float[2, 3, 16, 21] k, float[2, 3, 21, 8] v",
        """a = Mul(q, half) b = Div(k, half) s = MatMul(a, b) t = Mul(half, s) u = Tanh(t) w = Sub(bias, u)
        p = Softmax(w) y = MatMul(p, v)""",
        {"half": np.float32(0.5), "bias": (3, 9, 21)},
    ),
    "matrices": (
        "float[9, 16] q, float[16, 21] k, float[21, 8] v",
        "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)",
        {},
    ),
    "one head of keys, for all sequences": (
        "float[2, 3, 9, 16] q, float[16, 21] k, float[2, 1, 21, 8] v",
        "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)",
        {},
    ),
    "one set of queries for all": (
        "float[1, 4, 8] q, float[3, 8, 9] k, float[3, 9, 8] v",
        "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)",
        {},
    ),
    "a mask that hides all that the next one leaves": (
        "float[2, 6, 8] q, float[2, 8, 6] k, float[2, 6, 8] v",
        "s = MatMul(q, k) a = Add(s, padding) b = Add(a, causal) p = Softmax(b) y = MatMul(p, v)",
        {
            "padding": np.tile(np.float32([HIDDEN] * 2 + [0] * 4), (2, 6, 1)),
            "causal": np.triu(np.full((6, 6), LEAST), 1),
        },
    ),
    "groups on an axis of their own": (
        "float[2, 2, 3, 9, 16] q, float[2, 2, 1, 16, 21] k, float[2, 2, 1, 21, 8] v, float[2, 1, 1, 1, 21] mask",
        "s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)",
        {},
    ),
    "heads among the sequences": (
        "float[6, 9, 16] q, float[6, 16, 21] k, float[6, 21, 8] v, float[2, 1, 9, 21] mask",
        """s = MatMul(q, k) a = Reshape(s, apart) m = Add(a, mask) j = Reshape(m, joined) p = Softmax(j)
        o = MatMul(p, v) h = Reshape(o, heads) t = Transpose<perm=[0, 2, 1, 3]>(h) y = Reshape(t, rows)""",
        {"apart": [2, 3, 9, 21], "joined": [6, 9, 21], "heads": [2, 3, 9, 8], "rows": [2, 9, 24]},
    ),
    "shifted windows": (
        "float[8, 3, 9, 16] q, float[8, 3, 16, 9] k, float[8, 3, 9, 8] v",
        """s = MatMul(q, k) b = Add(s, bias) a = Reshape(b, apart) m = Add(a, mask) j = Reshape(m, joined)
        p = Softmax(j) o = MatMul(p, v) t = Transpose<perm=[0, 2, 1, 3]>(o) y = Reshape(t, rows)""",
        {
            "bias": (1, 3, 9, 9),
            "apart": [2, 4, 3, 9, 9],
            "mask": (1, 4, 1, 9, 9),
            "joined": [8, 3, 9, 9],
            "rows": [72, 24],
        },
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(forge, name):
    ports, body, weights = FORMS[name]
    model = parse_model(f"g ({ports}) => (y) {{ {body} }}", **weights)
    built = fused(forge, model)
    inputs = [values(port.shape, seed=seed) / 3 for seed, port in enumerate(built.manifest.inputs)]
    close(built(*inputs), run_onnxruntime(model, *inputs)[0])


@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize(
    "attrs,more,names",
    [
        ("is_causal=1", "", ""),
        ("softcap=2.0", ", bool[12, 12] mask", ", mask"),
        ("is_causal=1", ", float[2, 2, 7, 16] a, float[2, 2, 7, 16] b", ', "", a, b'),
    ],
)
def test_onnx_s_own_op(forge, opset, attrs, more, names):
    outputs = "y, keys, values" if "a, b" in names else "y"
    text = f"""g (float[2, 12, 96] q, float[2, 12, 32] k, float[2, 12, 32] v{more}) => ({outputs}) {{
        {outputs} = Attention<q_num_heads=6, kv_num_heads=2, {attrs}>(q, k, v{names}) }}"""
    assert fused(forge, parse_model(text, opset), verify=True).manifest.verification.status == "passed"


def test_weights_that_are_an_output_too_are_computed_once(forge):
    text = """g (float[9, 16] q, float[16, 21] k, float[21, 8] v) => (y, p) {
        s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"""
    assert "fused_attention" not in forge.model(parse_model(text)).kernels


def test_onnx_s_own_op_takes_memory_in_proportion_to_its_length(forge):
    text = "g (float[1, 2, n, 8] q, float[1, 1, n, 8] k) => (y) { y = Attention<is_causal=1>(q, k, k) }"
    built = fused(forge, parse_model(text, 23), dims={"n": {"max": 2**15, "typical": 64}})
    assert built.manifest.arena_bytes < 2**24


def test_a_batch_that_the_data_decides_twice(forge):
    text = """g (float[2, 2, 7, 7] q, float[2, 2, 7, 7] k, bool[2] keep) => (y) {
        a = Compress<axis=0>(q, keep) b = Compress<axis=0>(k, keep) s = MatMul(a, b)
        p = Softmax(s) y = MatMul(p, a) }"""
    q, k = values((2, 2, 2, 7, 7)) / 3
    close(forge.model(parse_model(text))(q, k, np.array([False, True])), attended(q, k.swapaxes(2, 3), q)[1:])
