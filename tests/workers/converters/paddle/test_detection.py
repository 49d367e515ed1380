"""Paddle's detection ops, against loops over single boxes."""

import math
from itertools import product

import numpy as np
import pytest

from opforge.errors import InputError
from tests.support.building import values
from tests.support.formats.paddle_building import Case, in_each_form, op, pdmodel
from tests.support.formats.paddle_references import sigmoid
from tests.support.references import code_one_box


def fractions(*shape, seed=0):
    return values(shape, seed=seed) / 8 + 0.5


def boxes(*shape, seed=0):
    near = fractions(*shape, 2, seed=seed) * 50
    return np.concatenate([near, near + fractions(*shape, 2, seed=seed + 1) * 40 + 10], -1)


def area(box, pixel):
    return 0 if (box[2:] < box[:2]).any() else np.prod(box[2:] - box[:2] + pixel)


def overlap(a, b, pixel):
    shared = area(np.r_[np.maximum(a, b)[:2], np.minimum(a, b)[2:]], pixel)
    return shared / (area(a, pixel) + area(b, pixel) - shared)


def best(scores, threshold, count):
    return [at for at in np.argsort(-scores, kind="stable") if scores[at] > threshold][:count]


def survivors(candidates, order, threshold, pixel):
    kept = []
    for at in order:
        if all(overlap(candidates[at], candidates[other], pixel) <= threshold for other in kept):
            kept.append(at)
    return kept


def box_coder(encodes, axis, normalized, variance):
    by_row, listed = axis == 1 and not encodes, [0.1, 0.2, 0.3, 0.4]
    priors, targets = boxes(2 if by_row else 3), boxes(2, seed=5) if encodes else values((2, 3, 4)) / 4
    scales = {"tensor": fractions(*priors.shape) + 0.1, "attr": [listed] * 3, "none": np.ones((3, 4))}[variance]
    want = np.empty((2, 3, 4))
    for i, j in np.ndindex(2, 3):
        at, target = i if by_row else j, targets[i] if encodes else targets[i, j]
        want[i, j] = code_one_box(priors[at], target, np.array(scales[at]), encodes, not normalized)
    operands = {"PriorBox": priors, "PriorBoxVar": scales if variance == "tensor" else None, "TargetBox": targets}
    attrs = {"code_type": f"{'en' if encodes else 'de'}code_center_size", "box_normalized": normalized, "axis": axis}
    return Case("box_coder", operands, want, "OutputBox", variance=listed * (variance == "attr"), **attrs)


def prior_box(square_second, steps):
    wide, tall, square = (4 * 2**0.5, 4 / 2**0.5), (4 / 2**0.5, 4 * 2**0.5), (6, 6)
    sizes = np.array([(4, 4), square, wide, tall] if square_second else [(4, 4), wide, tall, square])
    want = np.empty((2, 3, 4, 4))
    for row, column in np.ndindex(2, 3):
        centre = (np.array([column, row]) + 0.25) * (steps if all(steps) else (30 / 3, 16 / 2))
        want[row, column] = (np.c_[centre - sizes / 2, centre + sizes / 2] / [30, 16, 30, 16]).clip(0, 1)
    operands, variances = {"Input": values((1, 1, 2, 3)), "Image": values((1, 3, 16, 30))}, [0.1, 0.2, 0.3, 0.4]
    attrs = {"min_sizes": [4.0], "max_sizes": [9.0], "aspect_ratios": [2.0, 0.5], "flip": True, "clip": True}
    attrs |= {"step_w": steps[0], "step_h": steps[1], "offset": 0.25, "min_max_aspect_ratios_order": square_second}
    wanted = [want, np.broadcast_to(variances, want.shape)]
    return Case("prior_box", operands, wanted, "Boxes Variances", variances=variances, **attrs)


def yolo_box(iou_aware):
    x, images, anchors = (
        values((2, 14 + 2 * iou_aware, 2, 3)) / 2,
        np.array([[90, 120], [64, 50]], "int32"),
        [5, 7, 16, 9],
    )
    corners, scores = np.zeros((2, 2, 2, 3, 4)), np.zeros((2, 2, 2, 3, 2))
    for place in np.ndindex(2, 2, 2, 3):
        image, anchor, row, column = place
        entry, size = x[image, 2 * iou_aware + 7 * anchor :, row, column], images[image, ::-1]
        confidence = sigmoid(entry[4])
        if iou_aware:
            confidence = confidence**0.6 * sigmoid(x[image, anchor, row, column]) ** 0.4
        if confidence >= 0.4:
            centre = (sigmoid(entry[:2]) * 1.2 - 0.1 + [column, row]) * size / [3, 2]
            half = np.exp(entry[2:4]) * anchors[2 * anchor :][:2] * size / [3 * 16, 2 * 16] / 2
            corners[place] = np.r_[np.maximum(centre - half, 0), np.minimum(centre + half, size - 1)]
            scores[place] = sigmoid(entry[5:7]) * confidence
    attrs = {"anchors": anchors, "class_num": 2, "conf_thresh": 0.4, "downsample_ratio": 16, "scale_x_y": 1.2}
    attrs |= {"iou_aware": iou_aware, "iou_aware_factor": 0.4}
    want = [corners.reshape(2, -1, 4), scores.reshape(2, -1, 2)]
    return Case("yolo_box", {"X": x, "ImgSize": images}, want, "Boxes Scores", **attrs)


BOXES, SCORES = boxes(2, 24), fractions(2, 3, 24, seed=7)


def detections(rescored, by_label):
    """The rows, indices and counts, from a function that gives one class's (index, score) pairs."""
    rows, indices, counts = [], [], []
    for image in range(2):
        found = [(label, score, at) for label in (0, 2) for at, score in rescored(image, label)]
        found = sorted(found, key=lambda each: -each[1])[:12]
        found = sorted(found, key=lambda each: each[0]) if by_label else found
        rows += [[label, score, *BOXES[image, at]] for label, score, at in found]
        indices += [image * 24 + at for _, _, at in found]
        counts.append(len(found))
    return [np.array(rows, float).reshape(-1, 6), np.array(indices, int).reshape(-1, 1), np.array(counts)]


def multiclass_nms(scores=SCORES, threshold=0.2, normalized=False, **attrs):
    def rescored(image, label):
        order = best(scores[image, label], threshold, 15)
        return [(at, scores[image, label, at]) for at in survivors(BOXES[image], order, 0.3, not normalized)]

    attrs |= {"score_threshold": threshold, "nms_top_k": 15, "keep_top_k": 12, "background_label": 1}
    attrs = {"nms_threshold": 0.3, "normalized": normalized} | attrs
    operands, want = {"BBoxes": BOXES, "Scores": scores, "RoisNum": None}, detections(rescored, by_label=True)
    return Case("multiclass_nms3", operands, want, "Out Index NmsRoisNum", **attrs)


def matrix_nms(use_gaussian):
    def rescored(image, label):
        order, worst = best(SCORES[image, label], 0.2, 15), []
        for rank, at in enumerate(order):
            overlaps = np.array([overlap(BOXES[image, at], BOXES[image, other], 0) for other in order[:rank]])
            earlier = np.array(worst)
            decays = np.exp((earlier**2 - overlaps**2) * 1.5) if use_gaussian else (1 - overlaps) / (1 - earlier)
            worst.append(overlaps.max(initial=0))
            if (score := SCORES[image, label, at] * decays.min(initial=1)) > 0.6:
                yield at, score

    attrs = {"score_threshold": 0.2, "post_threshold": 0.6, "nms_top_k": 15, "keep_top_k": 12, "background_label": 1}
    attrs |= {"use_gaussian": use_gaussian, "gaussian_sigma": 1.5}
    want = detections(rescored, by_label=False)
    return Case("matrix_nms", {"BBoxes": BOXES, "Scores": SCORES}, want, "Out Index RoisNum", **attrs)


def proposals():
    """The second image is too small for any."""
    scores, deltas, anchors = values((2, 2, 3, 4)), values((2, 8, 3, 4), seed=1) / 8, boxes(3, 4, 2)
    own, codes = scores[0].transpose(1, 2, 0).ravel(), deltas[0].transpose(1, 2, 0).reshape(-1, 4)
    pairs = zip(anchors.reshape(-1, 4), codes, strict=True)
    found = np.clip([code_one_box(*pair, np.full(4, 0.5), False, True) for pair in pairs], 0, [69, 59, 69, 59])
    large = [at for at in best(own, -math.inf, 18) if (found[at, 2:] - found[at, :2] + 1).min() >= 15]
    kept = survivors(found, large, 0.4, 1)[:6]
    operands = {"Scores": scores, "BboxDeltas": deltas, "ImShape": np.array([[60, 70], [9, 9]], "float32")}
    return Case(
        "generate_proposals generate_proposals_v2",
        operands | {"Anchors": anchors, "Variances": np.full_like(anchors, 0.5)},
        [np.r_[found[kept], np.zeros((1, 4))], np.r_[own[kept], 0][:, None], np.array([len(kept), 1])],
        "RpnRois RpnRoiProbs RpnRoisNum",
        nms_thresh=0.4,
        min_size=15.0,
        new={"pre_nms_top_n": 18, "post_nms_top_n": 6},
        old={"pre_nms_topN": 18, "post_nms_topN": 6},
    )


def by_level():
    regions, counts = BOXES[0], np.array([10, 14], "int32")
    levels = np.floor(np.log2([area(each, 1) ** 0.5 / 20 for each in regions]) + 3).clip(2, 4)
    members = [levels == level for level in (2, 3, 4)]
    want = [*(regions[each] for each in members), *(np.add.reduceat(each * 1, [0, 10]) for each in members)]
    want.append(levels.argsort(kind="stable").argsort()[:, None])
    attrs = {"min_level": 2, "max_level": 4, "refer_level": 3, "refer_scale": 20, "pixel_offset": True}
    outputs = "MultiFpnRois*3 MultiLevelRoIsNum*3 RestoreIndex"
    return Case("distribute_fpn_proposals", {"FpnRois": regions, "RoisNum": counts}, want, outputs, **attrs)


def roi_align(aligned):
    """The pixels rise evenly, so a bin's mean is the value at its middle."""
    x = np.fromfunction(lambda n, _, row, column: 100 * n + 3 * row + column, (2, 1, 14, 14), dtype="float32")
    regions = BOXES[0, :3] + 8
    left, top, right, bottom = (regions.T / 10 - 0.5 * aligned)[..., None, None]
    middles = 3 * (top + (bottom - top) * [[0.25], [0.75]]) + left + (right - left) * [1 / 6, 1 / 2, 5 / 6]
    operands, want = (
        {"X": x, "ROIs": regions, "RoisNum": np.array([1, 2], "int32")},
        middles + np.reshape([0, 100, 100], (3, 1, 1)),
    )
    attrs = {"pooled_height": 2, "pooled_width": 3, "spatial_scale": 0.1, "sampling_ratio": -1, "aligned": aligned}
    return Case("roi_align", operands, want[:, None], **attrs)


BOTH = (False, True)
CODERS = [box_coder(*mode) for mode in product(BOTH, (0, 1), BOTH, ("tensor", "attr", "none"))]
TIED_SCORES = np.rint(SCORES * 3) / 3
OTHERS = [
    prior_box(False, (0.0, 5.0)),
    prior_box(True, (8.0, 5.0)),
    *(make(flag) for make in (yolo_box, matrix_nms, roi_align) for flag in BOTH),
    multiclass_nms(),
    multiclass_nms(normalized=True),
    multiclass_nms(threshold=2.0),
    Case(
        "nms",
        {"Boxes": BOXES[0]},
        np.array(survivors(BOXES[0], range(24), 0.3, 0)),
        "KeepBoxesIdxs",
        new={"threshold": 0.3},
        old={"iou_threshold": 0.3},
    ),
    proposals(),
    by_level(),
]


@pytest.mark.parametrize(("case", "form"), in_each_form(CODERS + OTHERS))
def test_an_op_matches_its_loop(forge, case, form):
    case.check(forge.mapped(case.files(form), *case.inputs.values()))


@pytest.mark.parametrize("case", CODERS)
def test_box_coder_reaches_openvino_in_every_mode(forge, case):
    case.check(forge.files(case.files("pdmodel"), to="openvino", verify=False)(*case.inputs.values()))


def test_a_native_box_coder_is_our_own_op(forge):
    case = box_coder(False, 1, False, "tensor")
    built = forge.files(case.files("json"))
    case.check(built(*case.inputs.values()))
    assert [choice.op for choice in built.manifest.kernels] == ["paddle.box_coder"]


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_among_equal_scores_the_first_box_wins(forge, to):
    case = multiclass_nms(TIED_SCORES)
    case.check(forge.files(case.files("json"), to=to, verify=False)(*case.inputs.values()))


def test_each_image_has_a_count_however_many_regions_there_are(forge):
    """Two-stage detectors loop over the counts, so their number must be known."""
    attrs = {"score_threshold": 0.2, "nms_top_k": -1, "keep_top_k": -1, "background_label": -1}
    inputs = {"boxes": (-1, 3, 4), "scores": (-1, 3), "counts": np.array([10, 14], "int32")}
    slots = {"BBoxes": "boxes", "Scores": "scores", "RoisNum": "counts"}
    ops = [op("multiclass_nms3", slots, {"NmsRoisNum": "found"}, **attrs)]
    ops.append(op("slice", {"Input": "found"}, "last", axes=[0], starts=[-1], ends=[2]))
    built = forge.files(pdmodel(ops, inputs, "found last"), to="onnx", verify=False)
    assert [list(port.shape) for port in built.manifest.outputs] == [[2], [1]]

    regions, scores = boxes(24, 3), fractions(24, 3, seed=7)
    want = [
        sum(len(survivors(regions[rows, label], best(scores[rows, label], 0.2, 24), 0.3, 0)) for label in range(3))
        for rows in (np.s_[:10], np.s_[10:])
    ]
    assert built(regions, scores, inputs["counts"])[0].tolist() == want


def test_a_threshold_that_adapts_is_refused(forge):
    with pytest.raises(InputError, match="eta below 1"):
        forge.files(multiclass_nms(nms_threshold=0.7, nms_eta=0.9).files("json"), to="onnx")


# What Paddle 2.6 and 3.3 keep of these, best first.
THIN = [[0, 0, 0, 9], [0.25, 0, 0.25, 9], [0, 0, 0, 8], [5, 5, 40, 40], [6, 6, 40, 40]]
FLAT = [[1, 0, 1, 0.5], [1, 0.5, 1, 0.8], [1, 0.9, 1, 1], [0, 0, 1, 1], [0.1, 0, 1, 1]]


def ranked(corners, kept, **attrs):
    corners, scores = np.float32([corners]), np.float32([[[0.9, 0.8, 0.7, 0.6, 0.5]]])
    attrs = {"score_threshold": 0.1, "nms_top_k": -1, "keep_top_k": 4, "background_label": -1} | attrs
    rows = np.c_[np.zeros(5), scores[0, 0], corners[0]][kept]
    return Case("multiclass_nms3 multiclass_nms", {"BBoxes": corners, "Scores": scores}, rows, **attrs)


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
@pytest.mark.parametrize(
    "case", [ranked(THIN, [0, 1, 3], normalized=False), ranked(FLAT, [0, 2, 3])], ids=["thin pixels", "no area"]
)
def test_boxes_overlap_only_where_they_touch(forge, case, to):
    case.check(forge.files(case.files("json"), to=to)(*case.inputs.values()))


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_the_first_version_gives_minus_one_for_nothing(forge, to):
    case = ranked(FLAT, [0, 2, 3])
    built = forge.files(case.files("pdmodel"), to=to)
    case.check(built(*case.inputs.values()))
    assert built(np.float32([FLAT]), np.zeros((1, 1, 5), "float32")).tolist() == [[-1]]


def test_pixel_suppression_is_an_op(forge):
    corners, scores = boxes(3, 40) / 40, fractions(3, 40)
    kept = forge.run("paddle.pixel_nms", corners, scores, attrs={"score_threshold": 0.2, "threshold": 0.4, "limit": 5})
    want = [survivors(corners[row], np.flatnonzero(scores[row] > 0.2), 0.4, 1)[:5] for row in range(3)]
    assert [np.flatnonzero(row).tolist() for row in kept] == want
