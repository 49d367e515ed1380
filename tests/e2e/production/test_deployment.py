"""docker-compose.yml: read by Compose itself, and then its commands run as plain processes."""

import itertools
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from ops.plugins import load_registry
from tests.support.running import exp_of
from tests.support.servers import free_port, program
from tests.support.waiting import eventually
from workers.verification.qemu import qemu_command
from workers.verification.verdict import NotRun

ROOT = Path(__file__).parents[3]
SECRETS = {name: secrets.token_hex(16) for name in ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "OPFORGE_ADMIN_TOKEN")}


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    """Runs `docker-compose config` on a copy, away from any .env of the checkout."""
    prefix, folder = Path(sys.prefix, "compose"), tmp_path_factory.mktemp("compose")
    found = shutil.which("docker-compose") or prefix / "bin" / "docker-compose"
    if not Path(found).exists():
        install = ["micromamba", "create", "-y", "-q", "-p", str(prefix), "-c", "conda-forge", "docker-compose"]
        if not os.environ.get("CI"):
            pytest.skip(f"needs docker-compose: {' '.join(install)}")
        subprocess.run(install, check=True)
    shutil.copy(ROOT / "docker-compose.yml", folder)

    def config(variables, settings=""):
        (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        (folder / "settings.env").write_text(settings) if settings else (folder / "settings.env").unlink(True)
        return subprocess.run([found, "config", "--format", "json"], cwd=folder, env={}, capture_output=True, text=True)

    return config


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(compose, secret):
    done = compose({name: value for name, value in SECRETS.items() if name != secret})
    assert done.returncode
    assert re.search(f"{secret}.*set it in .env", done.stderr)


def test_only_the_api_is_published_and_has_the_admin_token(compose):
    done = compose(SECRETS | {"WORKERS": 5})
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    assert [(name, port["host_ip"]) for name in services for port in services[name].get("ports", ())] == [
        ("api", "127.0.0.1")
    ]
    assert [name for name in services if SECRETS["OPFORGE_ADMIN_TOKEN"] in str(services[name])] == ["api"]
    assert [name for name in services if not {"healthcheck", "volumes"} <= services[name].keys()] == ["migrate"]
    assert services["worker"]["deploy"]["replicas"] == 5


def test_the_image_is_given_the_whole_package_and_nothing_else():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {*project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"], project["project"]["readme"]}
    needed |= {"pyproject.toml", "requirements.lock", "LICENSE"}
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert {name for line in re.findall(r"^COPY (\w.*) \S+$", dockerfile, re.M) for name in line.split()} == needed
    assert set(re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)) == needed
    assert re.search(r"^USER [1-9]", dockerfile, re.M)


def test_the_image_has_what_a_worker_asks_for_to_emulate_each_target(monkeypatch):
    (installed,) = re.findall(r"apt-get install([^&]*)", (ROOT / "Dockerfile").read_text().rpartition("FROM")[2])
    targets = [each for each in load_registry().devices["cpu"].targets if each.system == "linux" and each.emulator]
    monkeypatch.setattr(Path, "glob", lambda *_: [])
    asked = set()
    for emulator, target in itertools.product((None, "qemu"), targets):
        monkeypatch.setattr(shutil, "which", lambda _, found=emulator: found)
        with pytest.raises(NotRun) as advice:
            qemu_command(target)
        asked.add(re.findall(r"Debian's (\S+)\)", str(advice.value))[0])
    assert asked == {word for word in installed.split() if word[0].isalpha()}


class Stack(ExitStack):
    """The file's services on loopback. Only addresses and folders are changed."""

    def __init__(self, config, folder, database_url):
        super().__init__()
        self.folder, self.port = folder, free_port()
        addresses = {"postgresql://opforge@postgres:5432/opforge": database_url, "0.0.0.0": "127.0.0.1"}
        addresses |= {"5432": str(httpx.URL(database_url).port), "6379": str(free_port()), "8000": str(self.port)}
        addresses |= {"@redis": "@127.0.0.1"}
        whole_words = "|".join(rf"{re.escape(address)}\b" for address in addresses)
        self.services = json.loads(re.sub(rf"(?:\b|(?=@))(?:{whole_words})", lambda m: addresses[m[0]], config))[
            "services"
        ]

    def _popen(self, name, command):
        home = self.folder / f"{name}-{secrets.token_hex(4)}"
        home.mkdir()
        path = os.pathsep.join(
            [str(Path(sys.executable).parent), str(Path(program("initdb")).parent), os.environ["PATH"]]
        )
        environment = {"PATH": path, "OPFORGE_HOME": str(home), **self.services[name]["environment"]}
        return subprocess.Popen(command, env=environment, cwd=home)

    def start(self, name, *more):
        process = self.enter_context(self._popen(name, [*self.services[name]["command"], *more]))
        self.callback(process.terminate)
        return process

    def is_healthy(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        return self._popen(name, ["sh", "-c", *command] if kind == "CMD-SHELL" else command).wait(60) == 0


def test_its_commands_make_a_working_service(compose, postgresql, tmp_path):
    with Stack(compose(SECRETS, "OPFORGE_MAX_TENSOR_BYTES=1MB").stdout, tmp_path, postgresql.new_database()) as stack:
        assert [stack.is_healthy(name) for name in ("postgres", "redis", "api")] == [True, False, False]
        stack.start("redis", "--bind", "127.0.0.1")
        eventually(lambda: stack.is_healthy("redis"))
        assert stack.start("migrate").wait(60) == 0
        assert not stack.is_healthy("worker")
        running = [stack.start("api"), *(stack.start("worker") for _ in range(2))]

        eventually(lambda: stack.is_healthy("api"))
        token = {"Authorization": f"Bearer {SECRETS['OPFORGE_ADMIN_TOKEN']}"}
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{stack.port}", headers=token, timeout=150))
        eventually(lambda: http.get("/readyz").json().get("workers") == 2)
        assert stack.is_healthy("worker")
        assert http.get("/readyz").json()["broker"] == "up"
        artifact = http.post("/compile?wait=120", json=exp_of(5)).json()["artifact"]
        assert artifact["manifest"]["verification"]["status"] == "passed"
        assert http.post("/compile", json=exp_of(10**6)).json()["error"]["code"] == "tensor_too_large"
        assert list(tmp_path.glob("redis-*/appendonly*"))
        assert not list(tmp_path.glob("*/*.db"))

        for process in running:
            process.terminate()
        assert [process.wait(60) for process in running] == [0, 0, 0]
