"""Random ops, from a seed that the caller sets."""

import numpy as np
import pytest

from opforge.errors import OpforgeError
from opforge.loader import Bundle
from ops.library import random
from tests.support.building import assert_identical, parse_model, values
from tests.support.formats import paddle_building, tensorflow_files, tflite_cases
from workers.verification.seeded import threefry

EVERY_OP = """g (float[3,70] x, float16[5] h) => (a, b, c, d, e, f, i) {
    a = RandomNormalLike<mean=2.0, scale=0.5>(x) b = RandomUniformLike<low=-3.0, high=1.0, dtype=11>(x)
    c = RandomNormal<shape=[2,9]>() d = RandomUniform<shape=[33], seed=4.0>() e = RandomUniformLike(h)
    p = Sigmoid(x) f = Bernoulli(p) i = Multinomial<sample_size=4, dtype=7>(x) }"""
COUNT = 200_000


# The known answers of Random123, the generator's own library.
@pytest.mark.parametrize(
    ("key", "counter", "wanted"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_oracles_generator_is_threefry(key, counter, wanted):
    assert tuple(threefry(key, np.uint32(counter)[:, None]).ravel()) == wanted


@pytest.mark.parametrize("options", [{}, {"kernels": "reference"}, {"target": "wasm32"}], ids=str)
def test_every_op_is_verified_with_the_same_noise(forge, options):
    manifest = forge.model(parse_model(EVERY_OP), **options).manifest
    assert (manifest.verification.status, [port.name for port in manifest.inputs]) == ("passed", ["x", "h"])


def test_a_wrong_generator_fails_verification(forge, monkeypatch):
    monkeypatch.setattr(random, "KEY_PARITY", 1)
    with pytest.raises(OpforgeError, match="disagrees"):
        forge.model(parse_model("g (float[64] x) => (y) { n = RandomNormalLike(x) y = Add(x, n) }"))


def test_the_distributions_are_right_and_independent(forge):
    text = f"""g (float[{COUNT}] p, float[1,3] logits) => (normal, other, uniform, coin, choice) {{
        normal = RandomNormalLike<mean=1.0, scale=2.0>(p) other = RandomNormalLike<mean=1.0, scale=2.0>(p)
        uniform = RandomUniformLike<low=2.0, high=4.0>(p) coin = Bernoulli(p)
        choice = Multinomial<sample_size={COUNT}>(logits) }}"""
    built, chances = forge.model(parse_model(text), verify=False), np.float32([[0.1, 0.6, 0.3]])
    normal, other, uniform, coin, choice = built(np.full(COUNT, 0.2, "float32"), np.log(chances) + 5)
    quantiles = [-1.6449, -0.6745, 0, 0.6745, 1.6449]
    np.testing.assert_allclose(np.quantile((normal - 1) / 2, [0.05, 0.25, 0.5, 0.75, 0.95]), quantiles, atol=0.02)
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.3, 0.8, 1]), [2, 2.6, 3.6, 4], atol=0.01)
    np.testing.assert_allclose([coin.mean(), *np.bincount(choice[0]) / COUNT], [0.2, *chances[0]], atol=0.005)
    np.testing.assert_allclose(np.corrcoef([normal, other, uniform, np.roll(normal, 1)]), np.eye(4), atol=0.01)


def test_a_seed_repeats_its_runs_on_any_number_of_threads(forge):
    built = forge.model(parse_model(f"g (float[{COUNT}] x) => (y) {{ y = RandomNormalLike(x) }}"), verify=False)
    x = values(COUNT)

    def runs(threads, seed):
        with Bundle(built.folder, threads) as bundle:
            bundle(x)
            bundle.set_seed(seed)
            return np.concatenate([*bundle(x), *bundle(x)]).reshape(2, -1)

    first, other = runs(1, 7), runs(1, 7 + 2**32)
    assert_identical(runs(2, 7), first)
    assert_identical(built(x), runs(1, 0)[0])
    np.testing.assert_allclose(np.corrcoef([*first, *other]), np.eye(4), atol=0.01)
    with Bundle(built.folder) as bundle, pytest.raises(ValueError, match="seed"):
        bundle.set_seed(-1)


@pytest.mark.parametrize("passes", [3, 40])
def test_each_pass_of_a_loop_draws_anew(forge, passes):
    text = """g (float[9] x) => (y) { y = Loop<body = b (int64 i, bool c) => (bool d, float[9] r) {
        d = Identity(c) r = RandomUniformLike(x) }>(n, "") }"""
    built = forge.model(parse_model(text, n=passes))
    assert len(np.unique(built(values(9)))) == 9 * passes
    assert (built.manifest.verification.status, "random" in built.manifest.verification.reason) == ("not_run", True)


def test_noise_may_have_a_size_that_the_data_decides(forge):
    text = "g (float[4,6] x) => (y) { r = Relu(x) at = NonZero(r) y = RandomNormalLike<dtype=1>(at) }"
    assert forge.model(parse_model(text)).manifest.verification.status == "passed"


def test_a_random_op_is_an_op_spec_too(forge):
    built = forge.spec(op="onnx.RandomNormal", inputs=[], attrs={"shape": [4, 5]})
    assert (built.manifest.verification.status, built().shape) == ("passed", (4, 5))


SHAPE, ZEROS = np.int32([50, 400]), np.zeros((50, 400), "float32")
UNIFORM, NORMAL = (0.5, 12**-0.5), (0, 1)
PADDLE = {
    (2, 3**-0.5): paddle_building.Case(
        "uniform uniform_random", {"shape": [50, 400], "min": 1.0, "max": 3.0}, ZEROS, seed=0
    ),
    (4, 2): paddle_building.Case("gaussian gaussian_random", {"shape": [50, 400]}, ZEROS, mean=4.0, std=2.0, seed=0),
}
# The files, and the mean and the deviation that their framework documents.
OTHER_FORMATS = [
    (tensorflow_files.Case("RandomUniform", [], SHAPE, fed=0, seed=3, dtype=ZEROS.dtype).files(), UNIFORM),
    (tensorflow_files.Case("RandomStandardNormal", [], SHAPE, fed=0, dtype=ZEROS.dtype).files(), NORMAL),
    (tflite_cases.case("RANDOM_UNIFORM", ZEROS, SHAPE).files, UNIFORM),
    (tflite_cases.case("RANDOM_STANDARD_NORMAL", ZEROS, SHAPE).files, NORMAL),
    *((case.files(form), moments) for moments, case in PADDLE.items() for form in ("json", "pdmodel")),
]


@pytest.mark.parametrize(("files", "moments"), OTHER_FORMATS)
def test_the_random_ops_of_other_formats(forge, files, moments):
    built = forge.files(files, max_dynamic_size=400)
    drawn = built(*[SHAPE] * len(built.manifest.inputs))
    assert (drawn.shape, built.manifest.verification.status) == (ZEROS.shape, "passed")
    np.testing.assert_allclose([drawn.mean(), drawn.std()], moments, atol=0.03 * moments[1])
