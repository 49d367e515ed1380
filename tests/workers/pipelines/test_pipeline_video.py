"""Tracking, key frames, and the values that a run gives. Values marked so are those of PaddleCV's own Python."""

import pickle
import sys

import numpy as np
import pytest
from PIL import Image

from opforge.errors import InputError
from tests.workers.pipelines.loading import load, noise, plain, run_files, saved, video
from workers.pipelines.ocsort import Tracker, TrackerSettings

TRACKER = {
    "name": "tk",
    "type": "OCSORTTracker",
    "tracker_configs": {"det_thresh": 0.4, "max_age": 3, "min_hits": 2},
    "PostProcess": [{"ParserTrackerResults": {"label_list": ["cat", "dog"]}}],
    "Inputs": ["input.boxes", "input.scores", "input.classes"],
}
SHOWN = ["input.fn", "tk.tk_bboxes", "tk.tk_ids", "tk.tk_cls_names"]


def pages(images):
    """A TIFF, whose frames stay exact."""
    first, *rest = map(Image.fromarray, images)
    return saved(first, "TIFF", save_all=True, append_images=rest)


def scene(frame):
    """Two cross, of which one is hidden for two frames. A third leaves for longer than a track lives."""
    lefts = {0: 6 * frame, 1: 70 - 6 * frame, 2: 200}
    lefts = {n: x for n, x in lefts.items() if frame not in ((), (7, 8), range(2, 8))[n]}
    return [[x, 10 + n, x + 30, 70 + n, 0.9 - n / 10, n % 2] for n, x in lefts.items()]


def changing(count):
    return [plain((round(120 + 100 * np.sin(n * n / 40)), 90 + n % 2 * 3, 20), 8, 8) for n in range(count)]


def test_ids_last_through_a_video_and_start_afresh_on_the_next(forge):
    pipeline = load(forge, [{"TrackerOP": TRACKER}, {"TrackerOutput": {"name": "out", "Inputs": SHOWN}}], {})
    given = [
        {"frame_id": n, "boxes": rows[:, :4].tolist(), "scores": rows[:, 4].tolist(), "classes": rows[:, 5].tolist()}
        for n, rows in enumerate(np.array(scene(frame)) for frame in range(12))
    ]
    records, _ = run_files(forge, pipeline, dict.fromkeys(["a.tif", "b.tif"], pages([plain()] * 12)), given)
    paddlecv = [[3, 2, 1], [3, 2, 1], [2, 1], [2, 1], [2, 1], [2, 1], [2, 1], [1], [1], [1], [4, 2, 1], [4, 2, 1]]
    assert [each["tk_ids"] for each in records] == paddlecv * 2
    assert records[-1]["tk_bboxes"] == [row[:4] for row in scene(11)[::-1]]
    assert records[-1]["tk_cls_names"] == ["cat", "dog", "cat"]
    assert "picture" in records[-1]


def test_a_tracker_does_not_grow():
    tracker, sizes = Tracker(TrackerSettings()), []
    for frame in range(600):
        passing = [1000 + 100 * frame, 0, 1050 + 100 * frame, 50, 0.9, 0]
        assert tracker.update(np.array([[frame, 0, frame + 50, 50, 0.9, 0], passing]))[-1].number == 1
        sizes.append(len(pickle.dumps(tracker)))
    assert sizes[-1] < 1.05 * sizes[100]


@pytest.mark.parametrize(
    ("params", "paddlecv"),
    [
        ({"use_local_maxima": True, "window_len": 6}, [5, 11, 16, 19, 24]),
        ({"thresh": 0.6}, [10, 15, 16, 19, 23, 28]),
        ({"use_top_order": True, "num_top_frames": 3}, [23, 25, 28]),
    ],
)
def test_key_frames_go_to_the_steps_behind_them(forge, params, paddlecv):
    steps = [
        {"KeyFrameExtractionOp": {"name": "kfe", "algo": "luv_diff", "params": params, "Inputs": ["input.video_path"]}},
        {"BboxExpandCropOp": {"name": "crop", "Inputs": ["kfe.key_frames", "input.bbox"]}},
    ]
    files = {"clip.tif": pages(changing(30)), "still.png": saved(plain())}
    (clip, still), _ = run_files(forge, load(forge, steps, {}), files, [{"bbox": [[3, 3, 5, 5]]}])
    assert (clip["key_frames_id"], clip["tl_point"]) == (paddlecv, [[[2, 2]]] * len(paddlecv))
    assert still["key_frames_id"] == []


def test_each_image_gets_the_values_that_are_given_for_it(forge):
    pipeline = load(forge, [{"FragmentCompositionOp": {"name": "join", "Inputs": ["input.text"]}}], {})
    assert 'each run must give "text"' in pipeline.describe().notices[0]
    files = dict.fromkeys(["in/a.png", "in/b.png", "in/ab.png"], saved(noise(4, 4)))
    records, _ = run_files(forge, pipeline, files, [{"fn": "b.png", "text": ["own", "words"]}, {"text": ["any"]}])
    assert [each["merged_text"] for each in records] == ["any", "own words", "any"]
    records, _ = run_files(forge, pipeline, files, [{"fn": "in\\a.png", "text": []}])
    assert [each.get("error", {}).get("code") for each in records] == [None, "missing_key", "missing_key"]
    with pytest.raises(InputError, match=r'does not read "input\.txet"; give text'):
        run_files(forge, pipeline, files, [{"txet": []}])


def test_an_entry_that_matches_no_image_is_warned_of(forge, caplog):
    pipeline = load(forge, [{"FragmentCompositionOp": {"name": "join", "Inputs": ["input.text"]}}], {})
    places = [{}, {"fn": "a.png"}, {"fn": "broken.png"}, {"fn": "a.jpg"}, {"frame_id": 0}]
    run_files(forge, pipeline, {"a.png": saved(plain()), "broken.png": b""}, [each | {"text": []} for each in places])
    typo, still = (each for each in caplog.messages if "matches no image" in each)
    assert '{"fn": "a.jpg"}' in typo and '{"frame_id": 0}' in still


def test_a_video_whose_first_frame_fails_has_its_own_picture(forge):
    pipeline = load(forge, [{"TrackerOP": TRACKER}, {"TrackerOutput": {"name": "out", "Inputs": SHOWN}}], {})
    given = [{"boxes": [], "scores": [], "classes": []}, {"fn": "b.mp4", "frame_id": 0, "boxes": [1]}]
    records, _ = run_files(forge, pipeline, dict.fromkeys(["a.mp4", "b.mp4"], video([plain()] * 2)), given)
    assert [each.get("picture") for each in records] == ["a.mp4", "a.mp4", None, "b.mp4"]


@pytest.mark.parametrize(("name", "library"), [("TTSOp", "PaddleSpeech"), ("SentimentAnalysisOp", "PaddleNLP")])
def test_a_step_that_names_no_model_is_refused(forge, name, library):
    with pytest.raises(InputError, match=f"hands its work to {library}"):
        load(forge, [{name: {"name": "nlp", "Inputs": ["input.fn"]}}], {})


def test_a_step_names_the_extra_that_it_needs(forge, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(InputError, match=r"needs scipy.*opforge\[pipelines\]"):
        load(forge, [{"TrackerOP": TRACKER}], {})
