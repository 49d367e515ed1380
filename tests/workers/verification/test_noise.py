"""The oracle's own rounding is measured and allowed for, and nothing more."""

import logging
from itertools import chain, repeat

import numpy as np
import pytest

from opforge import OpforgeError
from tests.support.building import parse_model, run_onnxruntime, values
from tests.support.passes import as_read
from tests.workers.verification.helpers import verified
from workers.verification.noise import MAX_TRIALS, Undecided, judge_with_noise
from workers.verification.segments import Segments, discontinuities
from workers.verification.tolerances import Tolerances
from workers.verification.verdict import Case, Mismatch

SHAPE = (1, 1, 512, 8)
W = np.int8([[3], [-2], [1], [3], [-1], [2], [-3], [1]])
SOBEL = np.int8([[1, 0, -1], [2, 0, -2], [1, 0, -1]])


def windows(x, size):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))


# How the input becomes real values, and the integers behind those.
SOURCES = {
    "dequantised": ("uint8", "a = DequantizeLinear(x, s, z)", lambda x: x.astype(int) - 128),
    "cast": ("uint8", "b = Cast<to=1>(x) c = Sub(b, middle) a = Mul(c, s)", lambda x: x.astype(int) - 128),
    "rounded": ("float", "b = Mul(x, eight) c = Round(b) a = Mul(c, s)", lambda x: np.rint(x * 8).astype(int)),
}
SUMS = {
    "product": ("k = DequantizeLinear(w, t) y = MatMul(a, k)", lambda q: q @ W * 0.93),
    "moved first": ("k = DequantizeLinear(w, t) f = Flatten<axis=3>(a) y = MatMul(f, k)", lambda q: q[0, 0] @ W * 0.93),
    "few float weights": ("y = MatMul(a, floats)", lambda q: q @ W * 0.93),
    "padded": (
        'k = DequantizeLinear(sobel, t) p = Pad<mode="reflect">(a, pads) y = Conv(p, k)',
        lambda q: (windows(np.pad(q, [(0, 0)] * 2 + [(1, 1)] * 2, "reflect"), 3) * SOBEL).sum((4, 5)) * 0.93,
    ),
    "pool": ("y = AveragePool<kernel_shape=[2,2]>(a)", lambda q: windows(q, 2).mean((4, 5))),
    "reduction": ("y = ReduceSum(a, last)", lambda q: q.sum(3, keepdims=True)),
    "running sum": ("y = CumSum(a, axis)", lambda q: q.cumsum(3)),
}


def summed(source, kind, scale):
    """The model, and its result from exact sums of integers."""
    (dtype, head, integers), (tail, total) = SOURCES[source], SUMS[kind]
    floats = {"s": scale, "t": 0.93, "middle": 128, "eight": 8, "floats": W * 0.93}
    constants = {name: np.float32(value) for name, value in floats.items()}
    constants |= {"z": np.uint8(128), "w": W, "sobel": SOBEL[None, None], "pads": [0, 0, 1, 1] * 2}
    model = parse_model(f"g ({dtype}{list(SHAPE)} x) => (y) {{ {head} {tail} }}", **constants, last=[3], axis=3)
    return model, lambda x: np.float32(total(integers(x)) * scale)


@pytest.mark.parametrize("scale", [7.37, 1])
@pytest.mark.parametrize("kind", SUMS)
@pytest.mark.parametrize("source", SOURCES)
def test_exact_sums_of_integers_pass_though_the_oracle_leaves_a_residue_where_they_cancel(forge, source, kind, scale):
    model, exact = summed(source, kind, scale)
    assert verified(forge, model, lambda inputs: [exact(*inputs)]).status == "passed"


@pytest.mark.parametrize("kind", SUMS)
def test_a_sum_that_cancels_may_not_be_a_quarter_of_a_step_off(forge, kind):
    model, exact = summed("dequantised", kind, 7.37)
    with pytest.raises(OpforgeError, match="the build disagrees"):
        verified(forge, model, lambda inputs: [np.where((y := exact(*inputs)) == 0, np.float32(7.37 / 4), y)])


@pytest.mark.parametrize(("kind", "scale"), [("moved first", 0.37), ("product", 1), ("padded", 0.37), ("pool", 7.37)])
def test_a_library_whose_sums_cancel_passes(forge, kind, scale):
    model, exact = summed("dequantised", kind, scale)
    built, x = forge.model(model), np.random.default_rng(0).integers(0, 256, SHAPE, "uint8")
    assert built.manifest.verification.status == "passed"
    np.testing.assert_allclose(built(x), exact(x), 1e-6, 1e-4 * scale)


def test_ties_in_a_segment_excuse_no_value_that_is_at_none(forge, tmp_path):
    text = "g (uint8[256] x) => (y) { a = DequantizeLinear(x, s) y = QuantizeLinear(a, t) }"
    proto, x = parse_model(text, s=np.float32(0.1), t=np.float32(0.2)), np.arange(256, dtype="uint8")
    model, (y,) = as_read(forge, proto), run_onnxruntime(proto, x)
    segments, case = Segments(model, discontinuities(model), "onnxruntime", tmp_path), Case("all", "", [x], {})
    segments.judge(case, {"y": y + (x == 1)})
    with pytest.raises(Mismatch) as failure:
        segments.judge(case, {"y": y + (x == 100)})
    assert not isinstance(failure.value, Undecided)


def test_both_builds_of_a_quantised_gelu_round_alike(forge, caplog):
    def rounded(name, node, grid):
        return f"{name}0 = {node} {name}1 = QuantizeLinear({name}0, {grid}) {name} = DequantizeLinear({name}1, {grid})"

    steps = [
        ("a", "Identity(x)", "s, z"),
        ("b", "Erf(a)", "t, z"),
        ("c", "Add(b, one)", "t"),
        ("d", "Mul(a, c)", "s, z"),
    ]
    text = f"g (float[32,64] x) => (y) {{ {' '.join(rounded(*each) for each in steps)} y = MatMul(d, w) }}"
    constants = {"s": np.float32(0.02), "t": np.float32(2 / 255), "z": np.uint8(128), "one": np.float32(1)}
    model, x = parse_model(text, **constants, w=(64, 8)), values((32, 64)) / 2
    with caplog.at_level(logging.INFO, "workers.verification"):
        built = forge.model(model)
    assert (built.manifest.verification.status, "round differently" in caplog.text) == ("passed", False)
    np.testing.assert_allclose(built(x), *run_onnxruntime(model, x), atol=1e-4)


@pytest.mark.parametrize(
    ("error", "moves", "outcome", "count"),
    [
        (0.5, [1], Undecided, 1),
        (0.5, [0.1, 0.1, 1], Undecided, 3),
        (0.5, [0.1], Mismatch, MAX_TRIALS),
        (0.003, [0.0002] * 9 + [1], None, 10),
    ],
)
def test_trials_end_once_more_of_them_cannot_change_the_outcome(forge, error, moves, outcome, count):
    tolerances = Tolerances(as_read(forge, parse_model("g (float[64] x) => (y) { y = Sin(x) }")), True)
    y, taken, found = np.ones(64, "float32"), [], None
    case = Case("ones", "", [], tolerances.around([y]))
    trials = (taken.append(move) or [y + np.float32(move)] for move in chain(moves, repeat(moves[-1])))
    try:
        judge_with_noise({"y": y + np.float32(error)}, case, tolerances, [y], trials)
    except Mismatch as mismatch:
        found = type(mismatch)
    assert (found, len(taken)) == (outcome, count)
