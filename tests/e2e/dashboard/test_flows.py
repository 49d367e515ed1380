"""The dashboard in Chromium, against the real service."""

import json
import re

import numpy as np
from playwright.sync_api import expect

from opforge.loader import Bundle
from tests.e2e.dashboard.acting import MARKUP, confirm, open_artifact, press, shell
from tests.e2e.dashboard.conftest import PHONE, TOKEN, sign_in
from tests.support.building import parse_model, run_onnxruntime, values
from tests.support.fixtures import require
from tests.support.running import exp_of
from tests.workers.precision.helpers import one_fragile_layer, samples


def test_from_the_catalogue_to_snippets_that_run(page, tmp_path):
    for program in ("cc", "unzip"):
        require(program)
    page.goto("/dashboard/compile")
    page.get_by_label("Search the ops").fill("running product")
    expect(page.get_by_role("navigation", name="Ops").get_by_role("link", name="batch_matmul")).to_be_hidden()
    page.get_by_label("Search the ops").fill("cumprod")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="cumprod", exact=True)).to_be_visible()
    shape, axis = page.get_by_label("Shape of x"), page.get_by_label("axis")
    for field, text, cause in ((shape, "1,024", "is not a shape"), (axis, "5", "axis: ")):
        shape.fill("(3 x 5)")
        field.fill(text)
        press(page, "Compile")
        expect(page.locator("#outcome")).to_contain_text(cause)
        expect(field).to_be_focused()
    axis.fill("-1")
    page.get_by_label("reverse").select_option("true")
    page.get_by_label("Profile").check()
    curl = page.locator("#curl").text_content()
    press(page, "Compile")
    bundle = open_artifact(page, tmp_path / "from_page")

    x = values((3, 5))
    with Bundle(tmp_path / "from_page") as library:
        np.testing.assert_allclose(library(x)[0], np.cumprod(x[:, ::-1], 1)[:, ::-1], 1e-6)
    shell(curl, tmp_path)
    stem = f"cumprod-{library.manifest['target']}"
    assert (tmp_path / f"{stem}.zip").read_bytes() == bundle
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == f"{stem}.zip"
    expect(page.locator("#use")).to_contain_text("export OPFORGE_TOKEN=")
    shell(page.locator("#fetching").text_content(), tmp_path)
    for title, printed in (("Python", "float32 (3, 5) [1. 1. 1. 1.]\n"), ("C", "output_0, float32: 1 1 1 1\n")):
        expect(page.get_by_role("tabpanel")).to_have_accessible_name(title)
        file, code, command = page.get_by_role("tabpanel").locator("small, pre, code").all_text_contents()
        (tmp_path / stem / file).write_text(code)
        assert shell(command, tmp_path / stem) == printed
        page.get_by_role("tab", name=title, exact=True).press("ArrowRight")
    expect(page.locator("#profile").get_by_role("img")).to_have_accessible_name("100.0%")
    expect(page.locator("#kernels")).to_contain_text("Scored")
    page.get_by_role("link", name="Generated code").click()
    expect(page.locator("#listing")).to_contain_text("mul")
    page.get_by_label("Function or file").select_option("cumprod.h")
    expect(page.locator("#listing")).to_contain_text("void *cumprod_create(int threads);")

    page.get_by_role("link", name="Build a variant").click()
    expect(page.locator("#curl")).to_contain_text('"attrs": {"axis": -1, "reverse": true}')
    press(page, "Compile")
    expect(page.get_by_text("Served from the cache", exact=True)).to_be_visible()


def test_the_editor_marks_a_line_and_makes_the_form(page, tmp_path):
    page.goto("/dashboard/compile?custom=true")
    source, lines = page.get_by_label("Source"), page.locator(".editor li")
    source.fill("def shifted(x, *, by=0):\n    # It's exact.\n    return (x + by")
    expect(lines.nth(2)).to_have_class("bad")
    source.fill("def shifted(x, *, by=0):\n    y = x + bye\n    return y")
    expect(lines.nth(1)).to_have_class("bad")
    expect(page.locator("#reading")).to_contain_text("did you mean by")
    source.fill("def shifted(x, *, by=0):\n    y = x + by\n    return y.shape[3] * y")
    page.get_by_label("Shape of x").fill("2")
    page.get_by_label("Dtype of x").select_option("int64")
    page.locator("[name='attrs.by']").fill(str(2**53 + 1))
    press(page, "Compile")
    expect(lines.nth(2)).to_have_class("bad")
    source.fill("def shifted(x, *, by=0):\n    # It's exact.\n    return x + by")
    expect(page.locator(".editor .bad")).to_have_count(0)
    expect(page.locator("#curl")).to_contain_text("curl --fail")
    shell(page.locator("#curl").text_content() + " && python -m zipfile -e shifted-*.zip .", tmp_path)
    with Bundle(tmp_path) as library:
        assert library(np.int64([0, 2]))[0].tolist() == [2**53 + 1, 2**53 + 3]


def test_converting_a_model_with_open_sizes_and_a_node_to_cut_around(page, tmp_path):
    sound = "net (float[N,3,H,4] x) => (float[N,3,H,4] y, float[N,3,H,4] z) { y = Relu(x) z = %s(x) }"
    model, file = parse_model(sound % "acme.Odd"), tmp_path / f"it's; {MARKUP}.onnx"
    model.graph.node[1].name = MARKUP
    file.write_bytes(model.SerializeToString())
    page.goto("/dashboard/convert")
    page.locator("[type=file]").set_input_files({"name": "a.onnx", "mimeType": "", "buffer": b"no model"})
    expect(page.locator("#checking")).to_contain_text('"a.onnx"')
    press(page, "Remove a.onnx")
    dropped = page.evaluate_handle(
        """([bytes, name]) => {
            const all = new DataTransfer();
            all.items.add(new File([Uint8Array.from(bytes)], name));
            return all;
        }""",
        [list(file.read_bytes()), file.name],
    )
    page.locator(".drop").dispatch_event("drop", {"dataTransfer": dropped})
    expect(page.locator("#report")).to_contain_text("ONNX: blocked by 1 node")
    expect(page.get_by_role("cell", name=MARKUP, exact=True)).to_be_visible()
    page.get_by_label("z", exact=True).uncheck()
    expect(page.locator("#report")).to_contain_text("C library: give the dynamic sizes below")
    press(page, "Convert")
    expect(page.get_by_label("Largest size of N")).to_be_focused()
    page.get_by_label("Size 0 of x").fill("1")
    expect(page.get_by_label("Largest size of N")).to_be_hidden()
    page.get_by_label("Largest size of H").fill("9")
    page.get_by_text("Preprocessing").click()
    page.get_by_label("Subtract the mean").fill("1, .5, -2")
    curl = page.locator("#curl").text_content()
    press(page, "Convert")
    bundle = open_artifact(page, tmp_path)
    expect(page.locator("#key")).to_contain_text(file.name)

    x = values((1, 3, 2, 4))
    wanted = run_onnxruntime(parse_model(sound % "Neg"), x - np.float32([1, 0.5, -2])[:, None, None])[:1]
    with Bundle(tmp_path) as library:
        np.testing.assert_array_equal(library(x), wanted)
    shell(curl, tmp_path)
    assert next(tmp_path.glob("model-*.zip")).read_bytes() == bundle


def test_an_op_with_a_dynamic_dimension_keeps_its_range_in_a_variant(page, tmp_path):
    page.goto("/dashboard/compile?op=exp")
    page.get_by_label("Shape of x").fill("max_rows, 3x2")
    page.get_by_label("Largest size of max_rows").fill("3")
    page.get_by_label("Step size of max_rows").fill("4")
    press(page, "Compile")
    expect(page.locator("#outcome")).to_contain_text("no multiple of 4")
    page.get_by_label("Largest size of max_rows").fill("40")
    press(page, "Compile")
    open_artifact(page, tmp_path)
    expect(page.get_by_text("4 to 40, in steps of 4")).to_be_visible()
    with Bundle(tmp_path) as library:
        np.testing.assert_allclose(library(x := values((8, 3, 2)))[0], np.exp(x), 1e-6)
    page.get_by_role("link", name="Build a variant").click()
    expect(page.get_by_label("Largest size of max_rows")).to_have_value("40")


def test_either_form_makes_a_tvm_module_whose_page_has_a_wheel(page, tmp_path):
    page.goto("/dashboard/compile?op=exp")
    page.get_by_label("Shape of x").fill("5")
    page.get_by_label("TVM module").check()
    press(page, "Compile")
    open_artifact(page, tmp_path)
    with page.expect_download() as download:
        page.get_by_role("link", name="Python wheel").click()
    assert re.fullmatch(r"op_exp-0\+.*-py3-none-manylinux.*\.whl", download.value.suggested_filename)
    page.get_by_role("link", name="Build a variant").click()
    expect(page.get_by_label("TVM module")).to_be_checked()

    (file := tmp_path / "net.onnx").write_bytes(parse_model("g (float[2] x) => (y) { y = Neg(x) }").SerializeToString())
    page.goto("/dashboard/convert")
    page.locator("[type=file]").set_input_files(file)
    page.get_by_label("TVM module").check()
    press(page, "Convert")
    open_artifact(page, tmp_path)
    expect(page.locator("#use")).to_contain_text('tvm_ffi.load_module("./libnet.so")')


def test_int8_with_a_goal_shows_each_layer(page, tmp_path):
    model = one_fragile_layer()
    model.graph.node[3].name = MARKUP
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    np.savez(tmp_path / "dataset.npz", input_0=samples(16, 2, 16))
    page.goto("/dashboard/convert")
    page.locator("[type=file]").set_input_files([tmp_path / "net.onnx", tmp_path / "dataset.npz"])
    page.get_by_label("Precision").select_option("int8")
    page.get_by_label("Least cosine").fill("99.9")
    press(page, "Convert")
    expect(page.get_by_label("Least cosine")).to_be_focused()
    page.get_by_label("Least cosine").fill(".999")
    press(page, "Convert")
    open_artifact(page, tmp_path / "bundle")
    expect(page.locator("#accuracy")).to_contain_text("on 16 samples of dataset.npz")
    expect(page.locator("#accuracy tr", has_text=MARKUP)).to_contain_text("the accuracy goal needs it")
    expect(page.locator("#accuracy tr", has_text="third")).to_contain_text(re.compile(r"int8\s+[\d.]+%"))


def test_an_input_is_made_a_constant(page, tmp_path):
    model = parse_model("net (float[4] x, int64[1] axes) => (float[M,N] y) { y = Unsqueeze(x, axes) }")
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    page.goto("/dashboard/convert")
    page.locator("[type=file]").set_input_files(tmp_path / "net.onnx")
    expect(page.locator("#report")).to_contain_text("C library: blocked by 1 node")
    page.get_by_text("Make it a constant").last.click()
    page.get_by_label("Value of axes").fill("[2.5]")
    press(page, "Check again")
    expect(page.get_by_label("Value of axes")).to_be_focused()
    page.get_by_label("Value of axes").fill("[1]")
    page.get_by_label("End at").fill("y")
    press(page, "Check again")
    expect(page.locator("#report")).to_contain_text("C library: converts")
    expect(page.get_by_label("Value of axes")).to_have_value("[1]")
    press(page, "Convert")
    open_artifact(page, tmp_path)
    with Bundle(tmp_path) as library:
        np.testing.assert_array_equal(library(values(4)), [values(4)[:, None]])


def test_an_upload_shows_progress_and_is_sent_once(page, service, tmp_path):
    model = parse_model("net (float[N,256] x) => (float[N,256] y) { y = MatMul(x, w) }", w=(256, 256))
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    page.goto("/dashboard/convert")
    network = page.context.new_cdp_session(page)
    network.send("Network.enable")
    speeds = {"offline": False, "latency": 0, "downloadThroughput": -1}
    network.send("Network.emulateNetworkConditions", speeds | {"uploadThroughput": 2**17})
    page.locator("[type=file]").set_input_files(tmp_path / "net.onnx")
    page.wait_for_function("() => { const bar = document.querySelector('progress'); return bar?.value > 0 }")
    page.get_by_role("radio", name="ONNX").check()
    network.detach()
    # It can only succeed if the page names the file that the service has.
    (tmp_path / "net.onnx").unlink()
    press(page, "Convert")
    open_artifact(page, tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["inputs"][0]["shape"] == [None, 256]
    (tmp_path / "main.py").write_text(page.get_by_role("tabpanel").locator("pre").text_content())
    assert shell("python main.py", tmp_path).startswith("float32 (1, 256) [")


def test_a_job_is_followed_live_and_cancelled(page, service):
    blocker, _ = service.start_hanging_build(name="blocker")
    page.goto(f"/dashboard/jobs/{service.compile(exp_of(7003), wait=0).json()['id']}")
    stage = page.locator("[aria-current=step]")
    expect(stage).to_have_text("Queue: queued")
    service.http.post(f"/jobs/{blocker}/cancel")
    expect(stage).to_have_text("Compile: running")
    expect(page.locator("#log")).to_contain_text("processes")
    confirm(page, "Cancel job")
    expect(stage).to_have_text("Compile: cancelled")


def test_a_failed_job_says_what_to_do(page, service):
    page.goto(f"/dashboard/jobs/{service.compile(exp_of(7001)).json()['id']}")
    expect(page.locator("[aria-current=step]")).to_have_text("Verify: failed")
    expect(page.locator(".note")).to_contain_text("try the reference kernels")
    page.get_by_role("link", name="Edit and send again").click()
    page.get_by_text("More options").click()
    page.get_by_label("Kernels").select_option("reference")
    page.get_by_role("checkbox", name="x86-64-v2").check()
    press(page, "Compile")
    expect(page.locator(".badge.succeeded")).to_have_count(2)

    page.goto("/dashboard/cache")
    page.get_by_label("Name", exact=True).fill("custom_exp")
    page.get_by_label("shape").fill("7001")
    page.get_by_label("Target").select_option("x86-64-v2")
    press(page, "Filter")
    expect(page.locator("tbody tr")).to_have_count(1)
    press(page, "Pin")
    expect(page.get_by_text("pinned", exact=True)).to_be_visible()
    assert len(service.http.get("/artifacts?pinned=true").json()["items"]) == 1
    press(page, "Unpin")
    confirm(page, "Delete")
    expect(page.get_by_text("No artifact matches")).to_be_visible()
    assert len(service.http.get("/artifacts?shape=7001").json()["items"]) == 1


def test_a_new_token_signs_in_until_it_is_revoked(page):
    page.goto("/dashboard/tokens")
    page.get_by_label("Name").fill(MARKUP)
    page.get_by_label("Scope").select_option("admin")
    page.keyboard.press("Tab")
    press(page, "Make token")
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    token = page.locator("#secret").text_content()
    press(page, "Sign out")
    page.goto("/dashboard/tokens")
    sign_in(page, token)
    assert page.evaluate("document.cookie") == ""
    press(page.get_by_role("row", name=MARKUP), "Revoke")
    press(page.get_by_role("dialog"), "Revoke")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    sign_in(page, TOKEN)


def test_the_reference_works_with_no_other_host(page):
    page.goto("/docs")
    page.get_by_text("Cancel Job").click()
    press(page, "Try it out")
    page.get_by_placeholder("job_id").fill("none")
    press(page, "Execute")
    expect(page.locator(".live-responses-table")).to_contain_text("there is no such job")


def test_pages_fit_a_phone_and_keep_the_chosen_theme(page, service):
    job = service.compile(exp_of(8, name="a_name_that_is_rather_long_" * 2)).json()
    page.set_viewport_size(PHONE)
    page.goto("/")
    page.get_by_label("Switch between light and dark").click()
    own = (f"jobs/{job['id']}", f"artifacts/{job['artifact']['id']}")
    for name in ("", "compile?op=onnx.Conv", "compile?custom=true", "convert", "jobs", "cache", "tokens", *own):
        page.goto(f"/dashboard/{name}")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
        for button in page.locator("td :is(button, a)").all():
            box = button.bounding_box()
            assert box["x"] + box["width"] <= 360 - 32, (name, button.text_content())
    assert re.match(r"rgb\(1\d, 1\d, 2\d\)", page.evaluate("getComputedStyle(document.body).backgroundColor"))
