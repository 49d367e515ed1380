"""Start the real `opforge` command, and talk to it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import eventually

OPFORGE = Path(sys.executable).parent / "opforge"
PLUGIN = Path(__file__).parent / "plugin"


def is_alive(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def descendants(pid: int) -> list[int]:
    """Children before grandchildren."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for known in found:
        found += [child for child, parent in parents.items() if parent == known]
    return found[1:]


def kill(*pids: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def exp_of(size: int, **options: Any) -> dict[str, Any]:
    return {"op": "exp", "inputs": [{"shape": [size]}], **options}


class Command:
    def __init__(self, home: Path, *arguments: str, cwd: Path | None = None, **settings: Any) -> None:
        home.mkdir(exist_ok=True)
        self.home, self.log = home, home / f"output-{time.time_ns()}.txt"
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("OPFORGE_")}
        self.environment |= {"OPFORGE_HOME": str(home), **{name: str(value) for name, value in settings.items()}}
        self.database_url = self.environment.get("OPFORGE_DATABASE_URL", f"sqlite:///{home}/opforge.db")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [OPFORGE, *arguments], env=self.environment, cwd=cwd, stdout=log, stderr=log, start_new_session=True
            )

    def records(self) -> list[dict[str, Any]]:
        """The log's JSON lines."""
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1] if line.startswith("{")]

    def kill(self) -> None:
        """With all that it started, as when the machine loses power."""
        kill(self.process.pid, *descendants(self.process.pid))
        self.process.wait()

    def stop(self) -> int:
        """As Ctrl-C does."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Client:
    url: str
    http: httpx.Client

    def client(self, token: str) -> httpx.Client:
        return httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {token}"}, timeout=150)

    def compile(self, spec: Any, wait: float = 120) -> httpx.Response:
        return self.http.post("/compile", json=spec, params={"wait": wait})

    def job(self, job_id: str, wait: float = 0) -> Any:
        return self.http.get(f"/jobs/{job_id}", params={"wait": wait}).json()

    def workers(self) -> list[dict[str, Any]]:
        return self.http.get("/workers").json()["items"]

    def metrics(self) -> dict[str, float]:
        """By names such as `jobs:queued`, where the labels follow the colons."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {":".join([each.name.removeprefix("opforge_"), *each.labels.values()]): each.value for each in samples}

    def start_hanging_build(self, **options: Any) -> tuple[str, list[int]]:
        """The job's id, and the processes of its build. It goes on when the second is killed."""
        job_id = self.compile(exp_of(7003, **options), wait=0).json()["id"]
        return job_id, self.hanging_processes(job_id)

    def hanging_processes(self, job_id: str, attempt: int = 1) -> list[int]:
        found = eventually(
            lambda: re.findall(r"processes (\d+) (\d+)", self.http.get(f"/jobs/{job_id}/log").text)[attempt - 1 :]
        )
        return [int(pid) for pid in found[0]]


class Server(Command, Client):
    def __init__(self, home: Path, workers: int = 1, **settings: Any) -> None:
        super().__init__(home, "serve", "--port", "0", "--workers", str(workers), **settings)
        eventually(lambda: "curl" in self.log.read_text() or self.process.poll() is not None, seconds=150)
        assert self.process.poll() is None, self.log.read_text()
        self.url = re.findall(r"http://127\.0\.0\.1:\d+", self.log.read_text())[0]
        self.http = self.client(settings.get("OPFORGE_ADMIN_TOKEN") or (home / "admin-token").read_text().strip())
