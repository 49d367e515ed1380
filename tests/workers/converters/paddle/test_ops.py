"""Paddle's ops, in both program formats, against NumPy."""

import math

import numpy as np
import pytest

from opforge.errors import InputError
from tests.support.building import values
from tests.support.formats import paddle_references as ref
from tests.support.formats.paddle_building import PADDLE_2, PADDLE_3, Case, in_each_form, op, pdmodel

X, Y, IMAGE = values((2, 4, 6)), values((4, 1), seed=1), values((2, 4, 7, 10), seed=2)
SCALE, BIAS, POSITIVE = values(4, seed=3), values(4, seed=4), np.abs(X) + 0.1
WHOLE, DIVISORS, INDEX = values((3, 4), "int64"), np.array([3, -3, 7, -1]), np.array([3, 0, 3])
HALVES = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5], "float32")
FILTERS, LAST = values((6, 2, 3, 2), seed=5), IMAGE.transpose(0, 2, 3, 1)
BY_CHANNEL = np.s_[:, None, None]

ELEMENTWISE = [
    *(Case(name, X, getattr(np, name)(X)) for name in ("abs", "exp", "expm1", "floor", "sin", "square", "trunc")),
    *(Case(name, POSITIVE, getattr(np, name)(POSITIVE)) for name in ("log", "log2", "log10", "log1p", "sqrt")),
    Case("rsqrt", POSITIVE, POSITIVE**-0.5),
    Case("round -", HALVES, np.rint(HALVES)),
    Case("- round", HALVES, np.array([-3.0, -2, -1, 1, 2, 3])),
    Case("hardshrink -", HALVES, HALVES, threshold=0.5),
    Case("- hard_shrink", HALVES, HALVES * [1, 1, 0, 0, 1, 1], threshold=0.5),
    Case("cast", X, X.astype("int32"), new={"dtype": "int32"}, old={"in_dtype": "float32", "out_dtype": "int32"}),
    Case("relu6", X * 2, (X * 2).clip(0, 6)),
    Case("leaky_relu", X, np.where(X > 0, X, X * 1.5), new={"negative_slope": 1.5}, old={"alpha": 1.5}),
    Case("prelu", {"X": X, "Alpha": SCALE}, np.where(X > 0, X, X * SCALE[:, None]), mode="channel"),
    Case("gelu", X, X * (1 + np.vectorize(math.erf)(X / math.sqrt(2))) / 2, approximate=False),
    Case("swish", X, X * ref.sigmoid(X)),
    Case("hardsigmoid hard_sigmoid", X, (X * 0.3 + 0.2).clip(0, 1), slope=0.3, offset=0.2),
    Case("hardswish hard_swish", X, X * (X + 3).clip(0, 6) / 6),
    Case("- hard_swish", X, X * (X + 1).clip(0, 4) / 5, offset=1.0, threshold=4.0, scale=5.0),
    Case("softplus", X, np.where(X * 2 > 3, X, np.log1p(np.exp(X * 2)) / 2), beta=2.0, threshold=3.0),
    Case("softmax", X, np.exp(X) / np.exp(X).sum(1, keepdims=True), axis=1),
    Case("log_softmax", np.array([0, -30, -1e4], "float32"), np.array([0.0, -30, -64]), axis=-1),
    Case("dropout", {"X": X, "Seed": None, "dropout_prob": 0.25}, X * 0.75, is_test=True),
    Case("subtract elementwise_sub", {"X": X, "Y": Y}, X - Y),
    Case("- elementwise_div", {"X": X, "Y": SCALE}, X / SCALE[:, None], axis=1),
    Case("- elementwise_sub", {"X": SCALE[:2], "Y": X}, SCALE[:2, None, None] - X, axis=0),
    Case("remainder elementwise_mod", {"X": X, "Y": Y}, X % Y),
    Case("remainder elementwise_mod", {"X": WHOLE, "Y": DIVISORS}, WHOLE % DIVISORS),
    Case("floor_divide elementwise_floordiv", {"X": WHOLE, "Y": DIVISORS}, WHOLE // DIVISORS),
    Case("greater_equal", {"X": X, "Y": Y}, np.greater_equal(X, Y)),
    Case("scale", {"X": X, "scale": 2.5}, (X + 1.5) * 2.5, bias=1.5, bias_after_scale=False),
    Case("clip", {"X": WHOLE, "min": 0.0, "max": 3e38}, WHOLE.clip(0)),
    Case("pow", POSITIVE, POSITIVE**1.5, new={"y": 1.5}, old={"factor": 1.5}),
    Case("add_n sum", {"X": (X, POSITIVE, X)}, 2 * X + POSITIVE),
    Case("where", {"Condition": X > 0, "X": X, "Y": Y}, np.where(X > 0, X, Y)),
    Case("atan2", {"X1": X, "X2": X[::-1].copy()}, np.arctan2(X, X[::-1])),
    Case("isclose", {"Input": X, "Other": Y, "rtol": 0.5, "atol": 0.1}, np.isclose(X, Y, 0.5, 0.1)),
]

REDUCING = [
    Case("sum reduce_sum", {"X": X, "dim": [0, -1]}, X.sum((0, 2))[None, :, None], keepdim=True),
    Case("- reduce_mean", {"X": X, "dim": [1]}, X.mean(), reduce_all=True, keep_dim=False),
    Case("any reduce_any", X > 3, (X > 3).any(1), new={"axis": [1]}, old={"dim": [1]}),
    Case("p_norm", X, (np.abs(X) ** 3).sum(1) ** (1 / 3), porder=3.0, axis=1),
    Case("dist", {"X": X, "Y": Y}, np.abs(X - Y).max(), p=math.inf),
    Case("argmax arg_max", {"X": X, "axis": 1}, X.argmax(1), dtype="int32"),
    Case("cumsum", {"X": X, "axis": 1}, X.sum(1, keepdims=True) - X.cumsum(1), exclusive=True, reverse=True),
    Case("cumprod", X, X.cumprod(2), dim=-1),
    Case("topk top_k_v2", {"X": X, "k": 2}, [np.sort(X)[..., :2], X.argsort()[..., :2]], "Out Indices", largest=False),
    Case("searchsorted", {"SortedSequence": HALVES, "Values": HALVES}, np.arange(1, 7), right=True),
    Case("matmul matmul_v2", {"X": X, "Y": Y}, X.swapaxes(1, 2) @ Y, new={"transpose_x": True}, old={"trans_x": True}),
    Case("- matmul", {"X": X, "Y": X}, X @ X.swapaxes(1, 2) / 2, transpose_Y=True, alpha=0.5, head_number=1),
    Case("- mul", {"X": X, "Y": X.reshape(24, 2)}, X.reshape(2, 24) @ X.reshape(24, 2), x_num_col_dims=1),
    Case("einsum", {"Operands": (X, Y)}, np.einsum("bij,ik->bkj", X, Y), equation="bij,ik->bkj"),
]

SLICE = {"Input": X, "starts": [-1, 1], "ends": [2**31 - 1, -1]}
PLACES = np.arange(24).reshape(2, 4, 3) % 3 * 2
MOVING = [
    Case("reshape reshape2", {"X": X, "shape": [0, -1, 2]}, X.reshape(2, 12, 2)),
    Case("flatten flatten_contiguous_range", X, X.reshape(8, 6), start_axis=0, stop_axis=-2),
    Case("squeeze squeeze2", {"X": Y, "axes": [0, 1]}, Y[:, 0]),
    Case("unsqueeze unsqueeze2", {"X": X, "axes": [3, 1]}, X[:, None, :, :, None]),
    Case("transpose transpose2", X, X.transpose(2, 0, 1), new={"perm": [2, 0, 1]}, old={"axis": [2, 0, 1]}),
    Case("concat", {"X": (X, POSITIVE), "axis": -1}, np.concatenate([X, POSITIVE], -1)),
    Case("stack", {"X": (X, POSITIVE)}, np.stack([X, POSITIVE], 1), "Y", axis=1),
    Case("split", {"X": X, "sections": [1, -1, 2], "axis": 2}, np.split(X, [1, 4], 2), "Out*3"),
    Case("unstack", X, list(X), "Y*2", axis=0, num=2),
    Case("expand expand_v2", {"X": Y, "shape": [2, -1, 3]}, np.broadcast_to(Y, (2, 4, 3))),
    Case("tile", {"X": Y, "repeat_times": [2, 1, 3]}, np.tile(Y, (2, 1, 3))),
    Case("repeat_interleave_with_tensor_index -", {"X": WHOLE, "repeats": INDEX}, WHOLE.repeat(INDEX, 0), axis=0),
    Case("roll", {"X": X, "shifts": [-1, 8]}, np.roll(X, (-1, 8), (1, 2)), axis=[1, 2]),
    Case("flip", X, X[:, ::-1, ::-1], axis=[1, -1]),
    Case("triu tril_triu", X, np.triu(X, 1), diagonal=1, old={"lower": False}),
    Case("diagonal", {"Input": X}, np.diagonal(X, -1, 2, 1), offset=-1, axis1=2, axis2=1),
    Case("diag diag_v2", SCALE, np.diag(SCALE, 2), offset=2),
    *(
        Case(
            "pad3d",
            {"X": IMAGE[None], "paddings": [1, 2, 3, 0, 0, 1]},
            np.pad(IMAGE[None], [(0, 0), (0, 0), (0, 1), (3, 0), (1, 2)], numpy_mode),
            mode=mode,
            data_format="NCDHW",
        )
        for mode, numpy_mode in {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}.items()
    ),
    Case("slice", SLICE, X[:, -1, 1:-1], axes=[1, 2], decrease_axis=[1]),
    Case("strided_slice", {"Input": X, "starts": [4], "ends": [1], "strides": [-2]}, X[..., 4:1:-2], axes=[2]),
    Case(
        "set_value",
        SLICE | {"steps": [1, 2]},
        ref.assigned(X, np.s_[:, -1, 1:-1:2], 2.5),
        axes=[1, 2],
        decrease_axes=[1],
        shape=[1],
        new={"values": [2.5]},
        old={"fp32_values": [2.5]},
    ),
    Case(
        "set_value_with_tensor set_value",
        {"Input": X, "ValueTensor": X[:, None, 0, :4].copy()} | SLICE | {"steps": [1, 1]},
        ref.assigned(X, np.s_[:, -1, None, 1:-1], X[:, None, 0, :4]),
        axes=[1, 2],
        decrease_axes=[1],
        none_axes=[2],
    ),
    Case("gather", {"X": X, "Index": INDEX, "axis": 1}, X[:, INDEX]),
    Case("take_along_axis", {"Input": X, "Index": PLACES}, X[..., ::2], "Result", new={"axis": 2}, old={"Axis": 2}),
    Case("embedding lookup_table_v2", {"Ids": INDEX, "W": Y}, Y[INDEX] * [[1], [0], [1]], padding_idx=0),
    Case(
        "scatter",
        {"X": SCALE, "Ids": INDEX, "Updates": BIAS[:3]},
        np.array([BIAS[1], *SCALE[1:3], BIAS[0] + BIAS[2]]),
        overwrite=False,
    ),
    Case("index_add", {"X": SCALE, "Index": INDEX, "AddValue": BIAS[:3]}, SCALE + np.bincount(INDEX, BIAS[:3]), axis=0),
    Case("nonzero where_index", {"Condition": X > 2}, np.argwhere(X > 2)),
    Case("masked_select", {"X": X, "Mask": X > 2}, X[X > 2], "Y"),
    Case("one_hot one_hot_v2", {"X": INDEX, "depth": 5}, np.eye(5)[INDEX]),
    Case("full_like fill_any_like", {"X": X, "value": 3.0}, np.full(X.shape, 3), dtype="int64"),
    Case("frame", X, np.stack([X[..., :3], X[..., 2:5]], -1), frame_length=3, hop_length=2, axis=-1),
    Case(
        "pixel_shuffle",
        IMAGE,
        IMAGE.reshape(2, 2, 2, 7, 10).transpose(0, 3, 1, 4, 2).reshape(2, 1, 14, 20),
        upscale_factor=2,
    ),
]


def convolution(want, x=IMAGE, **attrs):
    return Case("conv2d", {"Input": x, "Filter": FILTERS}, want, "Output", groups=2, **attrs)


def pool(kind, extent, stride, pad, **attrs):
    window = {"pooling_type": kind, "strides": [stride] * 2, "paddings": [pad] * 2}
    want = ref.pool(IMAGE, kind, extent, stride, pad, **attrs)
    return Case("pool2d", {"X": IMAGE, "ksize": [extent] * 2}, want, **window, **attrs)


def resize(method, sizes, scale=None, **attrs):
    target = {"scale": [scale] * 2} if scale else {"out_h": sizes[0], "out_w": sizes[1]}
    want, attrs = ref.interpolated(IMAGE, method, sizes, scale=scale, **attrs), {"align_corners": False} | attrs
    return Case(f"{method}_interp {method}_interp_v2", IMAGE, want, interp_method=method, **target, **attrs)


def recurrent(mode, gates):
    shapes = [(gates * 2, width) for width in (6, 2, 6, 2, 4, 2, 4, 2)] + [gates * 2] * 8
    weights = tuple(values(shape, seed=seed) / 8 for seed, shape in enumerate(shapes))
    states = tuple(values((4, 4, 2), seed=seed) for seed in range(1 + (mode == "LSTM")))
    operands = {"Input": X, "PreState": states, "WeightList": weights, "SequenceLength": np.array([2, 1, 0, 2])}
    want, outputs = ref.bidirectional_rnn(mode, *operands.values()), f"Out DropoutState State*{len(states)}"
    return Case("rnn", operands, want, outputs, mode=mode, hidden_size=2, num_layers=2, is_bidirec=True)


STATISTICS = {"X": LAST, "Mean": BIAS, "Variance": np.abs(SCALE), "Scale": SCALE, "Bias": BIAS}
LAYERS = [
    convolution(ref.convolution(IMAGE, FILTERS, 1, [(0, 1), (2, 1)], 2), paddings=[0, 1, 2, 1], dilations=[2, 2]),
    convolution(
        ref.convolution(IMAGE, FILTERS, 3, [(1, 1), (0, 1)]).transpose(0, 2, 3, 1),
        LAST,
        strides=[3, 3],
        dilations=[2, 2],
        padding_algorithm="SAME",
        data_format="NHWC",
    ),
    Case(
        "conv2d_transpose",
        {"Input": IMAGE, "Filter": FILTERS[:4], "output_size": [14, 18]},
        ref.transposed_convolution(IMAGE, FILTERS[:4], 2, 1, [14, 18]),
        "Output",
        strides=[2, 2],
        paddings=[1, 1],
    ),
    pool("max", 3, 2, 0, ceil_mode=True),
    pool("avg", 3, 2, 1),
    pool("avg", 3, 2, 1, ceil_mode=True, exclusive=False),
    Case(
        "pool2d",
        {"X": IMAGE, "ksize": [3, 4]},
        ref.adaptive_pool(IMAGE, np.mean, [3, 4]),
        pooling_type="avg",
        adaptive=True,
    ),
    Case(
        "max_pool2d_with_index",
        IMAGE,
        ref.adaptive_pool(IMAGE, np.max, [3, 4]),
        "Out Mask",
        adaptive=True,
        new={"kernel_size": [3, 4]},
        old={"ksize": [3, 4]},
    ),
    resize("nearest", [14, 20], 2.0),
    resize("nearest", [11, 6], align_corners=True),
    resize("bilinear", [11, 1], align_mode=0),
    resize("bilinear", [10, 15], 1.5, align_mode=0),
    resize("bilinear", [10, 15], 1.5, align_mode=1),
    resize("bilinear", [11, 6], align_corners=True),
    resize("bicubic", [1, 13]),
    resize("bicubic", [11, 6], align_corners=True),
    Case(
        "batch_norm",
        STATISTICS,
        (LAST - BIAS) / np.sqrt(np.abs(SCALE) + 1e-3) * SCALE + BIAS,
        "Y",
        epsilon=1e-3,
        is_test=True,
        new={"data_format": "NHWC"},
        old={"data_layout": "NHWC"},
    ),
    Case("layer_norm", {"X": X, "Scale": None, "Bias": None}, ref.standardised(X, (1, 2)), "Y", begin_norm_axis=1),
    Case("instance_norm", {"X": IMAGE, "Scale": SCALE}, ref.standardised(IMAGE, (2, 3)) * SCALE[BY_CHANNEL], "Y"),
    Case(
        "group_norm",
        {"X": IMAGE, "Scale": None, "Bias": BIAS},
        ref.standardised(IMAGE.reshape(2, 2, -1), 2).reshape(IMAGE.shape) + BIAS[BY_CHANNEL],
        "Y",
        groups=2,
    ),
    recurrent("LSTM", 4),
    recurrent("GRU", 3),
    recurrent("RNN_RELU", 1),
]

RANGES = np.abs(SCALE)
QUANTISED = [
    Case(
        "quantize_linear",
        {"X": X, "Scale": RANGES},
        np.rint(X / RANGES[:, None] * 127).clip(-128, 127),
        "Y",
        quant_axis=1,
    ),
    Case("dequantize_linear", {"X": WHOLE, "Scale": RANGES}, WHOLE * RANGES / 127, "Y", quant_axis=1),
    Case("quantize_linear", {"X": X, "Scale": RANGES[:1]}, X, "Y", quant_axis=-1, only_observer=True),
    Case(
        "fake_quantize_dequantize_moving_average_abs_max",
        {"X": HALVES, "InScale": np.ones(1, "float32")},
        np.array([-7, -7, -4, 4, 7, 7]) / 7,
        bit_length=4,
        is_test=True,
    ),
]


@pytest.mark.parametrize(("case", "form"), in_each_form(ELEMENTWISE + REDUCING + MOVING + LAYERS + QUANTISED))
def test_an_op_matches_numpy(forge, case, form):
    case.check(forge.mapped(case.files(form), *case.inputs.values()))


def test_circular_padding_reaches_openvino(forge):
    (case,) = (each for each in MOVING if each.attrs["json"].get("mode") == "circular")
    case.check(forge.files(case.files("json"), to="openvino")(*case.inputs.values()))


@pytest.mark.parametrize(("version", "index"), [(PADDLE_2, np.s_[4::-1]), (PADDLE_3, np.s_[4:-1:-1])])
def test_a_backward_slice_to_minus_one_depends_on_the_version(forge, version, index):
    bounds = {"axes": [2], "starts": [4], "ends": [-1]}
    ops = [
        op("strided_slice", {"Input": "x"}, "part", strides=[-1], **bounds),
        op("set_value", {"Input": "x"}, "filled", steps=[-1], shape=[1], fp32_values=[9.0], **bounds),
    ]
    part, filled = forge.mapped(pdmodel(ops, {"x": X}, "part filled", version=version), X)
    np.testing.assert_array_equal(part, X[..., index], strict=True)
    np.testing.assert_array_equal(filled, ref.assigned(X, (..., index), 9))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("no_such_op", X, X), "this node type"),
        (Case("relu", X, X, slope=2.0), 'attribute "slope"'),
        (Case("- relu", {"X": X, "Extra": X}, X), 'input "Extra"'),
        (convolution(X, old={"fuse_relu": True}, new={"fuse_relu": True}), 'attribute "fuse_relu"'),
        (Case("dropout", {"X": X, "Seed": None, "dropout_prob": 0.5}, X, is_test=False), "training mode"),
        (Case("- matmul", {"X": Y, "Y": Y.T}, X, head_number=2), "head_number"),
        (Case("quantize_linear", {"X": X, "Scale": RANGES, "ZeroPoint": BIAS}, X, "Y"), "zero point"),
        (Case("- sum", {"X": (X,)}, [X, X], "Out More"), 'its output "More.0"'),
    ],
)
def test_what_is_not_honoured_is_refused(forge, case, reason):
    for form in case.forms:
        with pytest.raises(InputError, match=reason):
            forge.files(case.files(form), to="onnx")
