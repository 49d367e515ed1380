"""Each step and entry, against values worked out by hand, by NumPy or by Pillow."""

import cv2
import numpy as np
import pytest
from PIL import Image

from opforge.errors import InputError
from opforge.steps import Sample
from tests.workers.pipelines.loading import COLOUR_FILES, load, model_bytes, noise, on_disk, plain, record_of
from workers.pipelines.builtin import registry
from workers.pipelines.paths import Paths
from workers.pipelines.settings import bound

IMAGE = noise(50, 80)
CHW = IMAGE.transpose(2, 0, 1)
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMAL = (IMAGE / 255 - MEAN) / STD
CLS, DET, SEG, TEXT = "ClassificationOp", "DetectionOp", "SegmentationOp", "OcrDbDetOp"


def bilinear(width, height):
    """Between the middles of pixels, as OpenCV defines it."""
    image = IMAGE.astype(float)
    for axis, size in enumerate((height, width)):
        places = (np.arange(size) + 0.5) * image.shape[axis] / size - 0.5
        image = np.apply_along_axis(lambda line, at=places: np.interp(at, range(len(line)), line), axis, image)
    return image


def prepared(step, entries, image=IMAGE):
    sample = Sample(image, image)
    for name, settings in entries.items():
        sample.image = bound(registry.transforms_for(step, "PreProcess")[name].function, settings, Paths({}))(sample)
    return sample


@pytest.fixture
def finish(tmp_path):
    def call(name, *outputs, file=b"", original=IMAGE, **settings):
        paths = Paths(on_disk({"file.txt": file, "file.json": file, "arabic.txt": file}, tmp_path)[1])
        function = bound(registry.transforms[name, ""].function, settings, paths)
        return function([np.asarray(each) for each in outputs], Sample(original, original))

    return call


def step(name, *inputs, **settings):
    return bound(registry.steps[name].function, settings, Paths({}))(*inputs)


RESIZES = [
    (CLS, "ResizeImage", {"resize_short": 32}, 51, 32),
    (CLS, "ResizeImage", {"size": [30, 20], "interpolation": "Bilinear"}, 30, 20),
    (DET, "Resize", {"target_size": [30, 20], "keep_ratio": False}, 20, 30),
    (DET, "Resize", {"target_size": [200, 100]}, 160, 100),
    (DET, "Resize", {"target_size": 40}, 40, 25),
    (SEG, "Resize", {"target_size": [30, 20]}, 30, 20),
    (SEG, "Resize", {"target_size": [100, 40], "keep_ratio": True, "size_divisor": 16}, 64, 48),
    (SEG, "ResizeByShort", {"resize_short": 60, "size_divisor": 32}, 96, 64),
    (TEXT, "DetResizeForTest", {"limit_side_len": 960, "limit_type": "max"}, 64, 64),
    (TEXT, "DetResizeForTest", {"limit_side_len": 40, "limit_type": "max"}, 32, 32),
    (TEXT, "DetResizeForTest", {"limit_side_len": 100}, 160, 96),
    (TEXT, "DetResizeForTest", {"resize_long": 200}, 256, 128),
    (TEXT, "DetResizeForTest", {"image_shape": [64, 32], "keep_ratio": True}, 128, 64),
]


@pytest.mark.parametrize(("step", "entry", "settings", "width", "height"), RESIZES)
def test_resizing(step, entry, settings, width, height):
    np.testing.assert_allclose(prepared(step, {entry: settings}).image, bilinear(width, height), atol=1)


ENTRIES = [
    (CLS, {"CropImage": {"size": [30, 21]}}, IMAGE[14:35, 25:55]),
    (
        CLS,
        {"ResizeImage": {"size": 9, "backend": "PIL", "interpolation": "lanczos"}},
        Image.fromarray(IMAGE).resize((9, 9), Image.Resampling.LANCZOS),
    ),
    (
        CLS,
        {"ResizeImage": {"size": [40, 25], "interpolation": "nearest"}, "RGB2BGR": {}},
        IMAGE[::2, ::2, ::-1],
    ),
    (CLS, {"NormalizeImage": {"order": ""}}, NORMAL),
    (CLS, {"NormalizeImage": {"channel_num": 4}}, np.dstack([NORMAL, np.zeros((50, 80))])),
    (CLS, {"ToCHWImage": {}, "NormalizeImage": {"scale": "1./255."}}, NORMAL.transpose(2, 0, 1)),
    (SEG, {"Normalize": {"scale": 2, "mean": [1, 2, 3], "std": [4, 4, 8]}}, (IMAGE * 2.0 - [1, 2, 3]) / [4, 4, 8]),
    (TEXT, {"ToCHWImage": {}, "ExpandDim": {}, "KeepKeys": {"keep_keys": ["image", "shape"]}}, [CHW]),
    (DET, {"NormalizeImage": {"mean": MEAN, "std": STD}}, NORMAL),
    (DET, {"NormalizeImage": {"mean": MEAN, "std": STD, "is_scale": False}}, (IMAGE - np.array(MEAN)) / STD),
    (DET, {"NormalizeImage": {"mean": MEAN, "std": STD, "norm_type": None}}, IMAGE / 255),
    (DET, {"Permute": {}, "PadStride": {"stride": 32}}, np.pad(CHW, [(0, 0), (0, 14), (0, 16)])),
]


@pytest.mark.parametrize(("step", "entries", "want"), ENTRIES)
def test_preprocessing(step, entries, want):
    got = prepared(step, entries).image
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got, np.asarray(want), rtol=1e-6, atol=1e-6)


def test_a_line_keeps_its_proportions_and_is_padded_with_zeros():
    got = prepared("OcrCrnnRecOp", {"ReisizeNormImg": {"rec_image_shape": [3, 48, 100]}}).image
    want = np.pad(bilinear(77, 48).transpose(2, 0, 1) / 127.5 - 1, [(0, 0), (0, 0), (0, 23)])
    np.testing.assert_allclose(got, want, atol=1 / 127.5)


def test_an_image_that_would_grow_without_bound_is_refused():
    with pytest.raises(InputError, match="would become 2560000x256 pixels"):
        prepared(CLS, {"ResizeImage": {"resize_short": 256}}, plain(height=1, width=10_000))


@pytest.mark.parametrize(
    "labels",
    [
        b"0 cat\n1 sea lion\n2 b\xc3\xa4r\n",
        b"\xef\xbb\xbf0 cat\r\n1 sea lion \r\n\r\n2\tb\xc3\xa4r",
        b"2 b\xc3\xa4r\n0 cat\n1 sea lion\n\n",
        b"cat\nsea lion\nb\xc3\xa4r\n",
    ],
)
def test_the_best_classes_and_their_names(finish, labels):
    got = finish("Topk", [[0.2, 0.1, 0.123456789 + 0.5]], topk=9, class_id_map_file="file.txt", file=labels)
    assert (got["class_ids"], got["label_names"]) == ([2, 0, 1], ["bär", "cat", "sea lion"])
    assert got["scores"].tolist() == [0.62346, 0.2, 0.1]


ROWS = [[0, 0.6, 1, 2, 3, 4], [1, 0.9, 5, 6, 7, 8], [1, 0.4, 0, 0, 1, 1], [-1, 0.95, 0, 0, 0, 0], [0, 0.99, 9, 9, 9, 9]]
COCO = b'{"categories": [{"id": 1, "name": "cat"}, {"id": 7, "name": "dog"}]}'


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"label_list": ["cat", "dog"]}, [1, 0]),
        ({"label_list": "file.json", "file": COCO, "threshold": 0.4}, [1, 0, 2]),
        ({"label_list": "file.txt", "file": b"background\r\ncat\r\ndog\r\n", "keep_cls_ids": [0]}, [0]),
        ({"label_list": ["cat", "dog"], "max_det_results": 2}, [1]),
    ],
)
def test_detections_are_counted_sorted_and_filtered(finish, settings, kept):
    got = finish("ParserDetResults", ROWS, [4], **settings)
    assert got["dt_bboxes"].tolist() == [ROWS[n][2:] for n in kept]
    assert got["dt_scores"].tolist() == [ROWS[n][1] for n in kept]
    assert got["dt_class_ids"] == [ROWS[n][0] for n in kept]
    assert got["dt_cls_names"] == [["cat", "dog"][ROWS[n][0]] for n in kept]


@pytest.mark.parametrize("rows", [np.empty((0, 6)), [[-1.0]]])
def test_no_detections(finish, rows):
    assert [len(each) for each in finish("ParserDetResults", rows, [0], label_list=["cat"]).values()] == [0] * 4


def test_cores_grow_to_lines_in_reading_order(finish):
    chances = np.zeros((1, 1, 100, 200), "float32")
    for left, top, chance in [(120, 19, 0.8), (20, 20, 0.9), (20, 50, 0.5), (60, 80, 0.7)]:
        chances[..., top : top + 11, left : left + 41] = chance
    chances[..., 60:62, 150:190] = 1
    got = finish("DBPostProcess", chances, original=plain(height=300, width=400), box_thresh=0.6, unclip_ratio=1.5)
    # Each grows by 40 * 10 * 1.5 / 100 = 6, and the image is 2 by 3 times its map.
    boxes = [(2 * (x - 6), 3 * (y - 6), 2 * (x + 46), 3 * (y + 16)) for x, y in [(20, 20), (120, 19), (60, 80)]]
    assert np.array(got["dt_polys"]).tolist() == [[[a, b], [c, b], [c, d], [a, d]] for a, b, c, d in boxes]
    np.testing.assert_allclose(got["dt_scores"], [0.9, 0.8, 0.7], rtol=1e-6)


def places(classes, count):
    return (np.eye(count)[classes] * np.linspace(0.5, 0.9, len(classes))[:, None])[None]


@pytest.mark.parametrize("dictionary", ["a\n\u2028\n中\n", "\ufeffa\r\n\u2028\r\n中"])
def test_ctc_drops_blanks_and_repeats(finish, dictionary):
    chances = places([1, 1, 0, 1, 4, 3, 3, 2, 0], 5)
    got = finish("CTCLabelDecode", chances, character_dict_path="file.txt", file=dictionary.encode())
    assert got == {"rec_text": "aa 中\u2028", "rec_score": pytest.approx(np.mean([0.5, 0.65, 0.7, 0.75, 0.85]))}


@pytest.mark.parametrize("dictionary", ["a\n \n\u3000\nb\n", "a \r\n  \r\n\u3000 \r\nb\t \r\n"])
def test_a_space_in_a_dictionary_counts_only_on_a_line_of_its_own(finish, dictionary):
    chances = places([1, 4, 2, 1, 3, 4], 5)
    got = finish("CTCLabelDecode", chances, character_dict_path="file.txt", file=dictionary.encode())
    assert got["rec_text"] == "ab a\u3000b"


def test_arabic_is_reversed_but_for_its_latin_runs(finish):
    got = finish(
        "CTCLabelDecode", places([3, 4, 1, 2], 5), character_dict_path="arabic.txt", file="1\n2\nب\nت".encode()
    )
    assert got["rec_text"] == "12تب"


@pytest.mark.parametrize(
    ("name", "output", "settings", "cause"),
    [
        ("CTCLabelDecode", places([1], 9), {"character_dict_path": "file.txt"}, "9 classes, and the dictionary 1"),
        ("CTCLabelDecode", places([1], 3), {"character_dict_path": "file.txt", "use_space_char": False}, "use_space"),
        ("Topk", [[0.1, 0.9]], {"class_id_map_file": "file.txt"}, "has no class 1"),
        ("Topk", np.ones((1, 3, 4)), {}, "not a score for each class"),
        ("ParserDetResults", np.ones((1, 9, 4)), {"label_list": ["a"]}, "non-maximum suppression"),
        ("DBPostProcess", np.full((1, 1, 8, 8), 7.0), {}, "sigmoid"),
        ("SegPostProcess", np.ones((1, 9)), {}, "not a map"),
    ],
)
def test_the_wrong_model_or_labels_give_no_answer(finish, name, output, settings, cause):
    with pytest.raises(InputError, match=cause):
        finish(name, output, file=b"a\n", **settings)


def test_boxes_are_cropped_within_the_image():
    boxes = [[10.9, 5.2, 30.9, 20], [-4, -9, 12, 900], [100, 60, 120, 70]]
    got = step("BboxCropOp", IMAGE, boxes)["crop_image"]
    assert [each.tolist() for each in got] == [
        each.tolist() for each in (IMAGE[5:20, 10:30], IMAGE[:, :12], IMAGE[-1:, -1:])
    ]


@pytest.mark.parametrize(
    ("corners", "want"),
    [
        ([[10, 5], [40, 5], [40, 15], [10, 15]], IMAGE[5:15, 10:40]),
        ([[10, 5], [20, 5], [20, 35], [10, 35]], np.rot90(IMAGE[5:35, 10:20])),
        ([[40, 15], [10, 15], [10, 5], [40, 5]], IMAGE[15:5:-1, 40:10:-1]),
    ],
)
def test_outlines_are_cropped_and_tall_ones_turned(corners, want):
    np.testing.assert_array_equal(step("PolyCropOp", IMAGE, [corners])["crop_image"], [want])


@pytest.mark.parametrize(
    ("class_num", "class_id", "score", "degrees"),
    [(2, 0, 1, 0), (2, 1, 0.9, 180), (2, 1, 0.89, 0), (2, 2, 1, 0), (4, 1, 1, 90), (4, 2, 1, 180), (4, 3, 1, 270)],
)
def test_a_sure_class_turns_the_image(class_num, class_id, score, degrees):
    got = step("ClsCorrectionOp", IMAGE, [class_id], [score], class_num=class_num, threshold=0.9)["corr_image"]
    np.testing.assert_array_equal(got, Image.fromarray(IMAGE).rotate(degrees, expand=True))


def test_texts_are_joined():
    assert step("FragmentCompositionOp", ["a", "b c"]) == {"merged_text": "a b c"}
    assert step("FragmentCompositionOp", ["a", "b c"], split="\n") == {"merged_text": "a\nb c"}


def changed(picture, image):
    """The left, top, right and bottom of what was drawn."""
    x, y, width, height = cv2.boundingRect((picture != image).any(axis=2).view("uint8"))
    return [x, y, x + width, y + height]


def test_pictures_mark_what_was_found_where_it_is():
    image, line = plain((255,) * 3, 100, 200), [[20, 30], [120, 30], [120, 60], [20, 60]]
    boxed = step("DetOutput", image, [[20, 30, 120, 60]], [0.9], ["cat"])
    np.testing.assert_allclose(changed(boxed, image), [20, 30, 120, 60], atol=2)
    assert changed(step("ClasOutput", image, [1], [0.9], ["cat"]), image)[:2] == [0, 0]
    tinted, written = np.hsplit(step("OCROutput", image, [line, np.add(line, 35)], ["Total", "x"], [0.9, 0.1]), 2)
    assert changed(tinted, image) == [20, 30, 121, 61]
    np.testing.assert_allclose(changed(written, image), [20, 30, 120, 60], atol=2)
    assert (written[33:57, 23:117] < 64).all(axis=2).sum() > 100
    assert (image == 255).all()


@pytest.mark.parametrize("as_given", [lambda m: m, lambda m: np.eye(2)[m], lambda m: np.stack([1 - m, m]) * 0.7])
def test_segments_are_coloured_by_class(as_given):
    classes = (np.arange(200).reshape(10, 20) % 20 > 4).astype(int)
    picture = step("SegOutput", plain(height=20, width=40), as_given(classes))
    np.testing.assert_array_equal((picture != picture[0, 0]).any(axis=2), classes.repeat(2, 0).repeat(2, 1))


def model_step(kind, name, path, before, after, *inputs):
    return {kind: {"name": name, "model_path": path, "PreProcess": before, "PostProcess": after, "Inputs": [*inputs]}}


def test_segmentation_end_to_end(forge):
    graph = "seg (float[1, 3, H, W] x) => (int64[1, H, W] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }"
    steps = [model_step(SEG, "seg", "seg.onnx", ["ToCHWImage", "ExpandDim"], ["SegPostProcess"], "input.image")]
    steps += [{"SegOutput": {"name": "out", "Inputs": ["input.fn", "input.image", "seg.seg_map"]}}]
    record = record_of(forge, load(forge, steps, {"seg.onnx": model_bytes(graph)}), IMAGE)
    assert record["seg_map"] == IMAGE.argmax(axis=2).tolist()
    assert record["picture"] == "image.png"


# It finds the left and the right half of what it sees, and scales them back as PaddleDetection's models do.
HALVES = """halves (float[1, 2] im_shape, float[1, 3, 8, 16] image, float[1, 2] scale_factor) => (float[2, 6] y) {
    sides = Div(im_shape, scale_factor)
    corners = Gather<axis = 1>(sides, order)
    boxes = Mul(corners, shares)
    y = Concat<axis = 1>(found, boxes) }"""


def test_results_of_crops_within_crops_are_gathered_under_their_image(forge):
    shares, found = np.float32([[0, 0, 0.5, 1], [0.5, 0, 1, 1]]), np.float32([[0, 0.9], [0, 0.8]])
    files = COLOUR_FILES | {"halves.onnx": model_bytes(HALVES, order=[1, 0, 1, 0], shares=shares, found=found)}
    before = [{"Resize": {"target_size": [8, 16], "keep_ratio": False}}, "Permute"]
    after = [{"ParserDetResults": {"label_list": ["half"]}}]
    steps = [
        model_step(CLS, "cls", "model.onnx", ["ToCHWImage"], ["Topk"], "quarters.crop_image"),
        model_step(DET, "outer", "halves.onnx", before, after, "input.image"),
        {"BboxCropOp": {"name": "halves", "Inputs": ["input.image", "outer.dt_bboxes"]}},
        model_step(DET, "inner", "halves.onnx", before, after, "halves.crop_image"),
        {"BboxCropOp": {"name": "quarters", "Inputs": ["halves.crop_image", "inner.dt_bboxes"]}},
        {"FragmentCompositionOp": {"name": "join", "split": "+", "Inputs": ["outer.dt_cls_names"]}},
    ]
    stripes = np.hstack([plain(255 * np.eye(3)[colour], 32, 32) for colour in (2, 0, 1, 1)])
    record = record_of(forge, load(forge, steps, files), stripes)
    assert record["dt_bboxes"] == [[0, 0, 64, 32], [64, 0, 128, 32]]
    assert record["inner.dt_bboxes"] == [[[0, 0, 32, 32], [32, 0, 64, 32]]] * 2
    assert record["class_ids"] == [[[2], [0]], [[1], [1]]]
    assert record["merged_text"] == "half+half"


def test_a_quantised_model_gets_and_gives_real_values():
    from opforge.manifest import Port
    from workers.pipelines.engines import _in_dtype, _real

    port = Port(name="x", dtype="int8", scale=0.5, zero_point=-3)
    assert _in_dtype(np.float32([0, 1.1, 900]), port).tolist() == [-3, -1, 127]
    assert _real(np.int8([-3, 127]), port).tolist() == [0, 65]
