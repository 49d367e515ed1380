"""Networks for the tests of GPUs and of the split."""

import numpy as np

from tests.support.building import parse_model, values

# Each node goes to the schedule that its name says, and the two branches meet in one tensor.
SCHEDULES = parse_model(
    """g (float[2,3,19,21] image, float[3,37,300] x, int64[5] picks) => (pooled, weights, normal, running, sum, dots) {
        [planar] a = Conv<pads=[2,1,1,2], strides=[2,1]>(image, first, bias)
        b = Relu(a)
        [shared_terms] c = Conv<pads=[1,1,1,1]>(b, square)
        [window] d = Conv<group=40, pads=[2,2,2,2], dilations=[2,2]>(b, depthwise)
        e = Add(c, b)
        [in_place] f = Concat<axis=1>(e, d)
        [window_2] pooled = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(f)
        t = Transpose<perm=[0,2,1]>(x)
        [batched] scores = MatMul(x, t)
        scaled = Mul(scores, small)
        [rows] weights = Softmax(scaled)
        [rows_2] normal = LayerNormalization(x, gains, gains)
        [checked] picked = Gather<axis=1>(x, picks)
        [scan] running = CumSum<reverse=1>(picked, one)
        [two_passes] sum = ReduceL1(x)
        [lanes_across] dots = MatMul(gains, t)
    }""",
    first=(40, 3, 4, 4),
    bias=(40,),
    square=(40, 40, 3, 3),
    depthwise=(40, 1, 3, 3),
    gains=(300,),
    small=np.float32(0.002),
    one=1,
)
SCHEDULE_INPUTS = values((2, 3, 19, 21)), values((3, 37, 300)), np.array([36, 0, -1, 7, 7])

# The device works before and after the suppression, and keeps `features` in between.
DETECTOR = parse_model(
    """g (float[1,3,32,32] image) => (kept, mask) {
        [stem] a = Conv<pads=[1,1,1,1], strides=[2,2]>(image, stem) features = Relu(a)
        [box_head] b = Conv<pads=[1,1,1,1]>(features, box_head)
        c = Reshape(b, by_corner) boxes = Transpose<perm=[0,2,1]>(c)
        [score_head] d = Conv<pads=[1,1,1,1]>(features, score_head) e = Sigmoid(d) scores = Reshape(e, by_class)
        [nms] kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        [top] best, _ = TopK(scores, one)
        gate = Reshape(best, scalar) gated = Mul(features, gate)
        [mask_head] mask = Conv<pads=[1,1,1,1]>(gated, mask_head)
    }""",
    stem=(16, 3, 3, 3),
    box_head=(4, 16, 3, 3),
    score_head=values((1, 16, 3, 3)) / 100,
    mask_head=(16, 16, 3, 3),
    by_corner=[1, 4, 256],
    by_class=[1, 1, 256],
    most=[20],
    overlap=np.float32([0.3]),
    least=np.float32([0.4]),
    one=[1],
    scalar=[1],
)
IMAGE = values((1, 3, 32, 32))
