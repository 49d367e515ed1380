import pytest
from playwright.sync_api import expect

from tests.support.browser import browser  # noqa: F401 - a fixture
from tests.support.running import PLUGIN, Server

TOKEN = "the-admin-token-of-these-tests"
# A busy machine may take this long over a build.
PATIENCE_MS = 120_000
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 360, "height": 640}

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), PYTHONPATH=PLUGIN, OPFORGE_ADMIN_TOKEN=TOKEN) as running:
        yield running


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


@pytest.fixture(scope="module")
def tab(browser, service):  # noqa: F811
    """One for all tests, as a new one takes a process."""
    with browser.new_context(base_url=service.url, reduced_motion="reduce") as context:
        context.set_default_timeout(PATIENCE_MS)
        opened = context.new_page()
        opened.goto("/")
        sign_in(opened, TOKEN)
        yield opened


@pytest.fixture
def page(tab, service):
    """Signed in as an admin. A script's error, a breach of the policy or a call to another host fails the test."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Content Security Policy" in line.text and faults.append(line.text),
        "request": lambda sent: sent.url.startswith((service.url, "data:", "blob:")) or faults.append(sent.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    # A page that is still open could save its draft again.
    tab.goto("/static/icon.svg")
    tab.evaluate("localStorage.clear(), sessionStorage.clear()")
    tab.set_viewport_size(DESKTOP)
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults
