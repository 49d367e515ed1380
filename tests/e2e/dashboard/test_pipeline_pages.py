"""Add a pipeline in Chromium, and drop an image on it."""

from playwright.sync_api import expect

from tests.workers.pipelines.loading import COLOUR_CONFIG, COLOUR_FILES, plain, saved

MARKUP = "<img src=x onerror=alert(1)>"


def choose(page, files):
    chosen = [{"name": name, "mimeType": "application/octet-stream", "buffer": data} for name, data in files.items()]
    page.locator("[type=file]").first.set_input_files(chosen)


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
