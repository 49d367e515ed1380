"""`FeatureExtractionOp`, and its output. Each of its `PostProcess` entries gets the step's keys, and returns them."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opforge.errors import InputError
from opforge.steps import Model, Sample
from workers.pipelines.galleries import GalleryIndex, GalleryLabels
from workers.pipelines.registry import registry
from workers.pipelines.steps.drawing import PLAIN, Font
from workers.pipelines.steps.geometry import overlaps
from workers.pipelines.steps.outputs import draw_boxes

STEP, KEYS = "FeatureExtractionOp", ("dt_bboxes", "feature", "rec_score", "rec_doc")
Found = dict[str, Any]


@registry.step(STEP, kind="model", writes=KEYS, crops="gathers")
def find_alike(
    model: Model,
    image: np.ndarray | list[np.ndarray],
    crop_image: Sequence[np.ndarray] = (),
    dt_bboxes: Sequence[Sequence[float]] = (),
) -> Found:
    """A vector for the whole image and for each crop, and with `Index` the label of the nearest in a gallery."""
    if isinstance(image, list):
        found = [find_alike(model, each) for each in image]
        return {key: [each[key] for each in found] for key in KEYS}
    if len(crop_image) != len(dt_bboxes):
        raise InputError("missing_key", "each crop needs its box; list the boxes that were cropped as the third input")
    vectors = [np.atleast_2d(model.infer(model.preprocess(each).image)[0])[0].ravel() for each in (image, *crop_image)]
    boxes = np.array([[0, 0, *image.shape[1::-1]], *dt_bboxes], "float64")
    keys: Any = dict(zip(KEYS, (boxes, np.array(vectors), [], []), strict=True))
    return model.postprocess(keys, Sample(image, image))


def _rows(found: Found, rows: Sequence[int] | np.ndarray) -> Found:
    return {key: np.asarray(values)[np.asarray(rows, int)] for key, values in found.items()}


@registry.postprocess("NormalizeFeature", step=STEP)
def normalize_feature(found: Found, sample: Sample) -> Found:
    """Give each vector a length of 1."""
    vectors = found["feature"].astype("float32")
    return found | {"feature": vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(np.finfo("float32").tiny)}


@registry.postprocess("Index", step=STEP, needs=["faiss"])
def search(
    found: Found,
    sample: Sample,
    *,
    vector_path: GalleryIndex,
    id_map_path: GalleryLabels,
    dist_type: Literal["IP", "L2", "hamming"],
    hamming_radius: float | None = None,
    score_thres: float | None = None,
) -> Found:
    """The nearest vector's label. A product must reach `score_thres`, and a distance must not pass its limit."""
    import faiss

    index, vectors, is_binary = vector_path, found["feature"], isinstance(vector_path, faiss.IndexBinary)
    metrics = {faiss.METRIC_INNER_PRODUCT: "IP", faiss.METRIC_L2: "L2"}
    if (own := "hamming" if is_binary else metrics.get(index.metric_type, "another distance")) != dist_type:
        raise InputError("bad_config", f"dist_type is {dist_type}, and the index is for {own}; make them agree")
    if vectors.shape[1] * (8 if is_binary else 1) != index.d or (is_binary and vectors.dtype != np.uint8):
        problem = (
            f"the model gives {vectors.shape[1]} of {vectors.dtype}, and the index has {index.d} {'bits' * is_binary}"
        )
        raise InputError("wrong_model", f"{problem.strip()}; build the index with this model")
    scores, nearest = (each[:, 0] for each in index.search(vectors if is_binary else vectors.astype("float32"), 1))
    if unnamed := set(nearest.tolist()) - {-1, *(each for each in nearest.tolist() if each in id_map_path)}:
        raise InputError("wrong_labels", f"id_map_path has no id {min(unnamed)}; upload the one of this index")
    sample.facts["sign"] = sign = 1 if dist_type == "IP" else -1
    limit = hamming_radius if is_binary else score_thres
    is_kept = (nearest >= 0) & (True if limit is None else sign * scores >= sign * limit)
    labelled = found | {"rec_score": scores, "rec_doc": [id_map_path.get(each, "") for each in nearest.tolist()]}
    return _rows(labelled, np.flatnonzero(is_kept))


@registry.postprocess("NMS4Rec", step=STEP)
def suppress_overlaps(found: Found, sample: Sample, *, thresh: float) -> Found:
    """Of boxes that overlap by more than `thresh`, keep the best match."""
    if "sign" not in sample.facts:
        raise InputError("bad_config", "this entry needs scores; put an Index before it")
    # A box includes its last pixels.
    boxes, kept = found["dt_bboxes"] + [0, 0, 1, 1], list[int]()
    shares = overlaps(boxes, boxes)
    for row in np.argsort(sample.facts["sign"] * found["rec_score"], kind="stable")[::-1]:
        kept += [row] if (shares[row, kept] <= thresh).all() else []
    return _rows(found, kept)


@registry.step("FeatureOutput", kind="output")
def draw_matches(
    image: np.ndarray,
    dt_bboxes: Sequence[Sequence[float]] | None = None,
    rec_score: Sequence[float] = (),
    rec_doc: Sequence[str] = (),
    *,
    font_path: Font = PLAIN,
) -> np.ndarray:
    """Each box, with the label and the score of its match."""
    boxes = [(0, 0, *image.shape[1::-1])] * len(rec_doc) if dt_bboxes is None else dt_bboxes
    return draw_boxes(image, boxes, rec_score, rec_doc, font_path=font_path)
