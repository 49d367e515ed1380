from importlib.util import find_spec

import pytest

import opforge
from tests.support.running import Server

TOKEN = "the-exporting-clients-token"
# `make test-pytorch-client` puts torch on the path.
collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    """The variables that lead to it."""
    with Server(tmp_path_factory.mktemp("home"), OPFORGE_ADMIN_TOKEN=TOKEN) as server:
        yield {"OPFORGE_URL": server.url, "OPFORGE_TOKEN": TOKEN}


@pytest.fixture
def client(service, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in service.items():
        monkeypatch.setenv(name, value)
    with opforge.Client() as client:
        yield client
