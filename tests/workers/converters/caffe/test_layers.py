"""Each Caffe layer against its definition."""

# A case to a line.
# ruff: noqa: E501

import inspect
import math
from functools import partial

import numpy as np
import pytest

from opforge.errors import InputError
from ops.plugins import load_registry
from tests.support.building import values
from tests.support.formats import caffe_references as caffe
from tests.support.formats.caffe_building import Row, check_rows, files, input_layer, layer, net_of, shape_text


def small(*shape, seed=1):
    return values(shape, seed=seed) / 4


def floats(numbers):
    return np.array(numbers, "float32")


X, Y, Z = (values((2, 4, 7, 6), seed=seed) for seed in range(3))
MATRIX, VOLUME, POSITIVE, TIED = values((3, 4)), values((1, 2, 4, 5, 4)), abs(X) + 0.5, np.rint(X / 3)
STEPS, FLAGS = small(4, 2, 3), floats([[0, 1], [1, 1], [0, 1], [1, 0]])
STATE, CELL = small(1, 2, 5, seed=2), small(1, 2, 5, seed=3)
GATES = (small(20, 3), small(20), small(20, 5, seed=2))
BOXES = caffe.priors((3, 3), (12, 12), (4, 4), 0.5, [(5, 5), (8, 6)], [0.1, 0.1, 0.2, 0.2]).astype("float32")
SSD = [small(2, 72), abs(small(2, 54, seed=5)), BOXES]


def planes(vector):
    return vector.reshape(-1, 1, 1)


def conv(text, bottoms, want, *blobs, kind="Convolution"):
    return Row(kind, f"convolution_param {{ {text} }}", bottoms, want, [small(*shape) for shape in blobs])


def pooling(text, method, *window, x=X, **rounding):
    return Row("Pooling", f"pooling_param {{ {text} }}", [x], lambda x: caffe.pool(x, method, *window, **rounding))


def detection(text, bottoms=SSD, **options):
    text = f"detection_output_param {{ num_classes: 3 {text} }}"
    return Row("DetectionOutput", text, bottoms, partial(caffe.detections, **options))


# fmt: off
ELEMENTWISE = [
    Row("AbsVal", "", [X], abs),
    Row("BNLL", "", [X * 30], lambda x: np.logaddexp(x, 0)),
    Row("Sigmoid", "sigmoid_param { engine: CAFFE }", [X], caffe.sigmoid),
    Row("TanH", "", [X], np.tanh),
    Row("ReLU", "", [X], lambda x: x.clip(0)),
    Row("ReLU", "relu_param { negative_slope: 1.5f }", [X], lambda x: np.where(x > 0, x, 1.5 * x)),
    Row("ReLU6", "", [X * 3], lambda x: x.clip(0, 6)),
    Row("PReLU", "", [X], lambda x, a: np.where(x > 0, x, planes(a) * x), [small(4)]),
    Row("PReLU", "prelu_param { channel_shared: 1 }", [MATRIX], lambda x, a: np.where(x > 0, x, a * x), [small()]),
    Row("ELU", "elu_param { alpha: .6 }", [X], lambda x: np.where(x > 0, x, 0.6 * np.expm1(x))),
    Row("Swish", "swish_param { beta: 2 }", [X], lambda x: x * caffe.sigmoid(2 * x)),
    Row("Clip", "clip_param { min: -inf max: 2 }", [X], lambda x: x.clip(None, 2)),
    Row("Threshold", "threshold_param { threshold: 1 }", [np.rint(X)], lambda x: x > 1),
    Row("Dropout", "dropout_param { dropout_ratio: 0.3 }", [X], lambda x: x),
    Row("Dropout", "dropout_param { dropout_ratio: 0.3 scale_train: false }", [X], lambda x: 0.7 * x),
    Row("Exp", "exp_param { base: 2 scale: -0.5 shift: 1 }", [X], lambda x: 2 ** (1 - x / 2)),
    Row("custom_Exp", "custom_exp_param {}", [X], np.exp),
    Row("Log", "log_param { base: 10 scale: 2 shift: 9 }", [X], lambda x: np.log10(9 + 2 * x)),
    Row("custom_Log", "", [POSITIVE], np.log),
    Row("Power", "power_param { power: 3 scale: 2 shift: -1 }", [X], lambda x: (2 * x - 1) ** 3),
    Row("custom_Power", "custom_power_param { scale: -1 }", [X], np.negative),
    Row("Eltwise", "eltwise_param { coeff: [1, -2, 0.5] }", [X, Y, Z], lambda x, y, z: x - 2 * y + z / 2),
    Row("Eltwise", "eltwise_param { operation: 0 stable_prod_grad: false }", [X, Y], np.multiply),
    Row("Eltwise", "eltwise_param { operation: MAX }", [X, Y, Z], lambda *x: np.max(x, 0)),
    Row("Axpy", "", [small(2, 4, 1, 1), X, Y], lambda a, x, y: a * x + y),
    Row("Scale", "scale_param { bias_term: true }", [X], lambda x, a, b: x * planes(a) + planes(b), [small(4), small(4, seed=2)]),
    Row("Scale", "scale_param { axis: -2 num_axes: -1 }", [X], np.multiply, [small(7, 6)]),
    Row("Scale", "scale_param { num_axes: 0 }", [X], np.multiply, [small()]),
    Row("Scale", "scale_param { axis: 0 bias_term: true }", [X, small(2, 4)], lambda x, a, b: x * a[..., None, None] + b[..., None, None], [small(2, 4, seed=2)]),
    Row("Bias", "bias_param { axis: 2 }", [X], lambda x, b: x + b[:, None], [small(7)]),
    Row("Bias", "", [X, small(4, 7)], lambda x, b: x + b[..., None]),
]
LINEAR = [
    conv("num_output: 6 kernel_size: 3 stride: 2 pad: 1 group: 2", [X], partial(caffe.convolve, stride=(2, 2), pad=(1, 1), group=2), (6, 2, 3, 3), (6,)),
    conv("num_output: 3 kernel_h: 1 kernel_w: 3 pad_w: 2 stride_h: 2 stride_w: 1 dilation: 2 bias_term: false", [X], partial(caffe.convolve, stride=(2, 1), pad=(0, 2), dilation=(2, 2)), (3, 4, 1, 3)),
    conv("num_output: 3 kernel_size: [2, 3, 1] stride: [1, 2, 3] pad: 1", [VOLUME], partial(caffe.convolve, stride=(1, 2, 3), pad=[1] * 3, dilation=[1] * 3), (3, 2, 2, 3, 1), (3,)),
    conv("num_output: 3 kernel_size: 2 axis: -2", [X], lambda x, w, b: caffe.convolve(x.reshape(8, 7, 6), w, b, stride=[1], pad=[0], dilation=[1]).reshape(2, 4, 3, 5), (3, 7, 2), (3,)),
    conv("num_output: 2 kernel_size: 1 force_nd_im2col: true", [X, Y], lambda x, y, w, b: [caffe.convolve(x, w, b), caffe.convolve(y, w, b)], (2, 4, 1, 1), (2,)),
    conv("num_output: 3 kernel_size: 4 stride: 2 pad: 1", [X], partial(caffe.deconvolve, stride=2, pad=1), (4, 3, 4, 4), (3,), kind="Deconvolution"),
    conv("num_output: 6 kernel_size: 2 dilation: 2 group: 2 bias_term: false", [X], partial(caffe.deconvolve, stride=1, pad=0, dilation=2, group=2), (4, 3, 2, 2), kind="Deconvolution"),
    conv("num_output: 4 kernel_size: 3", [X], partial(caffe.convolve, group=4), (4, 1, 3, 3), (4,), kind="ConvolutionDepthwise"),
    conv("num_output: 4 kernel_size: 3 group: 4", [X], partial(caffe.convolve, group=4), (4, 1, 3, 3), (4,), kind="DepthwiseConvolution"),
    conv("kernel_size: [2, 3] stride: 2 pad: 1", [X], lambda x: np.stack([v for _, v in caffe.taps(x, (2, 3), (2, 2), (1, 1), (1, 1))], 2).reshape(2, 24, 4, 3), kind="Im2col"),
    Row("InnerProduct", "inner_product_param { num_output: 5 axis: 2 }", [X], lambda x, w, b: x.reshape(2, 4, 42) @ w.T + b, [small(5, 42), small(5)]),
    Row("InnerProduct", "inner_product_param { num_output: 4 transpose: true bias_term: false }", [MATRIX], np.matmul, [small(4, 4)]),
    Row("InnerProduct", "inner_product_param { num_output: 2 axis: 0 }", [MATRIX], lambda x, w, b: w @ x.ravel() + b, [small(2, 12), small(2)]),
    Row("Embed", "embed_param { num_output: 3 input_dim: 5 }", [floats([[4, 0], [2, 2]])], lambda x, w, b: w[x.astype(int)] + b, [small(5, 3), small(3)]),
    Row("LSTM", "recurrent_param { num_output: 5 }", [STEPS, FLAGS], lambda *all: caffe.lstm(*all)[0], GATES),
    Row("LSTM", "recurrent_param { num_output: 5 expose_hidden: true }", [STEPS, FLAGS, STATE, CELL], lambda x, f, h, c, *w: caffe.lstm(x, f, *w, h[0], c[0]), GATES),
    Row("LSTM", "recurrent_param { num_output: 5 debug_info: false }", [STEPS, FLAGS, small(2, 6)], lambda x, f, s, w, b, v, u: caffe.lstm(x, f, w, b + s @ v.T, u)[0], [*GATES[:2], small(20, 6), GATES[2]]),
    Row("RNN", "recurrent_param { num_output: 5 expose_hidden: true }", [STEPS, FLAGS, STATE], caffe.rnn, [small(5, 3), small(5), small(5, 5), small(5, 5, seed=2), small(5, seed=3)]),
]
POOLS = [
    pooling("kernel_size: 3 stride: 2", "MAX", (3, 3), (2, 2)),
    pooling("kernel_size: 2 stride: 2 pad: 1", "MAX", (2, 2), (2, 2), (1, 1)),
    pooling("kernel_size: 1 stride: 2", "MAX", (1, 1), (2, 2)),
    pooling("kernel_size: 7 stride: 2", "MAX", (7, 7), (2, 2)),
    pooling("kernel_size: 3 stride: 2 round_mode: FLOOR", "MAX", (3, 3), (2, 2), rounding=math.floor),
    pooling("kernel_size: 3 stride: 2 ceil_mode: false pool: AVE", "AVE", (3, 3), (2, 2), rounding=math.floor),
    pooling("pool: AVE kernel_size: 3 stride: 2", "AVE", (3, 3), (2, 2)),
    pooling("pool: AVE kernel_size: 3 stride: 2 pad: 1", "AVE", (3, 3), (2, 2), (1, 1)),
    pooling("pool: 1 kernel_h: 4 kernel_w: 3 stride_h: 3 stride_w: 2 pad_h: 2 pad_w: 0", "AVE", (4, 3), (3, 2), (2, 0)),
    pooling("global_pooling: true", "MAX", (7, 6), (1, 1)),
    pooling("global_pooling: true pool: AVE", "AVE", (7, 6), (1, 1)),
    Row("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }", [POSITIVE], lambda x: caffe.pool(x * x, "AVE", (2, 2), (1, 1)) / caffe.pool(x, "AVE", (2, 2), (1, 1))),
    Row("SPP", "spp_param { pyramid_height: 3 }", [X], lambda x: caffe.pyramid(x, "MAX", 3)),
    Row("SPP", "spp_param { pyramid_height: 2 pool: AVE }", [X], lambda x: caffe.pyramid(x, "AVE", 2)),
    Row("SPP", "spp_param { pyramid_height: 1 }", [X], lambda x: x.max((2, 3), keepdims=True)),
    Row("Pooling", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }", [X], lambda x: [caffe.pool(x, method, (3, 3), (2, 2), (1, 1)) for method in ("MAX", "MASK")]),
]
STATISTICS = [
    Row("Softmax", "", [X], lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    Row("Softmax", "softmax_param { axis: -2 }", [X], lambda x: np.exp(x) / np.exp(x).sum(2, keepdims=True)),
    Row("BatchNorm", "batch_norm_param { eps: 0.1 }", [X], lambda x, m, v, n: (x - planes(m / n)) / np.sqrt(planes(v / n) + 0.1), [small(4), abs(small(4)), floats([3])]),
    Row("BatchNorm", "batch_norm_param { eps: 0.25 }", [MATRIX], lambda x, *_: 2 * x, [small(4), abs(small(4)), floats([0])]),
    Row("BatchNorm", "", [small(5)], lambda x, *_: (x - 1) / 2, [floats([2]), floats([8]), floats([2])]),
    Row("BatchNorm", "batch_norm_param { use_global_stats: false }", [X], lambda x, *_: caffe.normalised(x, (0, 2, 3), 1e-5), [small(4), small(4), small(1)]),
    Row("BatchNorm", "phase: TRAIN", [MATRIX], lambda x, *_: caffe.normalised(x, 0, 1e-5), [small(4), small(4), small(1)]),
    Row("MVN", "mvn_param { eps: 0.5 }", [X], lambda x: caffe.normalised(x, (2, 3), 0, 0.5)),
    Row("MVN", "mvn_param { across_channels: true normalize_variance: false }", [MATRIX], lambda x: x - x.mean(1, keepdims=True)),
    Row("LRN", "lrn_param { local_size: 3 alpha: 0.3 beta: 0.6 k: 2 }", [X], lambda x: caffe.across_channels(x, 3, 0.3, 0.6, 2)),
    Row("LRN", "lrn_param { norm_region: WITHIN_CHANNEL k: 9 }", [X], lambda x: x / (1 + caffe.pool(x * x, "AVE", (5, 5), (1, 1), (2, 2))) ** 0.75),
    Row("Normalize", "", [X], lambda x, a: a * x / np.sqrt((x * x).sum((1, 2, 3), keepdims=True)), [floats(20)]),
    Row("Normalize", "norm_param { across_spatial: false channel_shared: false eps: 2 }", [X], lambda x, a: planes(a) * x / np.sqrt((x * x).sum(1, keepdims=True) + 2), [small(4)]),
    Row("Reduction", "", [X], np.sum),
    Row("Reduction", "reduction_param { operation: ASUM axis: 1 coeff: -2 }", [X], lambda x: -2 * abs(x).sum((1, 2, 3))),
    Row("Reduction", "reduction_param { operation: 3 axis: -1 }", [X], lambda x: (x * x).sum(3)),
    Row("custom_Reduction", "custom_reduction_param { operation: MEAN axis: 2 }", [X], lambda x: x.mean((2, 3))),
    Row("ArgMax", "argmax_param { axis: 1 }", [TIED], lambda x: caffe.best(x, 1, 1)),
    Row("ArgMax", "argmax_param { axis: -1 top_k: 2 out_max_val: true }", [X], lambda x: np.sort(x)[..., :-3:-1]),
    Row("ArgMax", "argmax_param { top_k: 3 }", [TIED], lambda x: caffe.best(x.reshape(2, -1), 1, 3).reshape(2, 1, 3, 1)),
    Row("ArgMax", "argmax_param { out_max_val: true }", [MATRIX], lambda x: np.stack([x.argmax(1), x.max(1)], 1)[..., None]),
]
MOVES = [
    Row("Split", "", [X], lambda x: [x, x]),
    Row("Concat", "", [X, Y], lambda *x: np.concatenate(x, 1)),
    Row("custom_Concat", "custom_concat_param { concat_dim: 0 }", [X, Y], lambda *x: np.concatenate(x)),
    Row("Slice", "slice_param { axis: -2 slice_point: 1 slice_point: 5 }", [X], lambda x: np.split(x, [1, 5], 2)),
    Row("Slice", "slice_param { slice_dim: 3 }", [X], lambda x: np.split(x, 3, 3)),
    Row("Reshape", f"reshape_param {{ {shape_text([0, -1, 0, 2])} }}", [X], lambda x: x.reshape(2, 12, 7, 2)),
    Row("Reshape", f"reshape_param {{ {shape_text([2, -1])} axis: 1 num_axes: 1 }}", [X], lambda x: x.reshape(2, 2, 2, 7, 6)),
    Row("Reshape", f"reshape_param {{ {shape_text([1])} axis: -1 }}", [X], lambda x: x[..., None]),
    Row("Flatten", "", [X], lambda x: x.reshape(2, -1)),
    Row("Flatten", "flatten_param { axis: 0 end_axis: -2 }", [X], lambda x: x.reshape(-1, 6)),
    Row("Permute", "permute_param { order: 3 order: 1 }", [X], lambda x: x.transpose(3, 1, 0, 2)),
    Row("Crop", "crop_param { offset: 2 }", [X, small(1, 1, 4, 3)], lambda x, _: x[..., 2:6, 2:5]),
    Row("Crop", "crop_param { axis: 1 offset: [1, 0, 3] }", [X, small(1, 2, 4, 3)], lambda x, _: x[:, 1:3, :4, 3:]),
    Row("Tile", "tile_param { tiles: 2 }", [X], lambda x: np.concatenate([x, x], 1)),
    Row("custom_Tile", "custom_tile_param { axis: -1 tiles: 3 }", [X], lambda x: np.tile(x, 3)),
    Row("ShuffleChannel", "shuffle_channel_param { group: 2 }", [small(1, 6, 2, 2)], lambda x: x[:, [0, 3, 1, 4, 2, 5]]),
    Row("BatchReindex", "", [MATRIX, floats([2, 0, 2, 1])], lambda x, _: x[[2, 0, 2, 1]]),
    Row("Filter", "", [MATRIX, small(3, 2), floats([[1], [0], [2]])], lambda x, y, _: [x[::2], y[::2]]),
    Row("Parameter", f"parameter_param {{ {shape_text([2, 3])} }}", [], lambda w: w, [small(2, 3)]),
    Row("DummyData", f"dummy_data_param {{ {shape_text([2])} data_filler {{ value: 3 }} data_filler {{}} }}", [], lambda: [np.full(2, 3), np.zeros(2)]),
    Row("DummyData", "dummy_data_param { num: 1 channels: 2 height: 3 width: 4 }", [], lambda: np.zeros((1, 2, 3, 4))),
    Row("Upsample", "upsample_param { scale: 3 }", [X], lambda x: x.repeat(3, 2).repeat(3, 3)),
    Row("custom_Upsample", 'custom_upsample_param { scale: 3 data_format: "channels_last" }', [X], lambda x: x.repeat(3, 1).repeat(3, 2)),
    Row("custom_Upsample", 'custom_upsample_param { scale: 2 data_format: "channels_first" }', [X], lambda x: x.repeat(2, 2).repeat(2, 3)),
    Row("custom_Upsample", "", [X], lambda x: x),
    Row("Interp", "interp_param { zoom_factor: 3 }", [X], lambda x: caffe.bilinear(x, 19, 16)),
    Row("Interp", "interp_param { shrink_factor: 2 pad_beg: -1 pad_end: -1 }", [X], lambda x: caffe.bilinear(x[..., 1:-1, 1:-1], 3, 2)),
    Row("Interp", "interp_param { height: 1 width: 9 }", [X], lambda x: caffe.bilinear(x, 1, 9)),
    Row("Interp", "", [X, small(1, 1, 10, 4)], lambda x, _: caffe.bilinear(x, 10, 4)),
    Row("SpatialTransformer", "st_param { output_H: 5 output_W: 8 }", [X, small(2, 6)], lambda x, t: caffe.transformed(x, t, 5, 8)),
    Row("SpatialTransformer", "", [X[:1], floats([[1, 0, 0, 0, 1, 0]])], lambda x, t: caffe.transformed(x, t, 7, 6)),
]
DETECTIONS = [
    Row("PriorBox", "prior_box_param { min_size: 4.8 max_size: 9.5 aspect_ratio: [4, 1, 0.25] }", [small(1, 1, 2, 3), small(1, 1, 10, 12)], lambda *_: caffe.priors((2, 3), (10, 12), (5, 4), 0.5, [(4, 4), (6, 6), (2, 8), (8, 2)], 0.1)),
    Row("PriorBox", "prior_box_param { min_size: [2, 6] aspect_ratio: 4 flip: false clip: true img_h: 8 img_w: 9 step_h: 3 step_w: 2 offset: 0.25 variance: [0.1, 0.2, 0.3, 0.4] }", [small(1, 1, 2, 3), X], lambda *_: caffe.priors((2, 3), (8, 9), (3, 2), 0.25, [(2, 2), (1, 4), (6, 6), (3, 12)], [0.1, 0.2, 0.3, 0.4]).clip(0, 1)),
    Row("PriorBox", "prior_box_param { min_size: 3 img_size: 20 step: 7 variance: 0.5 }", [small(1, 1, 2, 3), X], lambda *_: caffe.priors((2, 3), (20, 20), (7, 7), 0.5, [(3, 3)], 0.5)),
    detection("code_type: CENTER_SIZE nms_param { nms_threshold: 0.2 top_k: 9 } keep_top_k: 7 confidence_threshold: 0.3 visualize: false", code="CENTER_SIZE", iou=0.2, top_k=9, keep_top_k=7, least=0.3),
    detection("confidence_threshold: 2", least=2),
    detection("confidence_threshold: 0.5", [SSD[0], SSD[1] * floats([[0], [1]]), BOXES], least=0.5),
    detection("variance_encoded_in_target: true", encoded=True),
    detection("code_type: CORNER_SIZE share_location: false background_label_id: -1 clip: true", [small(2, 216), *SSD[1:]], code="CORNER_SIZE", background=-1, bounds=(0, 1)),
]
REGIONS = [
    Row("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }", [X, floats([[1, 1, 3, 10, 12], [0, 4, 4, 30, 5]])], lambda x, r: caffe.roi_pool(x, r, 2, 3, 0.5)),
]
REFUSED = [
    ("ReLU", "relu_param { cap: 6 }", 'the attribute "cap" is not supported'),
    ("ReLU", "quantization_param { bits: 8 }", 'the attribute "quantization_param"'),
    ("Softmax", "concat_param { axis: 2 }", 'the attribute "concat_param"'),
    ("Convolution", "convolution_param { num_output: 1 kernel_size: 1 hole: 2 }", 'the attribute "hole"'),
    ("Reshape", "reshape_param { shape { size: 1 } }", 'the attribute "size"'),
    ("ReLU6", "relu6_param { negative_slope: 0.1 }", "negative_slope"),
    ("Eltwise", "eltwise_param { operation: MIN }", '"operation" cannot be MIN'),
    ("Scale", "scale_param { bias_term: false bias_term: false }", '"bias_term" cannot be'),
    ("Softmax", "softmax_param { axis: 1.5 }", '"axis" cannot be 1.5'),
    ("Softmax", "softmax_param { axis: 4 }", "has no axis 4"),
    ("Crop", "", "with 1 bottom is not supported"),
    ("Upsample", "", '"scale" is missing'),
    ("custom_Upsample", 'custom_upsample_param { data_format: "NHWC" }', '"data_format" cannot be NHWC'),
    ("Convolution", "convolution_param { num_output: 1 kernel_h: 3 }", '"kernel_h" and "kernel_w" go together'),
    ("Convolution", "convolution_param { num_output: 1 kernel_size: [1, 1, 1] }", "once for each of its 2"),
    ("Convolution", "convolution_param { num_output: 3 kernel_size: 1 group: 3 }", "do not make 3 groups"),
    ("Im2col", "convolution_param { kernel_size: 7 stride: 2 }", "too small for the kernel"),
    ("InnerProduct", "inner_product_param { num_output: 4000000000 }", "more than Caffe holds"),
    ("Im2col", "convolution_param { kernel_size: 9999 }", "use smaller shapes"),
    ("Pooling", "pooling_param { kernel_size: 9 }", "too small for the kernel"),
    ("Pooling", "pooling_param { pool: AVE kernel_size: 1 stride: 2 }", "0 / 0"),
    ("Dropout", "phase: TRAIN", "at random"),
    ("Slice", "slice_param { slice_point: 2 }", "cannot be sliced at [2] into 1 tops"),
    ("Reshape", f"reshape_param {{ {shape_text([5, 5])} }}", "cannot become [5, 5]"),
    ("Exp", "exp_param { base: 0 }", "neither positive nor -1"),
    ("Interp", "interp_param { zoom_factor: 2 height: 3 width: 3 }", "must come from one of"),
]
# fmt: on
ROWS = ELEMENTWISE + LINEAR + POOLS + STATISTICS + MOVES + DETECTIONS + REGIONS


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_layer(forge, row):
    check_rows(forge, [row])


def test_every_layer_type_has_a_row():
    mapped = {kind for name, kind in load_registry().mappings if name == "caffe"}
    assert mapped - {row.kind for row in ROWS} == {"Input", "Silence"}


def test_a_te_layer_takes_every_attr_of_its_op():
    registry = load_registry()
    layers = [kind for name, kind in registry.mappings if name == "caffe" and kind.startswith("custom_")]
    assert len(layers) == 7
    for kind in layers:
        op = registry.definitions[f"caffe.{kind.removeprefix('custom_').lower()}"]
        assert keywords(op.compute) <= keywords(registry.mappings["caffe", kind].function), kind


def keywords(function):
    return {each.name for each in inspect.signature(function).parameters.values() if each.kind == each.KEYWORD_ONLY}


def test_layers_in_openvino(forge):
    check_rows(forge, ROWS, "openvino")


def test_layers_that_are_our_own_ops_in_a_library(forge):
    kinds = ("Exp", "Log", "Power", "custom_Reduction", "Tile", "Upsample", "custom_Upsample", "SpatialTransformer")
    check_rows(forge, [next(row for row in ROWS if row.kind == kind) for kind in kinds], "native")


def test_detections_in_a_library(forge):
    check_rows(forge, [next(row for row in ROWS if row.kind == "DetectionOutput")], "native")


@pytest.mark.parametrize("row", [LINEAR[3], LINEAR[10], POOLS[7], MOVES[6], DETECTIONS[3], DETECTIONS[4]], ids=str)
def test_an_open_batch_stays_open(forge, row):
    sent, _ = net_of([row])
    sent["net.prototxt"] = sent["net.prototxt"].replace(
        b"input_param { shape { dim: 2", b"input_param { shape { dim: -1"
    )
    built = forge.files(sent, to="onnx", verify=False)
    assert built.manifest.inputs[0].shape[0] != 2
    np.testing.assert_allclose(built(*row.bottoms), row.tops()[0], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("kind", "text", "reason"), REFUSED)
def test_refused_layer(forge, kind, text, reason):
    with pytest.raises(InputError) as caught:
        forge.files(files(input_layer("x", X.shape) + layer("odd", kind, "x", "y", text)), to="onnx")
    (node,) = caught.value.details["nodes"]
    assert (node["name"], node["type"]) == ("odd", kind)
    assert reason in node["reason"]
