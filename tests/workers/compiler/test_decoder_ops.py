"""ONNX Runtime's GroupQueryAttention and RotaryEmbedding, against its own kernels."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from opforge.errors import InputError
from tests.support.building import run_onnxruntime, values
from tests.support.decoders import builder_decoder, microsoft_model, rotary_tables

TYPES = {"float32": "float", "int32": "int32", "int64": "int64"}


def one_node(op, attrs, inputs, outputs, **weights):
    """`inputs` has an array, a weight's name or None for each."""
    ports = {f"x{at}": x for at, x in enumerate(inputs) if isinstance(x, np.ndarray)}
    listed = ", ".join(f"{TYPES[x.dtype.name]}{list(x.shape)} {name}" for name, x in ports.items())
    names = ", ".join(f"x{at}" if isinstance(x, np.ndarray) else x or '""' for at, x in enumerate(inputs))
    text = f"g ({listed}) => ({outputs}) {{ {outputs} = com.microsoft.{op}{f'<{attrs}>' if attrs else ''}({names}) }}"
    return microsoft_model(text, **weights), list(ports.values())


def attention(tokens, past, lengths, attrs="", packed=False, rotary=0, total=None, more=(), **weights):
    batch, total = len(lengths), total or max(lengths)
    parts = [values((batch, tokens, heads * 32), seed=seed) / 3 for seed, heads in enumerate((6, 2, 2))]
    inputs = [np.concatenate(parts, 2), None, None] if packed else parts
    inputs += [None if past is None else values((batch, 2, past, 32), seed=seed) / 3 for seed in (3, 4)]
    inputs += [np.array(lengths, "int32") - 1, "total", *(("cos", "sin") if rotary else [None] * 2 * bool(more)), *more]
    attrs = ", ".join(filter(None, ["num_heads=6, kv_num_heads=2", attrs, "do_rotary=1" * bool(rotary)]))
    weights |= rotary_tables(400, rotary) if rotary else {}
    return one_node("GroupQueryAttention", attrs, inputs, "y, keys, values", total=np.int32(total), **weights)


CASES = {
    "a prompt": attention(19, None, [19, 19]),
    "a packed prompt, turned": attention(19, 0, [19], packed=True, rotary=32),
    "a step": attention(1, 300, [301], "scale=0.3", rotary=16),
    "sequences of two lengths": attention(1, 9, [10, 4], "rotary_interleaved=1", rotary=32),
    "more of a prompt": attention(7, 270, [277], rotary=16, attrs="rotary_interleaved=1"),
    "a cache with room": attention(2, 30, [12]),
    "a window": attention(40, 260, [300], "local_window_size=23"),
    "a window in a step": attention(1, 40, [41], "local_window_size=5"),
    "a cap and a bias": attention(8, 3, [11], "softcap=1.5", more=[None, values((1, 6, 8, 11))]),
    "a smooth softmax": attention(8, 0, [8], "smooth_softmax=1"),
    "sinks": attention(2, 5, [7], more=[None, None, values((6,))]),
    "positions of its own": attention(1, 5, [6, 6], rotary=32, more=[np.array([[40], [3]])]),
    "positions in a prompt": attention(3, 0, [3, 3], rotary=32, more=[np.array([[40, 7, 9], [1, 2, 3]])]),
    "positions in more of a prompt": attention(3, 2, [5], rotary=32, more=[np.array([[40, 7, 9]])]),
    "no causal mask": attention(9, 0, [9], "causal=0"),
    "a padded prompt": attention(9, 0, [9, 4], rotary=32),
}


@pytest.mark.parametrize("name", CASES)
def test_group_query_attention(forge, name):
    model, inputs = CASES[name]
    built = forge.model(model, verify=False)
    assert "fused_attention" in built.kernels
    for got, want in zip(built(*inputs), run_onnxruntime(model, *inputs), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("name", ["a window", "sinks", "a cap and a bias"])
def test_its_definition_agrees_with_its_kernel(forge, name):
    model, inputs = CASES[name]
    got = forge.model(model, kernels="reference", verify=False)(*inputs)[0]
    np.testing.assert_allclose(got, run_onnxruntime(model, *inputs)[0], atol=1e-5)


@pytest.mark.parametrize(
    "name", ["a packed prompt, turned", "sequences of two lengths", "a cache with room", "a window"]
)
def test_openvino_gets_standard_ops(forge, name):
    model, inputs = CASES[name]
    for got, want in zip(
        forge.model(model, to="openvino", verify=False)(*inputs), run_onnxruntime(model, *inputs), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("past", [None, 20])
def test_lengths_that_are_inputs_are_drawn_to_fit_the_cache(forge, past):
    model, _ = attention(12, past, [12 + (past or 0)])
    model.graph.initializer.pop()
    model.graph.input.append(helper.make_tensor_value_info("total", TensorProto.INT32, []))
    assert forge.model(model).manifest.verification.status == "passed"


def test_the_norms_of_queries_and_keys(forge):
    """ONNX Runtime has them only on a GPU, so it is given heads that are normalised already."""
    gains = [values((32,), seed=seed) for seed in (5, 6)]
    model, inputs = attention(3, 4, [7], rotary=32, more=[None] * 5 + gains)
    heads = [x.reshape(1, 3, -1, 32) for x in inputs[:2]]
    normal = [
        (x / np.sqrt((x * x).mean(3, keepdims=True) + 1e-6) * gain).reshape(1, 3, -1)
        for x, gain in zip(heads, gains, strict=True)
    ]
    want = run_onnxruntime(attention(3, 4, [7], rotary=32)[0], *normal, *inputs[2:-2])[0]
    np.testing.assert_allclose(forge.model(model, verify=False)(*inputs)[0], want, atol=1e-4)


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_a_decoder_that_states_no_inner_types_is_exported(forge, to):
    dims = {"batch": 1, "tokens": 2, "total": 8, "before": 6, "width": 16}
    assert forge.model(builder_decoder(), to=to, dims=dims).manifest.verification.status == "passed"


@pytest.mark.parametrize("last", [-1, 10, 2**31 - 1])
def test_a_length_outside_the_cache_fails_the_run(forge, last):
    model, inputs = CASES["sequences of two lengths"]
    with pytest.raises(RuntimeError, match="out of range"):
        forge.model(model, verify=False)(*inputs[:-1], np.array([3, last], "int32"))


def test_a_quantized_cache_is_refused(forge):
    with pytest.raises(InputError, match="a quantised cache is not supported"):
        forge.model(attention(1, 3, [4], 'k_quant_type="PER_TENSOR"')[0])


@pytest.mark.parametrize(
    "shape,positions,width,attrs",
    [
        ((2, 5, 32), [[0, 1, 2, 3, 4], [9, 3, 3, 0, 11]], 16, ""),
        ((2, 3, 5, 16), [4], 16, "interleaved=1, scale=2.0"),
        ((1, 2, 48), [[7, 1]], 8, "num_heads=3, rotary_embedding_dim=8"),
    ],
)
def test_rotary_embedding(forge, shape, positions, width, attrs):
    inputs = [values(shape), np.array(positions), "cos", "sin"]
    model, inputs = one_node("RotaryEmbedding", attrs, inputs, "y", **rotary_tables(12, width))
    for to in ("native", "openvino"):
        np.testing.assert_allclose(forge.model(model, to=to)(*inputs), run_onnxruntime(model, *inputs)[0], atol=1e-6)
