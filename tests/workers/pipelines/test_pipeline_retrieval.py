"""`FeatureExtractionOp` on a model whose vector is an image's mean colour."""

import pickle

import faiss
import numpy as np
import pytest

from opforge.errors import InputError
from tests.workers.pipelines.loading import COLOUR_FILES, load, plain, run_files, saved

NAMES = ("red", "green tea", "blue")
# As PaddleClas writes it.
ID_MAP = pickle.dumps({np.int64(7 + n): f"gallery/{n}.jpg\t{name}" for n, name in enumerate(NAMES)})
IMAGE = np.hstack([plain((200, 0, 0)), plain((0, 40, 30))])
BOXES = [[0, 0, 32, 24], [0, 0, 40, 24], [32, 0, 64, 24]]


def gallery(index):
    (index := faiss.IndexIDMap2(index)).add_with_ids(np.eye(3, dtype="float32"), np.arange(7, 10))
    return faiss.serialize_index(index).tobytes()


def config(*after, inputs=("input.image", "crop.crop_image", "input.bbox"), **search):
    search = {"dist_type": "IP", "vector_path": "dict/v.index", "id_map_path": "dict/ids.pkl"} | search
    step = {"name": "feature", "model_path": "colours/model.onnx", "PreProcess": ["ToCHWImage"], "Inputs": list(inputs)}
    shown = ["input.fn", "feature.dt_bboxes", "feature.rec_score", "feature.rec_doc"]
    return [
        *[{"BboxCropOp": {"name": "crop", "Inputs": ["input.image", "input.bbox"]}}] * (len(inputs) > 1),
        {"FeatureExtractionOp": step | {"PostProcess": ["NormalizeFeature", {"Index": search}, *after]}},
        {"FeatureOutput": {"name": "out", "Inputs": shown}},
    ]


def found(forge, steps, index=None, id_map=ID_MAP):
    files = COLOUR_FILES | {"v.index": index or gallery(faiss.IndexFlatIP(3)), "ids.pkl": id_map}
    return run_files(forge, load(forge, steps, files), {"a.png": saved(IMAGE)}, [{"bbox": BOXES}])[0][0]


@pytest.mark.parametrize(
    ("kind", "index", "limit", "scores"),
    [("IP", faiss.IndexFlatIP, 0.7, [1, 0.8]), ("L2", faiss.IndexFlatL2, 0.5, [0, 0.4])],
)
def test_the_best_of_boxes_that_overlap_is_kept(forge, kind, index, limit, scores):
    record = found(forge, config({"NMS4Rec": {"thresh": 0.05}}, dist_type=kind, score_thres=limit), gallery(index(3)))
    assert (record["rec_doc"], record["dt_bboxes"]) == (["red", "green tea"], BOXES[::2])
    np.testing.assert_allclose(record["rec_score"], scores, atol=1e-5)
    assert "picture" in record


def test_the_whole_image_comes_first_and_poor_matches_are_dropped(forge):
    assert found(forge, config(score_thres=0.9))["dt_bboxes"] == [[0, 0, 64, 24], *BOXES[:2]]
    record = found(forge, config({"NMS4Rec": {"thresh": 0.05}}, score_thres=2))
    assert record["rec_doc"] == [] and "picture" in record


def test_files_that_do_not_fit_each_other_are_named(forge):
    assert "the index is for IP" in found(forge, config(dist_type="L2"))["error"]["message"]
    assert found(forge, config(), id_map=pickle.dumps({0: "a.jpg red"}))["error"]["code"] == "wrong_labels"
    with pytest.raises(InputError, match="vector_path: the file is no faiss index"):
        found(forge, config(), gallery(faiss.IndexFlatIP(3))[:-9])


def test_an_id_map_calls_nothing(forge, tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(InputError, match=r"id_map_path: .* asks for _?io\.open"):
        found(forge, config(), id_map=pickle.dumps({0: Touching()}))
    assert not (tmp_path / "touched").exists()
