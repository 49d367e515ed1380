"""ONNX's ops on every attribute, against ONNX Runtime. A row is one model, since each build takes a while."""

from itertools import product

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from opforge import InputError
from tests.support.building import assert_identical, parse_model, run_onnxruntime, values
from tests.support.models import assert_matches, floats

IMAGE = values((2, 4, 7, 9))
BYTES = np.random.default_rng(0).integers(0, 256, (2, 4, 7, 9), "uint8")
BOXES = floats([0, 0, 8, 6], [1.3, 2.2, 5.1, 3.4], [-7, -9, 30, 25], [4, 4, 4.2, 4.1], [6, 5, 2, 1], [20, 20, 24, 29])


def model_of(nodes, opset, inputs, weights):
    """Each of the nodes that names no output gives one of the model's."""
    lines = [node if " = " in node else f"t{n} = {node}" for n, node in enumerate(nodes)]
    model = parse_model(f"g () => () {{ {' '.join(lines)} }}", opset, **weights)
    for name, array in inputs.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
    results = (name for node in model.graph.node for name in node.output if name.startswith("t"))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, results))
    return model


def each(template, *choices):
    return [template.format(*choice) for choice in product(*choices)]


def signed_bytes(*shape):
    """Small, since without VNNI ONNX Runtime saturates a sum of two products at 16 bits."""
    return values(shape, "int8", seed=1)


# name: the nodes, the opset, the inputs, the weights
ROWS = {
    "quantize": (
        ["QuantizeLinear(x, s)", "QuantizeLinear<axis=-3>(x, by_channel, zeros)", "QuantizeLinear<output_dtype=5>(x, s)", "QuantizeLinear<axis=3, block_size=4>(x, by_block, block_zeros)", "t_q, t_scale, t_zero = DynamicQuantizeLinear(x)"],
        21,
        {"x": np.round(IMAGE * 8) / 8},
        {"s": np.float32(0.25), "by_channel": floats(0.01, 0.25, 1, 1e-9), "zeros": signed_bytes(4), "by_block": abs(values((2, 4, 7, 3))), "block_zeros": signed_bytes(2, 4, 7, 3)},
    ),
    "dequantize": (
        ["DequantizeLinear(x, s)", "DequantizeLinear<axis=0>(x, by_image, zeros)", "DequantizeLinear<axis=2, block_size=2>(x, by_block)", "DequantizeLinear(wide, s)"],
        21,
        {"x": BYTES, "wide": values(5, "int32") * 10**7},
        {"s": np.float32(0.3), "by_image": floats(0.1, 2), "zeros": np.uint8([255, 3]), "by_block": (2, 4, 4, 9)},
    ),
    "integer products": (
        ["ConvInteger<pads=[1,2,0,1]>(x, x, z, z)", "QLinearConv<group=2, strides=[2,1], pads=[1,1,1,1]>(x, s, z, w, by_filter, no_zeros, out, z, b)", "QLinearConv<group=4>(x, s, z, d, s, wz, out, z)", "MatMulInteger(x, m, z, by_column)", "QLinearMatMul(x, s, z, m, s, wz, out, z)"],
        13,
        {"x": BYTES},
        {"s": np.float32(0.02), "out": np.float32(0.07), "z": np.uint8(117), "wz": np.int8(-3), "w": signed_bytes(6, 2, 3, 3), "d": signed_bytes(4, 1, 3, 3), "by_filter": abs(values(6)) / 100, "no_zeros": np.zeros(6, "int8"), "b": values(6, "int32") * 99, "m": signed_bytes(9, 20), "by_column": signed_bytes(20)},
    ),
    "celu and swish": (["Celu(x)", "Celu<alpha=0.3>(x)", "Celu<alpha=-2.0>(x)", "Swish(x)", "Swish<alpha=1.7>(x)"], 24, {"x": IMAGE}, {}),
    "indices": (
        ["GatherND(x, i)", "GatherND<batch_dims=1>(x, j)", "OneHot<axis=1>(far, depth, pair)", "OneHot(x, float_depth, pair)", "ReverseSequence(x, lengths)", "ReverseSequence<batch_axis=0, time_axis=1>(x, others)", "Trilu(x, k)", "Trilu<upper=0>(x, k)", "EyeLike<k=1, dtype=1>(i)"],
        21,
        {"x": IMAGE, "i": np.array([[1, -4], [-2, 3], [0, 0]]), "j": np.array([[[3, -1, 8]], [[-4, 2, -9]]]), "far": np.array([[0, 2, 3], [-3, -4, 99]]), "lengths": np.array([2, 1, 2, 1]), "others": np.array([3, 4]), "k": np.array(-2)},
        {"depth": 3, "float_depth": np.float32(3), "pair": floats(-1, 5)},
    ),
    "einsum": (
        ['Einsum<equation="bhid,bhjd->bhij">(x, x)', 'Einsum<equation="...j, jk">(x, m)', 'Einsum<equation="ii">(square)', 'Einsum<equation="ii->i">(square)', 'Einsum<equation="a...b->b...a">(x)', 'Einsum<equation="bchw,wk,kl->lb">(x, m, square)', 'Einsum<equation="...ij,...ij->...i">(x, row)', 'Einsum<equation="ba,cd">(m, square)'],
        21,
        {"x": IMAGE, "square": values((5, 5))},
        {"m": (9, 5), "row": (1, 4, 7, 9)},
    ),
    "grid sample": (
        each('GridSample<mode="{}", padding_mode="{}", align_corners={}>(x, grid)', ["nearest", "linear", "cubic"], ["zeros", "border", "reflection"], [0, 1]),
        20,
        {"x": IMAGE, "grid": values((2, 5, 3, 2), seed=1) ** 3 / 16},
        {},
    ),
    "volumes": (
        ["t_grid = AffineGrid<align_corners=1>(theta, size)", "AffineGrid(theta, size)", "GridSample(x, t_grid)"],
        20,
        {"x": values((2, 2, 3, 4, 5)), "theta": values((2, 3, 4)) / 5},
        {"size": [2, 2, 2, 4, 3]},
    ),
    "regions": (
        [*each('RoiAlign<output_height=2, output_width=3, spatial_scale=0.9, sampling_ratio={}, coordinate_transformation_mode="{}">(x, boxes, images)', [0, 2], ["half_pixel", "output_half_pixel"]), 'RoiAlign<mode="max", sampling_ratio=3>(x, boxes, images)', "MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>(x, numbered)"],
        16,
        {"x": IMAGE, "boxes": BOXES, "images": np.array([0, 1, 1, 0, 1, 0]), "numbered": np.insert(BOXES, 0, [0, 1, 1, 0, 1, 0], 1)},
        {},
    ),
    "regions before half_pixel": (["RoiAlign<output_height=3>(x, boxes, images)"], 10, {"x": IMAGE, "boxes": BOXES}, {"images": [1] * 6}),
    "deformed and folded windows": (
        ["DeformConv<group=2, offset_group=2, strides=[2,1], pads=[1,0,1,2], dilations=[1,2]>(x, w, offsets, b, mask)", "Col2Im<strides=[2,1], pads=[1,0,1,2], dilations=[1,2]>(columns, image, block)"],
        22,
        {"x": IMAGE, "offsets": values((2, 24, 4, 9)), "mask": values((2, 12, 4, 9)), "columns": values((2, 12, 36))},
        {"w": (6, 2, 3, 2), "b": (6,), "image": [7, 9], "block": [3, 2]},
    ),
    "pools": (
        ["r = Round(x)", "t_peak, t_where = MaxPool<kernel_shape=[3,2], pads=[1,1,1,0], strides=[2,2], ceil_mode=1>(r)", "peak, t_across = MaxPool<kernel_shape=[2,2], dilations=[2,1], storage_order=1>(r)", *each("LpPool<kernel_shape=[3,2], pads=[1,0,1,1], strides=[2,3], ceil_mode=1, p={}>(x)", [1, 3]), "GlobalLpPool<p=3>(x)", *each("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[4,3], ceil_mode=1, count_include_pad={}>(x)", [0, 1])],
        21,
        {"x": IMAGE},
        {},
    ),
    "normalisations": (
        ["r = Relu(x)", *each("LpNormalization<axis=0, p={}>(r)", [1, 2]), "Hardmax<axis=0>(r)", "t_y, t_mean, t_variance = BatchNormalization<training_mode=1, momentum=0.7>(x, w, w, m, v)", "Det(square)", "Det(singular)"],
        21,
        {"x": IMAGE, "square": values((3, 5, 5)), "singular": floats([0, 1], [0, 2]), "m": values(4), "v": values(4) ** 2},
        {"w": (4,)},
    ),
    "old opsets": (["Hardmax<axis=2>(x)", "Shrink<bias=0.3, lambd=1.0>(x)", "DepthToSpace<blocksize=2>(x)", "OneHot(i, depth, pair)"], 9, {"x": IMAGE, "i": np.array([0, 2, 7])}, {"depth": 3, "pair": floats(0, 1)}),
    "fourier": (
        ["DFT(complex)", "DFT<inverse=1>(complex, long, one)", "t_half = DFT<onesided=1>(real, short)", "DFT<inverse=1, onesided=1>(t_half, short)", "DFT<inverse=1, onesided=1>(t_half)", "STFT(real, hop, window)", "STFT<onesided=0>(real, hop, , long)"],
        20,
        {"complex": values((2, 3, 5, 2)), "real": values((2, 40, 1))},
        {"long": 8, "short": 7, "one": 1, "hop": 3, "window": (16,)},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", ROWS)
def test_ops(forge, name):
    model, inputs = model_of(*ROWS[name]), ROWS[name][2].values()
    assert_matches(forge.model(model, verify=False)(*inputs), run_onnxruntime(model, *inputs))


def test_ops_that_are_newer_than_onnx_runtime(forge):
    nodes = each('SpaceToDepth<blocksize=2, mode="{}">(x)', ["DCR", "CRD"])
    nodes += each('TensorScatter<mode="{}">(x, update, starts)', ["linear"])
    nodes += ['TensorScatter<mode="circular">(x, update, late)', "Gemm<transA=1, transB=1>(vector, m)", "Gemm(x, m)"]
    inputs = {"x": values((2, 3, 4, 6)), "vector": values(6), "starts": np.array([0, 2]), "late": np.array([3, 9])}
    model = model_of(nodes, 29, inputs, {"update": (2, 3, 2, 6), "m": (6, 6)})
    assert_matches(forge.model(model, verify=False)(*inputs.values()), ReferenceEvaluator(model).run(None, inputs))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_bits(forge, dtype):
    x, counts = values((19, 1), dtype), np.array([0, 1, 7, 8, 15, 16, 31, 32, 63, 64, 100, -1]).astype(dtype)
    nodes = [*each('BitShift<direction="{}">(x, counts)', ["LEFT", "RIGHT"]), "BitwiseNot(x)"]
    got = forge.model(model_of(nodes, 28, {"x": x, "counts": counts}, {}), verify=False)(x, counts)
    for ours, want in zip(got, (x << counts, x >> counts, ~x), strict=True):
        assert_identical(ours, want)


def test_bit_casts(forge):
    inputs = {f"x{bits}": floats(0, -0.0, 1.5, -np.inf, 1e-7).astype(f"float{bits}") for bits in (16, 32, 64)}
    nodes = ["t16 = BitCast<to=5>(x16)", "t32 = BitCast<to=12>(x32)", "t64 = BitCast<to=7>(x64)"]
    nodes += ["BitCast<to=10>(t16)", "BitCast<to=1>(t32)", "BitCast<to=11>(t64)"]
    got = forge.model(model_of(nodes, 26, inputs, {}), verify=False)(*inputs.values())
    bits = map(np.ndarray.view, inputs.values(), ["int16", "uint32", "int64"])
    for ours, want in zip(got, [*bits, *inputs.values()], strict=True):
        assert_identical(ours, want)


def test_ops_on_constants_give_what_they_give_on_inputs(forge):
    nodes = ["Slice(x, before, before, one, back)", "Slice(x, before, back, , one)", "OneHot(x, depth, pair)"]
    nodes += ["QuantizeLinear(huge, depth)", "Resize(x, scales)", "BatchNormalization<momentum=0.9>(x, v, v, v, v)"]
    weights = {"x": abs(IMAGE), "before": [-99], "one": [1], "back": [-1], "depth": np.float32(3), "pair": floats(0, 1)}
    weights |= {"huge": floats(-np.inf, 1e30, 7), "scales": floats(1, 1, 1.5, 2), "v": floats(1, 2, 3, 4)}
    model = model_of(nodes, 10, {}, weights)
    assert_matches(forge.model(model, verify=False)(), run_onnxruntime(model))


def test_dequantized_weights_are_a_constant(forge):
    weights = {"q": signed_bytes(9, 3), "s": floats(0.5, 2, 4)}
    built = forge.model(model_of(["w = DequantizeLinear(q, s)", "MatMul(x, w)"], 13, {"x": IMAGE}, weights))
    assert [choice.op for choice in built.manifest.kernels] == ["batch_matmul"]
    assert_matches(built(IMAGE), [IMAGE @ (weights["q"] * weights["s"])])


@pytest.mark.parametrize(
    ("node", "index"),
    [
        ("GatherND(x, i)", [0, 4]),
        ("ReverseSequence<batch_axis=0, time_axis=1>(x, i)", [1, 5]),
        ("RoiAlign<sampling_ratio=1>(x, boxes, i)", [0, 2]),
    ],
)
def test_an_index_out_of_range_fails_the_run(forge, node, index):
    built = forge.model(model_of([node], 21, {"x": IMAGE, "i": np.array(index)}, {"boxes": BOXES[:2]}), verify=False)
    with pytest.raises(RuntimeError, match="out of range"):
        built(IMAGE, np.array(index))


@pytest.mark.parametrize(
    ("node", "opset", "complaint"),
    [
        ("AveragePool<kernel_shape=[2,2], dilations=[2,2], strides=[3,3], ceil_mode=1, count_include_pad=1>(x)", 21, "past the padding"),
        ('RoiAlign<mode="max">(x, boxes, images)', 21, "without a sampling_ratio"),
        ('GridSample<padding_mode="wrap">(x, grid)', 21, "use one of zeros, border, reflection"),
        ("QuantizeLinear(x, three)", 21, "3 scales or zero points do not fit axis 1"),
        ("QuantizeLinear<output_dtype=22>(x, three)", 21, "the dtype int4"),
        ("t, a, b, c, d = BatchNormalization(x, four, four, four, four)", 9, "only its first 1 of 5 outputs"),
        ('Einsum<equation="abcd,ce->ae">(x, boxes)', 21, "cannot be built"),
    ],
)  # fmt: skip
def test_refusals(forge, node, opset, complaint):
    weights = {"boxes": BOXES, "images": [0] * 6, "grid": (2, 1, 1, 2), "three": (3,), "four": (4,)}
    with pytest.raises(InputError, match=complaint):
        forge.model(model_of([node], opset, {"x": IMAGE}, weights))
