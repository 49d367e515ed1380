"""The Compile form is the one truth, and survives."""

import re

import pytest
from playwright.sync_api import expect

from tests.e2e.dashboard.acting import built, in_curl_line, press
from tests.e2e.dashboard.conftest import TOKEN, sign_in
from tests.support.running import exp_of

MINE = "def mine(left, right, *, by=2):\n    return left * by + right\n"
HUAWEI = """\
import te.lang.cce
from te import tvm
from topi import generic


def double(shape, dtype, kernel_name="double", **more):
    x = tvm.placeholder(shape, name="x", dtype=dtype)
    y = te.lang.cce.vmuls(x, more["by"])
    te.lang.cce.cce_build_code(generic.auto_schedule(y), {"name": kernel_name, "tensor_list": [x, y]})


def other(shape):
    raise ValueError("this one is not meant")
"""


def write_mine(page):
    page.goto("/dashboard/compile?custom=true")
    page.get_by_label("Source").fill(MINE)
    page.get_by_label("Shape of left").fill("3")
    page.get_by_label("Shape of right").fill("2, 3")
    page.locator("[name='attrs.by']").fill("5")
    return in_curl_line(page)


def assert_is_mine(page, spec):
    expect(page.get_by_label("Source")).to_have_value(MINE)
    expect(page.get_by_label("Shape of right")).to_have_value("2, 3")
    expect(page.get_by_label("Shape of a")).to_have_count(0)
    assert in_curl_line(page) == spec


def test_back_brings_the_source_its_fields_and_its_curl_line(page, service):
    spec = write_mine(page)
    with page.expect_request("**/compile") as sent:
        built(page, service, "Compile")
    assert sent.value.post_data_json == spec and spec["attrs"] == {"by": 5}
    page.go_back()
    assert_is_mine(page, spec)


def test_a_draft_outlasts_a_reload_and_a_sign_in_but_holds_no_token(page, service):
    spec = write_mine(page)
    page.reload()
    assert_is_mine(page, spec)
    guard = page.locator("meta[name=csrf-token]").get_attribute("content")
    stranger = service.http.post("/tokens", json={"name": "n", "scopes": ["build"], "project": "another"}).json()
    for token, sees_it in ((stranger["token"], False), (TOKEN, True)):
        press(page, "Sign out")
        page.goto("/dashboard/compile?custom=true")
        sign_in(page, token)
        assert (in_curl_line(page) == spec) == sees_it
    kept = page.evaluate("JSON.stringify([{ ...localStorage }, { ...sessionStorage }])")
    assert "def mine" in kept and not any(secret in kept for secret in (TOKEN, stranger["token"], guard))

    with page.context.new_page() as another_tab:
        another_tab.goto(page.url)
        assert_is_mine(another_tab, spec)
        another_tab.get_by_label("Shape of right").fill("9")
    page.reload()
    assert_is_mine(page, spec)
    press(page, "Start over")
    expect(page.get_by_label("Shape of a")).to_have_value("128, 64")
    press(page, "Undo")
    assert_is_mine(page, spec)


def test_values_follow_names_and_rows_outlast_an_edit(page):
    write_mine(page)
    page.get_by_label("Source").fill("def mine(right, left, *rest):\n    return right + left + rest[0]")
    page.get_by_label("Shape of rest[0]").fill("4")
    for row, size in ((1, "5"), (2, "6")):
        press(page, "Add an input")
        page.get_by_label(f"Shape of rest[{row}]").fill(size)
    page.get_by_label("Source").fill("def mine(right, left, *rest:")
    expect(page.locator(".editor .bad")).to_have_count(1)
    expect(page.locator("#curl")).to_have_text(re.compile("^# "))
    page.get_by_label("Source").fill("def renamed(right, left, *others):\n    return right")
    press(page, "Remove others[1]")
    spec = in_curl_line(page)
    assert [each["shape"] for each in spec["inputs"]] == [[2, 3], [3], [4], [6]] and "attrs" not in spec


def test_rows_outlast_a_change_of_opset_and_none_is_dropped_in_silence(page, service):
    page.goto("/dashboard/compile?op=onnx.Sum")
    page.get_by_label("Shape of data_0[0]").fill("2")
    for _ in range(2):
        press(page, "Add an input")
    page.get_by_label("Shape of data_0[1]").fill("2")
    page.get_by_label("Opset").fill("8")
    press(page, "Compile")
    expect(page.get_by_label("Shape of data_0[2]")).to_be_focused()
    page.get_by_label("Shape of data_0[2]").fill("2")
    manifest = built(page, service, "Compile")["artifact"]["manifest"]
    assert (len(manifest["inputs"]), manifest["request"]["opset"]) == (3, 8)


ODD_ATTRS = {
    "source": "def odd(x, *, by: float | None = 2.0, word='a', axes=(1,), flag: bool | None = True, free=0,"
    " texts=('a',), other='b', exact=1):\n    return onnx.Neg(x)",
    "attrs": {"by": None, "word": "", "axes": [], "flag": None, "texts": ["[", ""], "other": "null", "exact": 1.0},
    "inputs": [{"shape": []}],
    "opset": 13,
    "verify": False,
}


@pytest.mark.parametrize("link", ["Build a variant", "Profile it"])
def test_a_variant_keeps_null_and_empty_attrs(page, service, link):
    artifact = service.compile(ODD_ATTRS).json()["artifact"]
    page.goto(f"/dashboard/artifacts/{artifact['id']}")
    page.get_by_role("link", name=link).click()
    in_curl_line(page)
    page.reload()
    job = built(page, service, "Compile")
    wanted = artifact["manifest"]["request"] | {"profile": link == "Profile it"}
    assert repr(job["artifact"]["manifest"]["request"]) == repr(wanted)
    assert job["cached"] == (link == "Build a variant")


def test_a_refused_target_does_not_hide_the_other(page):
    page.goto("/dashboard/compile?op=exp")
    page.get_by_label("Shape of x").fill("11")
    page.get_by_label("TVM module").check()
    page.get_by_role("checkbox", name="wasm32").check()
    press(page, "Compile")
    expect(page.locator("#outcome")).to_contain_text("wasm32 was refused")
    expect(page.locator("#outcome")).to_contain_text("choose a C library as the result")
    page.get_by_role("link", name="was accepted: see its job").click()
    expect(page.get_by_role("link", name="Open the artifact")).to_be_visible()


@pytest.mark.parametrize("options", [{"target": "macos-arm64"}, {"verify": False}])
def test_verify_has_no_tick_unless_it_ran(page, service, options):
    page.goto(f"/dashboard/jobs/{service.compile(exp_of(12, **options)).json()['id']}")
    expect(page.locator(".stages .done")).to_have_text([f"{x}: done" for x in ("Queue", "Compile", "Link", "Pack")])
    expect(page.locator(".stages .skipped")).to_have_text(re.compile(r"Verify\s*not run"))
    expect(page.locator(".note.warn")).to_contain_text("Not verified")
    expect(page.locator(".note.warn")).not_to_contain_text('"verify"')


def test_the_samples_of_tvm_code_build_and_a_schedule_is_timed_beside_ours(page, service):
    page.goto("/dashboard/compile?custom=true")
    press(page, "TE")
    assert built(page, service, "Compile")["artifact"]["manifest"]["verification"]["covers"] == "source"
    page.go_back()
    for _ in range(2):
        press(page, "TE with a schedule")
        in_curl_line(page)
        expect(page.locator("[name='attrs.alpha']")).to_have_count(0)
    built(page, service, "Compile")
    page.get_by_role("link", name="Open the artifact").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("TVM code")
    expect(page.locator("#schedules")).to_contain_text(re.compile(r"as fast.*Your schedule.*s,.*opforge's.*s,", re.S))


def test_a_huawei_file_with_an_entry_free_attrs_and_a_fault(page, service):
    page.goto("/dashboard/compile?custom=true")
    page.get_by_label("Source").fill(HUAWEI)
    press(page, "Switch to TVM code")
    page.locator("[name='attrs.shape']").fill("(4,)")
    press(page, "Compile")
    expect(page.locator(".editor li").nth(12)).to_have_class("bad")
    expect(page.locator("#reading")).to_contain_text("this one is not meant")
    page.get_by_label("Entry").fill("double")
    page.locator("[name='attrs.dtype']").fill("float16")
    press(page, "Add an attribute")
    page.get_by_label("Name of other attribute 1").fill("by")
    page.get_by_label("Value of other attribute 1").fill("2.0")
    spec = in_curl_line(page)
    assert (spec["attrs"], "inputs" in spec) == ({"shape": [4], "dtype": "float16", "by": 2.0}, False)
    artifact = built(page, service, "Compile")["artifact"]

    page.goto(f"/dashboard/artifacts/{artifact['id']}")
    page.get_by_role("link", name="Profile it").click()
    assert in_curl_line(page) == spec | {"profile": True}
    service.http.put("/ops/doubled", json={"source": HUAWEI, "entry": "double"}).raise_for_status()
    page.goto("/dashboard/compile?op=doubled")
    expect(page.locator("[name='attrs.dtype']")).to_be_visible()
    expect(page.get_by_role("button", name="Add an attribute")).to_be_visible()


def test_a_token_without_the_scope_is_told_before_it_sends(page, service):
    token = service.http.post("/tokens", json={"name": "builder", "scopes": ["build"]}).json()["token"]
    with page.context.browser.new_page(base_url=service.url) as other:
        other.goto("/dashboard/compile?custom=true")
        sign_in(other, token)
        warning = other.get_by_text("Your token cannot send TVM code")
        expect(warning).to_be_hidden()
        press(other, "TE")
        expect(warning).to_be_visible()
        press(other, "Compile")
        expect(other.locator("#outcome")).to_contain_text("TVM code means real Python, and sending that needs the")
