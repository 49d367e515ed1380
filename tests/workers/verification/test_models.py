"""What verification of a model catches, what it lets pass, and what it says that it covered."""

import numpy as np
import pytest
from tvm import te

from opforge import InputError, OpforgeError
from opforge.plugin import Kernel, Registry
from ops.plugins import load_registry
from tests.support.building import FOREIGN_TARGET, Forge, parse_model, values
from tests.workers.verification.helpers import npz

PROTOTXT = b"""input: "data" input_shape { dim: 1 dim: 3 dim: 2 dim: 2 }
layer { name: "bend" type: "ReLU" bottom: "data" top: "bent" relu_param { negative_slope: 0.25 } }"""
X = values((1, 3, 2, 2))
BENT = np.where(X < 0, X / 4, X)


def with_sample(forge, sample, **options):
    return forge.files({"net.prototxt": PROTOTXT, "sample.npz": sample}, **options).manifest.verification


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_only_a_sample_makes_a_mapped_models_check_cover_its_source(forge, to):
    alone = forge.files({"net.prototxt": PROTOTXT}, to=to).manifest.verification
    assert (alone.status, alone.covers) == ("passed", "compilation")
    sampled = with_sample(forge, npz(input_0=X.astype("float64"), output_0=BENT), to=to)
    assert (sampled.covers, sampled.samples[-1]) == ("source", "sample.npz")
    with pytest.raises(InputError, match=r'differs from "sample.npz": \d+ of 12 values of "bent" differ') as failure:
        with_sample(forge, npz(input_0=X, output_0=np.maximum(X, 0)), to=to)
    assert failure.value.code == "verification_failed"


def test_a_sample_is_checked_even_where_the_library_cannot_run(forge):
    assert with_sample(forge, npz(input_0=X, output_0=BENT), target=FOREIGN_TARGET).status == "not_run"
    with pytest.raises(InputError, match="differs from"):
        with_sample(forge, npz(input_0=X, output_0=X), target=FOREIGN_TARGET)


def test_a_sample_may_be_from_before_or_after_preprocessing(forge):
    options = {"to": "onnx", "inputs": [{"name": "data", "preprocess": {"mean": 10}}]}
    for given in (X, X + 10):
        assert with_sample(forge, npz(input_0=given, output_0=BENT), **options).covers == "source"
    with pytest.raises(InputError, match="differs from"):
        with_sample(forge, npz(input_0=X + 5, output_0=BENT), **options)


@pytest.mark.parametrize(
    ("sample", "complaint"),
    [
        (b"", "is empty"),
        (npz(input_0=X, output_0=BENT)[:-30], "cannot be read"),
        (npz(input_0=X), 'no array of numbers "output_0"'),
        (npz(input_1=X, output_0=BENT), 'no array of numbers "input_0"'),
        (npz(input_0=np.array([{}]), output_0=BENT), "cannot be read"),
        (npz(input_0=X, output_0=BENT, output_1=BENT), "has 2 outputs, but the model's are bent"),
        (npz(input_0=X[0], output_0=BENT), r'input_0 as float32\[3, 2, 2\], but "data" is float32\[1, 3, 2, 2\]'),
    ],
    ids=range(7),
)
def test_a_bad_sample_is_refused_with_the_cause(forge, sample, complaint):
    with pytest.raises(InputError, match=f'"sample.npz" .*{complaint}'):
        with_sample(forge, sample, to="onnx")


@pytest.fixture
def with_wrong_exp(forge):
    registry = Registry()
    registry.include(load_registry())
    registry.add(Kernel("wrong", "cpu", lambda *_: 99, ("exp",), lambda x: te.compute(x.shape, lambda *i: x[i] + 1)))
    return Forge(forge.root, registry)


def test_a_detector_that_finds_nothing_in_noise_has_its_layers_checked(forge, with_wrong_exp):
    text = """g (float[1,20,4] boxes, float[1,1,20] x) => (kept) {
        [culprit] a = Exp(x) scores = Tanh(a) kept = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    model = parse_model(text, most=[5], overlap=np.float32([0.5]), least=np.float32([2]))
    assert "signed, by segments" in forge.model(model).manifest.verification.samples
    with pytest.raises(OpforgeError, match='The first node that differs is "culprit"'):
        with_wrong_exp.model(model)


def test_a_mismatch_names_the_first_node_that_differs(with_wrong_exp):
    text = "g (float[50] x) => (y) { [fine] a = Tanh(x) [culprit] b = Exp(a) [later] c = Exp(b) y = Add(c, a) }"
    with pytest.raises(OpforgeError, match=r'The first node that differs is "culprit" \(Exp\)') as failure:
        with_wrong_exp.model(parse_model(text))
    assert (failure.value.status, failure.value.details["node"]) == (500, {"name": "culprit", "type": "Exp"})


def test_a_fault_behind_a_saturated_softmax_is_found(forge, with_wrong_exp):
    text = "g (float[2,8] x) => (y) { t = Sin(x) [culprit] a = Exp(t) b = Add(a, sure) y = Softmax(b) }"
    model = parse_model(text, sure=np.float32([200, 0, 0, 0, 0, 0, 0, 0]))
    assert "signed, by segments" in forge.model(model).manifest.verification.samples
    with pytest.raises(OpforgeError, match='The first node that differs is "culprit"'):
        with_wrong_exp.model(model)


def test_a_dynamically_quantised_network_passes_though_its_ties_fall_differently(forge):
    nodes = "".join(
        f"""q{n}, s{n}, z{n} = DynamicQuantizeLinear(x{n}) m{n} = MatMulInteger(q{n}, w, z{n}) f{n} = Cast<to=1>(m{n})
        g{n} = Mul(f{n}, s{n}) x{n + 1} = LayerNormalization(g{n}, gain) """
        for n in range(6)
    )
    w = np.random.default_rng(0).integers(0, 256, (128, 128), "uint8")
    model = parse_model(f"g (float[256,128] x0) => (x6) {{ {nodes} }}", w=w, gain=(128,))
    built = forge.model(model)
    assert built.manifest.verification.status == "passed"
    assert "signed, by segments" in built.manifest.verification.samples


def test_an_export_that_its_runtime_computes_wrongly_is_refused_with_a_422(forge, monkeypatch):
    monkeypatch.setattr("workers.exporters.openvino_ir._runner", lambda *_: lambda inputs: [-inputs[0]])
    with pytest.raises(InputError, match="OpenVINO does not compute this model right") as failure:
        forge.model(parse_model("g (float[8] x) => (y) { y = Abs(x) }"), to="openvino")
    assert (failure.value.status, failure.value.details["node"]["type"]) == (422, "Abs")


def test_a_transform_of_unknown_rank_passes_though_its_zeros_are_rounding_errors(forge):
    text = """g (float[2,400] x) => (y) {
        shape = Abs(sizes) signal = Reshape(x, shape) spectrum = STFT(signal, hop, window) y = Transpose(spectrum) }"""
    model = parse_model(text, sizes=[2, 400], hop=16, window=np.hanning(64).astype("float32"))
    assert forge.model(model).manifest.verification.status == "passed"
