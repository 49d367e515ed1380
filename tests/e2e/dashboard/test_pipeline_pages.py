"""Add a pipeline in Chromium, and drop an image on it."""

import hashlib
import io
import zipfile

from playwright.sync_api import expect

from tests.e2e.dashboard.acting import MARKUP, choose, press
from tests.support.waiting import eventually
from tests.workers.pipelines.loading import COLOUR_CONFIG, COLOUR_FILES, COLOURS, model_bytes, plain, saved

TWO_MODELS = """\
MODEL:
  - ClassificationOp:
      name: det
      model_path: paddlecv://models/det_infer/inference.onnx
      PreProcess: &steps [{NormalizeImage: {scale: 1, mean: [0, 0, 0], std: [1, 1, 1]}}, {ToCHWImage: }]
      PostProcess: [{Topk: {topk: 1}}]
      Inputs: [input.image]
  - ClassificationOp:
      name: rec
      # model_path: unused/inference.onnx
      model_path: "paddlecv://models/rec_infer/inference.onnx"
      PreProcess: *steps
      PostProcess: [{Topk: {topk: 1}}]
      Inputs: [input.image]
  - ClasOutput:
      name: vis
      Inputs: [input.fn, input.image, rec.class_ids, rec.scores, rec.label_names]
"""
MODELS = {kind: model_bytes(COLOURS.replace("colours", kind)) for kind in ("det", "rec")}


def test_from_a_config_to_a_drawn_result(page):
    page.goto("/dashboard/pipelines")
    choose(page, {"colours.yml": COLOUR_CONFIG.encode(), "model.onnx": COLOUR_FILES["colours/model.onnx"]})
    page.get_by_role("button", name="Check and add").click()
    expect(page.locator("#outcome")).to_contain_text("dict/labels.txt")
    choose(page, {"labels.txt": f"0 red\n1 {MARKUP}\n2 blue".encode()})
    page.get_by_role("button", name="Check and add").click()
    expect(page.get_by_role("heading", name="colours")).to_be_visible()

    choose(page, {"green.png": saved(plain(width=48)), "notes.txt": b"no image"})
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    expect(page.get_by_role("img", name="drawn on green.png")).to_have_js_property("naturalWidth", 48)
    expect(page.locator(".record .bad")).to_contain_text("is no image or video")

    page.get_by_role("link", name="Job", exact=True).click()
    page.get_by_role("link", name="See the results").click()
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()


def test_results_are_sorted_and_paged_and_the_builds_go_on_live(page, service):
    files = [("config", ("live.yml", COLOUR_CONFIG + "# Another pipeline, with builds of its own.\n"))]
    files += [("files", each) for each in (COLOUR_FILES | {"colours/model.onnx": MODELS["det"]}).items()]
    page.goto(f"/dashboard/pipelines/{service.http.post('/pipelines', files=files).json()['id']}")
    # Beside an earlier test's build, the blocker would leave the worker free.
    eventually(lambda: not any(service.http.get(f"/jobs?status={x}").json()["items"] for x in ("queued", "running")))
    blocker, _ = service.start_hanging_build(name="before_the_model")
    choose(page, {f"{n}.png": saved(plain()) for n in range(31, 0, -1)} | {"notes.txt": b"no image"})
    titles = page.locator(".record h2")
    expect(titles).to_have_text([f"{n}.png" for n in range(1, 31)])
    expect(page.locator("#builds .badge")).to_have_text("queued")
    service.http.post(f"/jobs/{blocker}/cancel")
    expect(page.locator("#builds .badge")).to_have_text("succeeded")

    page.get_by_role("link", name="Next").first.click()
    expect(titles).to_have_text(["31.png", "notes.txt"])
    for names in (["blue", "green"], ["green", "blue"]):
        press(page, "label_names")
        expect(page.locator(".record td:first-child")).to_have_text(names)
    page.get_by_role("link", name="Errors first").click()
    expect(titles.first).to_have_text("notes.txt")


def assert_each_model_is_in_its_place(page, service):
    press(page, "Check and add")
    page.wait_for_url("**/dashboard/pipelines/*")
    stored = service.http.get(f"/pipelines/{page.url.rpartition('/')[2]}").json()["files"]
    assert stored == {f"models/{k}_infer/inference.onnx": hashlib.sha256(x).hexdigest() for k, x in MODELS.items()}


def test_two_files_of_one_name_are_kept_and_assigned(page, service):
    page.goto("/dashboard/pipelines")
    choose(page, {"two.yml": TWO_MODELS.encode(), "inference.onnx": MODELS["det"]})
    choose(page, {"inference.onnx": MODELS["rec"]})
    expect(page.get_by_role("list", name="Chosen files").get_by_role("listitem")).to_have_count(3)
    press(page, "Check and add")
    expect(page.locator("#outcome")).to_contain_text("do not tell which one")
    page.get_by_label("File for paddlecv://models/det_infer").select_option("inference.onnx")
    expect(page.get_by_label("File for paddlecv://models/rec_infer")).to_have_value("inference.onnx (2)")
    assert_each_model_is_in_its_place(page, service)


def test_a_folder_and_a_zip_are_picked(page, service, tmp_path):
    (folder := tmp_path / "det_infer").mkdir()
    (folder / "inference.onnx").write_bytes(MODELS["det"])
    (folder / ".DS_Store").write_bytes(b"clutter")
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inference.onnx", MODELS["rec"])
    page.goto("/dashboard/pipelines")
    choose(page, {"two.yml": TWO_MODELS.encode(), "cut_short.zip": packed.getvalue()[:-30]})
    expect(page.locator("#outcome")).to_contain_text('"cut_short.zip" is damaged')
    choose(page, {"rec_infer.zip": packed.getvalue()})
    with page.expect_file_chooser() as picker:
        press(page, "Choose a folder")
    picker.value.set_files(folder)
    expect(page.locator("#paths .badge")).to_have_text(["found", "found"])
    assert_each_model_is_in_its_place(page, service)
