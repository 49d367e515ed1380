"""float32 as six bfloat16 products, with AMX emulated."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from ops.backends.cpu import split_bfloat16_kernels
from ops.backends.cpu.gemm import microkernels, split_bfloat16
from tests.e2e.devices.assembly import assembly_of
from tests.support.building import assert_identical, parse_model, values
from tests.support.split_products import exact_layers
from workers.compiler.profiling import Profiler

AMX = "x86-64-v4-amx"
KERNELS = {"split_bfloat16_matmul", "split_bfloat16_conv"}
# The last tile and the last panel each overlap the one before. The sum has three blocks.
ROWS, TERMS, COLUMNS = 65, 2100, 40


@contextmanager
def emulated(score=100):
    (row,) = (row for row in microkernels.MICROKERNELS if row.name == "amx_bf16")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(microkernels, "MICROKERNELS", [row.emulated()])
        patch.setattr(split_bfloat16_kernels, "SCORE", score)
        yield patch


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


@pytest.fixture(scope="module")
def products(forge):
    """Of two inputs: from pieces, and by the float32 kernel."""
    operands = normal(ROWS, TERMS), normal(TERMS, COLUMNS)
    with emulated():
        split = forge.op("batch_matmul", *operands)
    plain = forge.op("batch_matmul", *operands, verify=False)
    assert (split.kernels, plain.kernels) == (["split_bfloat16_matmul"], ["packed_matmul"])
    return split, plain


def test_sums_of_integers_are_exact(forge):
    model, inputs, wanted = exact_layers()
    with emulated():
        built = forge.model(model, verify=False)
    assert sum(kernel in KERNELS for kernel in built.kernels) == len(wanted)
    for threads in (1, 2):
        for got, want in zip(built(*inputs, threads=threads), wanted, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_the_pieces_add_up_to_each_value(products):
    split, _ = products
    x, y = normal(ROWS, TERMS), normal(TERMS, COLUMNS)
    assert_identical(split(x, np.eye(TERMS, COLUMNS, dtype="float32")), x[:, :COLUMNS])
    assert_identical(split(np.eye(ROWS, TERMS, dtype="float32"), y), y[:ROWS])


DISTRIBUTIONS = {
    "normal": normal,
    "positive": lambda *shape: values(shape) / 8 + 1.5,
    "rectified": lambda *shape: normal(*shape).clip(0),
    "many sizes": lambda *shape: normal(*shape) * np.exp(2 * values(shape)),
    "near the least size": lambda *shape: (values(shape) / 8 + 1.5) * 2.0**-40,
    "near the greatest size": lambda *shape: values(shape) * 2.0**46,
}


@pytest.mark.parametrize("terms", [32, TERMS])
@pytest.mark.parametrize("draw", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_the_error_is_less_than_that_of_float32(products, draw, terms):
    x, y = draw(ROWS, TERMS), draw(TERMS, COLUMNS)
    x[:, terms:] = 0
    # Against the size of its own terms, so that the few largest sums do not decide.
    exact, sizes = x.astype("float64") @ y, np.maximum(np.abs(x, dtype="float64") @ np.abs(y), 1e-300)
    ours, theirs = (np.abs(built(x, y) - exact) / sizes for built in products)
    assert ours.max() < theirs.max() and np.linalg.norm(ours) < np.linalg.norm(theirs)


@pytest.mark.parametrize("is_left", [True, False], ids=["left", "right"])
def test_special_values_give_what_float32_gives(products, is_left):
    split, plain = products
    x, y = normal(ROWS, TERMS), normal(TERMS, COLUMNS)
    usual, lines, greatest = split(x, y), x if is_left else y.T, np.finfo("float32").max
    lines[0, 0], lines[1, -1], lines[2, 700], lines[3, :2] = np.inf, -np.inf, np.nan, (np.inf, -np.inf)
    lines[4], lines[5] = 0, -0.0
    lines[4, 9] = greatest
    lines[[6, 7, 8, 21, 35, -1]] *= np.float32([[1e37], [1e-36], [1e-41], [1e-33], [1e-45], [1e-38]])
    special = np.isin(np.arange(len(lines)), [*range(9), 21, 35, len(lines) - 1])
    wanted = np.where(special[:, None] if is_left else special, plain(x, y), usual)
    assert np.isinf(wanted).any() and np.isnan(wanted).any()
    for threads in (1, 2, 3):
        assert_identical(split(x, y, threads=threads), wanted)


def test_the_emulation_flushes_what_the_float32_path_keeps(forge, products):
    x, y = np.ones((16, 32), "float32"), np.ones((32, 16), "float32")
    with emulated() as patch:
        patch.setattr(split_bfloat16, "SMALLEST", 2.0**-149)
        unguarded = forge.op("batch_matmul", x, y, verify=False)
    for left, right in ((2.0**-130, 2.0**20), (2.0**-70, 2.0**-70)):
        assert not unguarded(x * left, y * right).any()
        kept = products[0](np.full((ROWS, TERMS), left, "float32"), np.full((TERMS, COLUMNS), right, "float32"))
        assert (kept == TERMS * left * right).all()


def offers(forge, model, **options):
    built, _ = assembly_of(lambda: forge.model(model, verify=False, **options))
    assert not KERNELS & set(built.kernels)
    return [
        each.declined or each.score for one in built.manifest.kernels for each in one.others if each.kernel in KERNELS
    ]


def test_only_amx_is_offered_them_and_no_default_changes(forge):
    text = "g (float[16,32] a, float[1,4,6,6] x) => (y, z) { y = MatMul(a, w) z = Conv(x, filters) }"
    model = parse_model(text, w=(32, 16), filters=(16, 4, 3, 3))
    assert offers(forge, model, target=AMX) == [split_bfloat16_kernels.SCORE] * 2
    assert offers(forge, model, target="x86-64-v4-bf16") == ["the target has no AMX"] * 2


@pytest.mark.parametrize(
    ("rows", "weights", "reason"),
    [
        (15, values((32, 16)), "fewer than 16 rows"),
        (16, values((31, 16)), "32 to 16384 terms"),
        (16, values((32, 16)) * np.float32(1e-12), "a weight is neither 0"),
        (16, np.full((32, 16), np.nan, "float32"), "a weight is neither 0"),
        ("n", values((32, 16)), "only at run time"),
    ],
)
def test_what_does_not_suit_them_is_declined(forge, rows, weights, reason):
    model = parse_model(f"g (float[{rows},{len(weights)}] a) => (y) {{ y = MatMul(a, w) }}", w=weights)
    (verdict,) = offers(forge, model, target=AMX, **({"dims": {"n": {"max": 20}}} if rows == "n" else {}))
    assert reason in verdict


def test_tuning_takes_the_pieces_where_they_measure_faster(forge):
    def favouring(profiler, program):
        (step,) = program.all_steps
        return SimpleNamespace(kernels=[SimpleNamespace(nodes=step.nodes, microseconds=2 - (step.kernel in KERNELS))])

    model = parse_model("g (float[16,32] a) => (y) { y = MatMul(a, w) }", w=(32, 16))
    with emulated(split_bfloat16_kernels.SCORE) as patch:
        patch.setattr(Profiler, "profile", favouring)
        patch.setattr("workers.compiler.tuning.MAX_SWEEPS", 1)
        patch.setattr(forge.builder, "winners", {})
        built = forge.model(model, tune=60)
    assert (built.kernels, built.manifest.verification.status) == (["split_bfloat16_matmul"], "passed")
