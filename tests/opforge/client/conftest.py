import pytest


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """In an empty folder, with a URL that no command can reach a real service by."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPFORGE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OPFORGE_URL", "http://service.invalid")
    for name in ("OPFORGE_TOKEN", "OPFORGE_ADMIN_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr("opforge.client.transport.time.sleep", taken.append)
    return taken


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*_):
        pytest.fail("a request was sent")

    monkeypatch.setattr("httpx.HTTPTransport.handle_request", refuse)
