"""ONNX nodes that a build writes out in other ops, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from opforge import InputError
from tests.support.building import parse_model, run_onnxruntime, values
from tests.support.models import assert_matches


def model_of(inputs, rows, opset=21, **weights):
    """One model of many rows, which builds sooner than one for each. The outputs are named `out...`."""
    model = parse_model(f"g ({inputs}) => () {{ {' '.join(rows)} }}", opset, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    names = [name for node in model.graph.node for name in node.output if name.startswith("out")]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return model


def numbered(rows):
    """Each row has its own number for `#`, so that all can use the same names."""
    return [row.replace("#", str(number)) for number, row in enumerate(rows)]


KINDS = pytest.mark.parametrize("to", ["native", "onnx", "openvino"])


def assert_builds_right(forge, model, *samples, oracle=None, to="native"):
    built = forge.model(model, to=to, verify=False)
    for inputs in samples:
        assert_matches(built(*inputs), run_onnxruntime(oracle or model, *inputs))
    return built


def recurrent_weights(hidden=3, features=2):
    weights = {}
    for kind, gates in (("rnn", 1), ("gru", 3), ("lstm", 4)):
        for count in (1, 2):
            rows = gates * hidden
            shapes = {"w": (rows, features), "r": (rows, hidden), "b": (2 * rows,)}
            weights |= {f"{kind}_{name}{count}": (count, *shape) for name, shape in shapes.items()}
            weights |= {f"p{count}": (count, 3 * hidden), f"c{count}": (count, 3, hidden)}
    return weights


BOTH = 'hidden_size=3, direction="bidirectional"'
RECURRENT = [
    f"out#y, out#h, out#c = LSTM<{BOTH}, clip=0.6>(x, lstm_w2, lstm_r2, lstm_b2, lengths, h, c2, p2)",
    'out#y, "", out#c = LSTM<hidden_size=3, direction="reverse", input_forget=1>(x, lstm_w1, lstm_r1, "", "", "", c1)',
    f"""out#y = LSTM<{BOTH}, activations=["HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid", "ScaledTanh", "Affine"],
        activation_alpha=[0.3, 0.1, 0.8, 0.5], activation_beta=[0.4, 1.5, 0.2]>(x, lstm_w2, lstm_r2, lstm_b2)""",
    f"out#y, out#h = GRU<{BOTH}, clip=0.6>(x, gru_w2, gru_r2, gru_b2, lengths, h)",
    f'out#y, out#h = GRU<{BOTH}, linear_before_reset=1, clip=0.9>(x, gru_w2, gru_r2, gru_b2, "", h)',
    '"", out#h = GRU<hidden_size=3, activations=["hardsigmoid", "Elu"]>(x, gru_w1, gru_r1, "", fixed_lengths)',
    f'out#y, out#h = RNN<{BOTH}, activations=["Relu", "Tanh"], clip=0.9>(x, rnn_w2, rnn_r2, rnn_b2, lengths, h)',
    f"out#y, out#h, out#c = LSTM<{BOTH}>(x, lstm_w2, lstm_r2, lstm_b2, lengths)",
    'out#y = GRU<hidden_size=3, direction="reverse", linear_before_reset=1>(x, gru_w1, gru_r1, gru_b1)',
]


@KINDS
def test_recurrent_layers(forge, to):
    inputs, fixed = "float[4,3,2] x, int32[3] lengths, float[2,3,3] h", np.array([2, 4, 1], "int32")
    model = model_of(inputs, numbered(RECURRENT), fixed_lengths=fixed, **recurrent_weights())
    x, h = values((4, 3, 2)), values((2, 3, 3), seed=1) / 4
    assert_builds_right(
        forge, model, *((x, np.array(lengths, "int32"), h) for lengths in ([4, 1, 3], [0, 2, 2])), to=to
    )


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_an_exported_recurrent_layer_keeps_its_steps_and_batch_open(forge, to):
    model = model_of("float[steps,batch,2] x, int32[batch] lengths", numbered(RECURRENT[-2:]), **recurrent_weights())
    samples = ((values((5, len(lengths), 2)), np.array(lengths, "int32")) for lengths in ([5], [4, 0, 2]))
    assert_builds_right(forge, model, *samples, (values((2, 2, 2)), np.array([1, 2], "int32")), to=to)


@KINDS
def test_a_recurrent_layer_with_the_batch_first(forge, to):
    """ONNX Runtime has no such layout, so it gets the same layer between transposes."""
    inputs, operands = "float[3,4,2] x, float[3,2,3] h", "gru_w2, gru_r2, gru_b2"
    ours = f'out_y, out_h = GRU<{BOTH}, layout=1>(x, {operands}, "", h)'
    theirs = f"""xt = Transpose<perm=[1,0,2]>(x) ht = Transpose<perm=[1,0,2]>(h)
        y, last = GRU<{BOTH}>(xt, {operands}, "", ht)
        out_y = Transpose<perm=[2,0,1,3]>(y) out_h = Transpose<perm=[1,0,2]>(last)"""
    model, oracle = (model_of(inputs, [row], **recurrent_weights()) for row in (ours, theirs))
    assert_builds_right(forge, model, (values((3, 4, 2)), values((3, 2, 3))), oracle=oracle, to=to)


def test_more_steps_add_neither_code_nor_weights(forge):
    functions, sizes = set(), []
    for steps in (20, 40):
        row, weights = "out = LSTM<hidden_size=64>(x, w, r)", {"w": (1, 256, 2), "r": values((1, 256, 64)) / 40}
        built = assert_builds_right(forge, model_of(f"float[{steps},1,2] x", [row], **weights), [values((steps, 1, 2))])
        functions.add(len({step.symbol for step in built.manifest.steps}))
        sizes.append((built.folder / built.manifest.library).stat().st_size)
    assert len(functions) == 1
    assert sizes[1] - sizes[0] < weights["r"].nbytes


FUNCTIONS = [
    "out# = Attention<is_causal=1, q_num_heads=2, kv_num_heads=2>(x, x, x)",
    'out#y, out#key, out#value = Attention<scale=0.3>(heads, heads, heads, "", heads, heads)',
    "out# = RMSNormalization<epsilon=0.1>(x, gain)",
    "out# = RotaryEmbedding<interleaved=1>(heads, cosines, sines)",
    "out# = CenterCropPad<axes=[1, 2]>(x, sizes)",
    'out#loss, out#logs = SoftmaxCrossEntropyLoss<reduction="sum", ignore_index=1>(x, labels)',
    "size# = Constant<value=int64 {4}>() window# = HannWindow<periodic=0>(size#) out# = Mul(x, window#)",
]


@KINDS
def test_ops_with_a_function_body(forge, to):
    weights = {"gain": (4,), "cosines": (1, 3, 2), "sines": values((1, 3, 2)), "sizes": [2, 7]}
    inputs = "float[2,3,4] x, float[1,2,3,4] heads, int64[2,4] labels"
    labels = np.array([[0, 1, 2, 2], [1, 0, 0, 2]])
    model = model_of(inputs, numbered(FUNCTIONS), 23, **weights)
    assert_builds_right(forge, model, (values((2, 3, 4)), values((1, 2, 3, 4)), labels), to=to)


def branches(then, otherwise):
    return f"<then_branch = a () => (p) {{ {then} }}, else_branch = b () => (q) {{ {otherwise} }}>"


def body(nodes, outputs="bool next, float[3,2] b"):
    return f"<body = step (int64 i, bool going, float[3,2] a) => ({outputs}) {{ {nodes} }}>"


SCAN = """body = step (float[3] s, float[3] e, float[3] f) => (float[3] t, float[3] u) { t = Add(s, e) u = Mul(t, f) },
    num_scan_inputs=2, scan_input_axes=[1, -1], scan_input_directions=[0, 1], scan_output_axes=[-1],
    scan_output_directions=[1]"""
ENDED_BY_DATA = "k = Add(i, n) next = Less(k, two) j = Min(n, two) l = Add(i, j) r = Gather(x, l) b = Add(a, r)"
CONTROL = [
    f"out# = If{branches('p = Neg(x)', 'q = Concat<axis=0>(x, x)')}(no)",
    f"small# = Less(n, three) out# = If{branches('p = Gather(x, n)', 'k = Sub(n, three) q = Gather(x, k)')}(small#)",
    f"""out#, out#rows = Loop{body("row = Gather(x, i) b = Mul(a, row) next = Identity(going)", "bool next, b, row")}
        (three, "", x)""",
    f"out# = Loop{body('next = Less(i, three) t = Transpose(w) b = MatMul(a, t)')}(endless, yes, x)",
    f"out# = Loop{body(ENDED_BY_DATA)}(three, yes, x)",
    f"out# = Loop{body('next = Identity(going) b = Neg(a)')}(three, no, x)",
    f"out#, out#all = Scan<{SCAN}>(column, x, x)",
    """parts# = SplitToSequence(x, two) rest# = SequenceErase(parts#, zero) out# = SequenceAt(rest#, zero)
        rows# = SplitToSequence<keepdims=0>(x) at# = Min(n, two) out#row = SequenceAt(rows#, at#)""",
]
BEYOND_OPENVINO = [
    """empty# = SequenceEmpty<dtype=1>()
        list# = Loop<body = step (int64 i, bool going, seq(float[2]) a) => (bool next, b) {
            next = Identity(going) row = Gather(x, i) b = SequenceInsert(a, row, zero) }>(three, yes, empty#)
        out# = ConcatFromSequence<axis=-1, new_axis=1>(list#) out#length = SequenceLength(list#)""",
    """pair# = SequenceConstruct(x, x) sums# = SequenceMap<body = f (float[3,2] a, float[3,2] c) => (float[3,2] b) {
        b = Add(a, c) }>(pair#, x) out# = ConcatFromSequence<axis=0>(sums#)""",
    "maybe# = Optional(x) out#has = OptionalHasElement(maybe#) out# = OptionalGetElement(maybe#)",
]
CONSTANTS = {"yes": True, "no": False, "zero": 0, "two": 2, "three": 3, "endless": 2**63 - 1}
CONSTANTS |= {"w": (2, 2), "column": (3,)}


@KINDS
def test_control_flow_and_sequences(forge, to):
    """With `n` at 5, the untaken branch and the passes after a loop's end would read outside `x`."""
    rows = CONTROL if to == "openvino" else CONTROL + BEYOND_OPENVINO
    model = model_of("float[3,2] x, int64 n", numbered(rows), **CONSTANTS)
    assert_builds_right(forge, model, *((values((3, 2)), np.array(n)) for n in (0, 1, 5)), to=to)


MS = "com.microsoft"
MICROSOFT = [
    f"a# = {MS}.Gelu(x) b# = {MS}.BiasGelu(a#, bias) c# = {MS}.FastGelu(b#, bias) out# = {MS}.QuickGelu<alpha=1.5>(c#)",
    f"out# = {MS}.FusedMatMul<alpha=0.5, transA=1>(x, x)",
    f"out# = {MS}.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x)",
    f"""m# = Flatten<axis=2>(x)
        out# = {MS}.FusedGemm<activation="LeakyRelu", activation_alpha=0.3, beta=2.0>(m#, square, bias)""",
    f'out# = {MS}.FusedConv<activation="Clip", activation_params=[-1.0, 2.0], pads=[1, 1]>(x, filters, "", x)',
    f'out# = {MS}.FusedConv<activation="HardSigmoid", activation_params=[0.1, 0.4], strides=[2]>(x, filters)',
    f"out# = {MS}.DynamicQuantizeMatMul(x, bytes, gain, zero_points, bias)",
    f'out#, "", "", out#sum = {MS}.SkipLayerNormalization<epsilon=0.1>(x, x, gain, bias, bias)',
    f"out# = {MS}.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, x, gain, bias)",
    "a# = LayerNormalization(x, gain, bias) out# = SimplifiedLayerNormalization<axis=2, epsilon=0.1>(a#, gain)",
    f"""out#, out#lengths, out#sum = {MS}.EmbedLayerNormalization(ids, mask, square, square, square, gain, bias, mask)
        out#mixed = {MS}.Attention<num_heads=2>(out#, qkv, qkv_bias, out#lengths)""",
    f'out#, out#lengths = {MS}.EmbedLayerNormalization(ids, "", square, square, "", gain, bias, "", ids)',
    f"out# = {MS}.Attention<num_heads=2, qkv_hidden_sizes=[2, 2, 8], mask_filter_value=-2.0>(x, qkv, qkv_bias, mask)",
    f'out# = {MS}.Attention<num_heads=2, scale=0.2>(x, qkv, qkv_bias, spans, "", pair_bias)',
    f'out#, out#present = {MS}.Attention<num_heads=2, unidirectional=1>(x, qkv, qkv_bias, "", past)',
    f"out# = {MS}.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, qkv_bias, mask, pair_bias)",
]


@KINDS
def test_the_fused_ops_of_onnx_runtime(forge, to):
    weights = {"bias": (4,), "gain": (4,), "square": (4, 4), "filters": (3, 3, 3), "qkv": (4, 12), "qkv_bias": (12,)}
    weights |= {"pair_bias": (1, 2, 3, 3), "past": (2, 2, 2, 5, 2), "spans": np.array([3, 2, 1, 0], "int32")}
    weights |= {"bytes": values((4, 4), "int8"), "zero_points": values((4,), "int8")}
    model = model_of("float[2,3,4] x, int32[2,3] ids, int32[2,3] mask", numbered(MICROSOFT), 13, **weights)
    ids, mask = np.array([[[3, 0, 1], [2, 2, 0]], [[1, 1, 0], [1, 0, 0]]], "int32")
    assert_builds_right(forge, model, (values((2, 3, 4)), ids, mask), to=to)


DOUBLE = "next = Identity(going) b = Add(a, a)"
DECIDED_BY_DATA = [
    f'out# = Loop{body(DOUBLE)}(n, "", x)',
    f'out# = Loop{body("next = Less(i, n) b = Neg(a)")}("", yes, x)',
    f"c# = Less(n, two) out# = If{branches('p = Neg(x)', 'q = Transpose(x)')}(c#)",
]


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_an_export_keeps_control_flow_that_does_not_unroll(forge, to):
    model = model_of("float[3,2] x, int64 n", numbered(DECIDED_BY_DATA), **CONSTANTS)
    assert_builds_right(forge, model, *((values((3, 2)), np.array(n)) for n in (0, 1, 5)), to=to)


def test_only_the_sequences_that_openvino_cannot_take_are_refused(forge):
    model = model_of("float[3,2] x, int64 n", numbered([CONTROL[-1], BEYOND_OPENVINO[-1]]), **CONSTANTS)
    with pytest.raises(InputError, match="OpenVINO does not load") as refusal:
        forge.model(model, to="openvino")
    assert "SplitToSequence" not in {node.type for node in refusal.value.nodes}


REFUSALS = [
    (f'out = Loop{body(DOUBLE)}(n, "", x)', "trip count depends on the data"),
    (f'out = Loop{body(DOUBLE)}(endless, "", x)', "over 100 passes"),
    (f'out = Loop{body(DOUBLE)}("", yes, x)', "over 100 passes"),
    (f'out = Loop{body("next = Less(i, n) b = Neg(a)")}("", yes, x)', "how often it loops depends on the data"),
    (f"b, out = Loop{body('next = Less(i, n) b = Neg(a)', 'next, b, a')}(three, yes, x)", "length of its scan outputs"),
    (f"c = Less(n, two) out = If{branches('p = Neg(x)', 'q = Transpose(x)')}(c)", r"\[3, 2\] and float32\[2, 3\]"),
    (f"out = If{branches('[inner] p = acme.Odd(x)', 'q = Neg(x)')}(yes)", r'in its node "inner" \(Odd\)'),
    ("s = SequenceConstruct(x) out = SequenceAt(s, two)", "position 2 is outside a sequence of 1"),
    ("out = RNN<hidden_size=3>(long, rnn_w1, rnn_r1)", "over 100 passes"),
    ("out = GRU<hidden_size=3>(short, rnn_w1, rnn_r1)", r'"W" has the shape \[1, 3, 2\], and should have \[1, 9, 2\]'),
    ('out = RNN<hidden_size=3, activations=["Swish"]>(short, rnn_w1, rnn_r1)', 'the activation "Swish"'),
    ('out = RNN<hidden_size=3, activations=["Affine"]>(short, rnn_w1, rnn_r1)', "has no default alpha"),
    ("out = RNN<hidden_size=3, dropout=0.5>(short, rnn_w1, rnn_r1)", "dropout"),
    (f"out = {MS}.Gelu<fast=1>(x)", 'the attribute "fast"'),
    (f"out = {MS}.Attention<num_heads=1, do_rotary=1>(short, w)", '"do_rotary" is not supported'),
    (f"y, out = {MS}.SkipLayerNormalization(x, x, x)", 'its output "out"'),
]


@pytest.mark.parametrize(("row", "complaint"), REFUSALS, ids=[complaint for _, complaint in REFUSALS])
def test_what_does_not_unroll_is_refused_with_the_cause(forge, monkeypatch, row, complaint):
    """For a GPU, which has no branches or loops."""
    monkeypatch.setattr("workers.graph.unrolling.MAX_PASSES", 100)
    inputs = "float[3,2] x, int64 n, float[2,1,2] short, float[5000,1,2] long"
    with pytest.raises(InputError, match=complaint):
        forge.model(model_of(inputs, [row], **CONSTANTS, **recurrent_weights()), target="opencl")
