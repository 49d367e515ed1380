"""What a user does on the pages."""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

from playwright.sync_api import expect

from tests.e2e.dashboard.conftest import TOKEN
from tests.support.fixtures import require

MARKUP = "<img src=x onerror=alert(1)>"


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def confirm(page, name):
    press(page, name)
    page.get_by_role("dialog").get_by_role("button", name=name).click()


def shell(lines, folder):
    require("curl")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {"OPFORGE_TOKEN": TOKEN, "PATH": path}
    return subprocess.check_output(["sh", "-ec", lines], cwd=folder, env=environment, text=True)


def open_artifact(page, folder):
    """From its job's page. Gives the zip, which it unpacks."""
    page.get_by_role("link", name="Open the artifact").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        archive.extractall(folder)
    return Path(download.value.path()).read_bytes()


def choose(page, files):
    chosen = [{"name": name, "mimeType": "application/octet-stream", "buffer": data} for name, data in files.items()]
    page.locator("[type=file]").first.set_input_files(chosen)


def in_curl_line(page):
    """Its JSON, once the form is whole."""
    expect(page.locator("#curl")).to_contain_text("curl --fail")
    return json.loads(shlex.split(page.locator("#curl").text_content())[-1].removeprefix("options="))


def built(page, service, button):
    """Press it, and give the job, which must succeed."""
    press(page, button)
    page.wait_for_url("**/dashboard/jobs/*")
    job = service.job(page.url.rpartition("/")[2], wait=120)
    assert job["status"] == "succeeded", job["error"]
    return job
