"""The Convert form is the one truth, and survives. Its pre-check draws the model."""

import json
import re

import numpy as np
from playwright.sync_api import expect

from tests.e2e.dashboard.acting import MARKUP, built, choose, in_curl_line, press
from tests.support.building import parse_model
from tests.support.formats import caffe_building as caffe
from tests.support.formats import tensorflow_files as tf

NET = "net (float[1,3,2,2] x) => (float[1,3,2,2] y) { a = Relu(x) b = Neg(a) y = %s(b) }"
MEAN = [{"name": "x", "preprocess": {"mean": [1, 2, 3]}}]


def drop(page, model):
    page.goto("/dashboard/convert")
    choose(page, {"net.onnx": model.SerializeToString()})


def subtract_mean(page):
    page.get_by_text("Preprocessing").click()
    page.get_by_label("Subtract the mean").fill("1, 2, 3")


def in_graph(page, label):
    return page.locator("#graph svg").get_by_label(label, exact=True)


def test_settings_outlast_a_cut_and_another_file(page, service):
    drop(page, parse_model(NET % "Abs"))
    subtract_mean(page)
    page.get_by_label("End at").fill("b")
    press(page, "Check again")
    expect(page.get_by_label("b", exact=True)).to_be_checked()
    assert in_curl_line(page)["inputs"] == MEAN
    choose(page, {"notes.txt": b"about the model"})
    expect(page.locator("#curl")).to_contain_text("notes.txt")
    expect(page.get_by_label("Subtract the mean")).to_have_value("1, 2, 3")

    in_graph(page, "Tensor a").click()
    press(page, "Start here")
    expect(page.locator("#idle")).to_contain_text("Your settings for x are kept")
    press(page, "Do not start here")
    expect(page.locator("#idle")).to_be_hidden()
    request = built(page, service, "Convert")["artifact"]["manifest"]["request"]
    assert (request["inputs"][0]["preprocess"]["mean"], request["outputs"]) == ([1, 2, 3], ["b"])


def test_back_a_reload_and_convert_again_bring_the_form(page, service):
    drop(page, parse_model(NET % "acme.Odd"))
    subtract_mean(page)
    options = in_curl_line(page)
    press(page, "Convert")
    expect(page.locator(".note.bad #stub")).to_contain_text('@maps("onnx", "acme.Odd")')
    for come_back in (page.go_back, page.reload, page.go_forward):
        come_back()
        if come_back == page.go_forward:
            page.get_by_role("link", name="Convert again").click()
        expect(page.get_by_label("Subtract the mean")).to_have_value("1, 2, 3")
        expect(page.locator("#report")).to_contain_text("blocked by 1 node")
        assert in_curl_line(page) == options
    in_graph(page, "Tensor b").click()
    press(page, "End here")
    expect(page.locator("#report")).to_contain_text("C library: converts")
    assert built(page, service, "Convert")["artifact"]["manifest"]["outputs"][0]["name"] == "b"


def test_a_variant_keeps_the_steps_of_a_frame(page, service):
    model = parse_model("net (float[1,3,4,4] x) => (y) { y = Relu(x) }")
    steps = {"pixel_format": "NV12", "size": [8, 12], "resize": "linear", "padding": {"top": 1}, "mean": [3]}
    options = {"inputs": [{"name": "x", "preprocess": steps}], "to": "onnx"}
    files = {"files": ("net.onnx", model.SerializeToString())}
    job = service.http.post("/convert?wait=120", files=files, data={"options": json.dumps(options)}).json()
    page.goto(f"/dashboard/jobs/{job['id']}")
    page.get_by_role("link", name="Convert again").click()
    expect(page.locator("#report")).to_contain_text("converts")
    assert built(page, service, "Convert")["artifact"]["id"] == job["artifact"]["id"]


def test_a_request_from_elsewhere_comes_back_whole(page, service):
    ports = "(float[N,M] x, float[2] past, int64 k) => (float[N,M] y, float[2] present)"
    model = parse_model(f"net {ports} {{ f = Cast<to=1>(k) y = Mul(x, f) present = Add(past, f) }}")
    options = """{"inputs": [{"name": "k", "value": 9007199254740993}, {"name": "x", "shape": ["n", "M"],
        "dtype": "float16"}], "dims": {"n": {"max": 8, "step": 2}, "M": 3}, "output_dtype": {"y": "float64"},
        "state": [{"input": "past", "output": "present"}], "verify": false, "name": "kept"}"""
    files = {"files": ("net.onnx", model.SerializeToString())}
    job = service.http.post("/convert?wait=120", files=files, data={"options": options}).json()
    for address, link in ((f"jobs/{job['id']}", "Convert again"), (f"artifacts/{job['artifact']['id']}", "variant")):
        page.goto(f"/dashboard/{address}")
        page.get_by_role("link", name=link).click()
        assert built(page, service, "Convert")["artifact"]["id"] == job["artifact"]["id"]


def test_a_file_that_the_service_lacks_is_asked_for_and_the_settings_stay(page):
    page.goto("/dashboard/convert")
    choose(page, {"net.onnx": b"not yet a model"})
    expect(page.locator("#checking .bad")).to_be_visible()
    page.get_by_label("End at").fill("a")
    page.reload()
    expect(page.locator("#checking")).to_contain_text('Drop "net.onnx" above once more')
    choose(page, {"net.onnx": parse_model(NET % "Abs").SerializeToString()})
    assert in_curl_line(page)["outputs"] == ["a"]

    # As when the service has dropped its copy.
    forget = "for (const [key, text] of Object.entries(sessionStorage)) sessionStorage[key] = text.replace(%s, '%s')"
    page.evaluate(forget % ("/[0-9a-f]{64}/", "0" * 64))
    page.reload()
    press(page, "Convert")
    expect(page.locator("#outcome")).to_contain_text('Drop "net.onnx" above once more')
    expect(page.get_by_label("End at")).to_have_value("a")


def test_a_model_that_must_be_cut_shows_where(page, service):
    """As the keyword spotters are, which start from a WAV file's bytes."""
    wav = tf.node("wav Placeholder", dtype=np.dtype("object"), shape=())
    page.goto("/dashboard/convert")
    choose(page, tf.frozen(wav, *tf.nodes("decoded DecodeWav wav; Mfcc Mfcc decoded; scores Relu Mfcc")))
    expect(page.locator("#checking")).to_contain_text("pick one in the graph, or name it under “Start at”")
    in_graph(page, "Tensor Mfcc").click()
    press(page, "Start here")
    expect(page.get_by_label("Start at")).to_have_value("Mfcc")
    expect(in_graph(page, "DecodeWav decoded")).to_have_class(re.compile("left-out"))
    page.get_by_label("Shape of Mfcc").fill("1, 49, 10")
    inputs = built(page, service, "Convert")["artifact"]["manifest"]["inputs"]
    assert [(each["name"], each["shape"]) for each in inputs] == [("Mfcc", [1, 49, 10])]


def test_a_check_passes_a_build_and_is_shown_by_what_it_found(page, service):
    blocker, _ = service.start_hanging_build(name="before_the_check")
    layers = [caffe.layer("act", "ReLU", "x", "x"), caffe.layer(MARKUP, "Swash", "x", "y")]
    page.goto("/dashboard/convert")
    choose(page, caffe.files(caffe.input_layer("x", [1, 4]) + "".join(layers)))
    expect(page.locator("#stub")).to_contain_text('@maps("caffe", "Swash")')
    assert service.job(blocker)["status"] == "running"
    service.http.post(f"/jobs/{blocker}/cancel")
    expect(in_graph(page, f"Swash {MARKUP}, refused")).to_have_class(re.compile("refused"))
    page.locator("[data-part=canvas]").press("ArrowUp")
    press(page, "End here")
    expect(page.locator("#report")).to_contain_text("C library: converts")

    page.goto("/dashboard/jobs")
    expect(page.locator("tbody tr").first).to_contain_text("all converts")
    page.locator("tbody tr").nth(1).get_by_role("link").click()
    expect(page.locator("h1 .badge.bad")).to_have_text("found faults")
    expect(page.locator("#stub")).to_contain_text("Swash")


def test_a_graph_of_5000_nodes_is_searched_and_cut(page):
    blocks = (f"a{n} = Relu(t{n}) b{n} = Neg(t{n}) c{n} = Mul(a{n}, x) t{n + 1} = Add(c{n}, b{n})" for n in range(1250))
    text = " ".join(blocks).replace("b1200 = Neg", "b1200 = acme.Odd").replace("(t0)", "(x)")
    page.goto("/dashboard/convert")
    page.get_by_label("End at").evaluate(
        "box => { box.value = 't1'; box.dispatchEvent(new Event('input', { bubbles: true })) }"
    )
    choose(page, {"deep.onnx": parse_model(f"net (float[2] x) => (float[2] t1250) {{ {text} }}").SerializeToString()})
    expect(page.locator("[data-part=count]")).to_contain_text("5,000 nodes in")
    page.get_by_label("Find a node or a tensor").fill("t1100")
    page.keyboard.press("Enter")
    expect(in_graph(page, "Tensor t1100")).to_have_class(re.compile("picked"))
    assert page.locator("#graph .node").count() <= 140
    page.get_by_role("button", name="Section 1", exact=True).click()
    in_graph(page, "Tensor t3").click()
    press(page, "End here")
    expect(page.locator("#report")).to_contain_text("12 nodes")
    assert in_curl_line(page)["outputs"] == ["t3"]


def test_two_precisions_are_told_apart_compared_and_drawn_with_their_profiles(page, service):
    model = parse_model("net (float[64,256] x) => (y) { a = MatMul(x, w) y = Softmax(a) }", w=(256, 256))
    files = {"files": ("Twin_100%.onnx", model.SerializeToString())}
    for options in ('{"profile": true}', '{"profile": true, "precision": "int8"}'):
        service.http.post("/convert?wait=120", files=files, data={"options": options}).raise_for_status()
    page.goto("/dashboard/jobs")
    expect(page.locator("tbody tr").first).to_contain_text(re.compile(r"64.256 float32\s+onnx\s+int8\s+profiled"))
    page.goto("/dashboard/cache?name=%25")
    expect(page.get_by_text("No artifact matches")).to_be_visible()
    page.goto("/dashboard/cache?name=WIN_1")
    expect(page.locator("tbody .traits")).to_have_text(["onnx int8 profiled", "onnx profiled"])
    page.get_by_role("link", name="Compare").last.click()
    page.get_by_role("link", name="Compare with this").click()
    expect(page.locator("#key tbody :is(th, td)")).to_have_text(["precision", "\N{EN DASH}", '"int8"'])
    expect(page.locator("#speed tr", has_text="A run")).to_contain_text(re.compile(r"\d.+s.*\d.+s", re.S))
    expect(page.locator("#size tr", has_text="The zip").locator("td").last).to_contain_text("smaller")
    expect(page.locator("#accuracy tr", has_text="Cosine of y")).to_contain_text("0.99")

    page.locator("h2 a").first.click()
    page.get_by_role("link", name="Graph", exact=True).click()
    press(page, "Next slowest node")
    expect(page.locator("[data-part=details]")).to_contain_text("% of a run, in")
    heats = page.locator("#graph .node").evaluate_all("all => all.map(each => +each.style.getPropertyValue('--heat'))")
    assert len(heats) == 2 and 0 < min(heats) <= max(heats) == 1
