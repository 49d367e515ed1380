"""Headless Chromium for tests. Outside CI, a test that needs it is skipped where it is not installed."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.fixtures import require

# Without these, Chromium calls its maker's hosts as it starts.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def launch(playwright):
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu", *OFFLINE])


# Playwright holds the thread's event loop while it runs, so it must not outlive the module that uses it.
@pytest.fixture(scope="module")
def browser():
    require("chromium")
    with sync_playwright() as playwright:
        yield launch(playwright)
