"""Non-maximum suppression, and the code that detectors end with."""

import numpy as np
import pytest

from tests.support.formats.tensorflow_files import Case, assert_outputs, const, frozen, node, nodes, placeholder
from tests.support.formats.tensorflow_references import padded, suppress, suppress_by_class

RANDOM = np.random.default_rng(0)
CENTRES, SIDES = RANDOM.random((2, 12, 3, 2), "float32"), RANDOM.uniform(0.1, 0.4, (2, 12, 3, 2)).astype("float32")
ALL_BOXES, ALL_SCORES = np.concatenate([CENTRES - SIDES, CENTRES + SIDES], -1), RANDOM.random((2, 12, 3), "float32")
BOXES, SCORES = ALL_BOXES[0, :, 0], ALL_SCORES[0, :, 0]
KEPT, SOFT = suppress(BOXES, SCORES, 10, 0.2, 0.3), suppress(BOXES, SCORES, 10, 1, 0.3, 0.4)
# The second box overlaps the first by exactly a half.
NESTED = np.float32([[0, 0, 2, 2], [0, 0, 1, 2], [5, 5, 6, 6]])
SHARED = suppress_by_class(ALL_BOXES[:, :, :1], ALL_SCORES, 3, 7, 0.2, 0.4)


def nms(version, want, *operands, **attrs):
    return Case(f"NonMaxSuppression{version}", want, *operands, fed=2, **attrs)


def combined(want, *operands, **attrs):
    return Case("CombinedNonMaxSuppression", want, *operands, fed=2, **attrs)


CASES = {
    "threshold as an attribute": nms("", suppress(BOXES, SCORES, 3, 0.2)[0], BOXES, SCORES, 3, iou_threshold=0.2),
    "negative scores": nms("V2", suppress(BOXES, SCORES, 20, 0.2)[0], BOXES, SCORES - 1, 20, 0.2),
    "other corners": nms("V3", KEPT[0], BOXES[:, [2, 1, 0, 3]], SCORES, 10, 0.2, 0.3),
    "at the thresholds": nms("V3", np.int32([0, 1]), NESTED, [0.9, 0.9, 0.5], 3, 0.5, 0.5),
    "none found": nms("V3", np.int32([]), BOXES, SCORES, 10, 0.2, 2.0),
    "padded": nms("V4", [padded(KEPT[0], 10), len(KEPT[0])], BOXES, SCORES, 10, 0.2, 0.3, pad_to_max_output_size=True),
    "with scores": nms("V5", [*KEPT, len(KEPT[0])], BOXES, SCORES, 10, 0.2, 0.3, 0.0),
    "soft": nms("V5", [*SOFT, len(SOFT[0])], BOXES, SCORES, 10, 0.2, 0.3, 0.4),
    "shared boxes": combined([SHARED[0].clip(0, 1), *SHARED[1:]], ALL_BOXES[:, :, :1], ALL_SCORES, 3, 7, 0.2, 0.4),
    "boxes by class": combined(
        suppress_by_class(ALL_BOXES, ALL_SCORES, 3, 9, 0.2, 0.8),
        *(ALL_BOXES, ALL_SCORES, 3, 20, 0.2, 0.8),
        pad_per_class=True,
        clip_boxes=False,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_suppression(forge, name):
    CASES[name].check(forge, to="onnx", verify=False)


@pytest.mark.parametrize("name", ["at the thresholds", "shared boxes"])
def test_suppression_in_openvino(forge, name):
    CASES[name].check(forge, to="openvino")


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_detections_are_padded_or_clipped_by_a_branch(forge, to):
    """As in the Object Detection API. Either side would fail on the data that the other is for."""
    constants = {"limit": 10, "overlap": 0.2, "least": 0.3, "zero": 0, "one": 1, "three": 3, "fill": 0.0}
    constants |= {"start": [1], "rest": [-1]}
    members = [
        placeholder("boxes", BOXES.shape),
        placeholder("scores", SCORES.shape),
        *(const(*each) for each in constants.items()),
        *nodes("""kept NonMaxSuppressionV3 boxes scores limit overlap least; found GatherV2 scores kept zero;
            count Size found; is_long Greater count three; side Switch found is_long;
            first Range zero three one; clipped GatherV2 side:1 first zero;
            shape Shape side; inner Slice shape start rest; size Size side; missing Sub three size; rows Pack missing;
            sizes ConcatV2 rows inner zero; zeros Fill sizes fill; filled ConcatV2 side zeros zero"""),
        node("y Merge filled clipped"),
    ]
    built = forge.files(frozen(*members), to=to)
    for scores in (SCORES, SCORES * 0.35, SCORES * 0):
        assert_outputs(built(BOXES, scores), [padded(suppress(BOXES, scores, 10, 0.2, 0.3)[1], 3)])
