"""An uncached op against a fresh process with stock TVM, and a cache hit against `/healthz`, on a real service."""

import http.client
import json
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from sqlalchemy import insert, select

from benchmarks import harness
from service.store.database import connect
from service.store.models import Artifact, ArtifactShape, Job, new_id

STORED_ARTIFACTS = 100_000
BUILDS, REQUESTS = 7, 3000

STOCK_TVM = """
import sys, tvm
from tvm import te, topi
inputs = [te.placeholder(shape) for shape in {shapes}]
target = tvm.target.Target({{"kind": "llvm", "mcpu": "{target}"}})
tvm.compile(te.create_prim_func([*inputs, {compute}(*inputs)]), target=target).export_library(sys.argv[1])
"""
# op, its twin in stock TVM, and the input shapes for the nth build
OPS: list[tuple[str, str, Any]] = [
    ("exp", "topi.exp", lambda n: [[40_000 + n]]),
    ("pow", "topi.power", lambda n: [[1000, 1000 + n]] * 2),
    ("batch_matmul", "topi.nn.matmul", lambda n: [[250 + n, 256], [256, 250]]),
]


@contextmanager
def _running_service(home: Path) -> Iterator[httpx.Client]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPFORGE_")}
    command = [str(Path(sys.executable).parent / "opforge"), "serve", "--port", "0"]
    with subprocess.Popen(
        command,
        env=environment | {"OPFORGE_HOME": str(home)},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as server:
        try:
            assert server.stdout is not None
            (url,) = re.findall(r"http://[0-9.:]+", server.stdout.readline())
            headers = {"Authorization": f"Bearer {(home / 'admin-token').read_text().strip()}"}
            yield httpx.Client(base_url=url, headers=headers, timeout=120)
        finally:
            server.terminate()


def _median_seconds(runs: Mapping[str, harness.Run], turns: int) -> list[float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(turns):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return [statistics.median(each) for each in times.values()]


def _uncached(client: httpx.Client, home: Path, op: str, compute: str, shapes: Any) -> None:
    ours, theirs = iter(range(BUILDS)), iter(range(BUILDS))

    def post() -> None:
        spec = {"op": op, "inputs": [{"shape": shape} for shape in shapes(next(ours))]}
        reply = client.post("/compile?wait=60", json=spec, headers={"Accept": "application/zip"}).raise_for_status()
        assert reply.headers["X-Opforge-Cached"] == "false"

    def stock() -> None:
        script = STOCK_TVM.format(shapes=shapes(next(theirs)), target=harness.target(), compute=compute)
        subprocess.run([sys.executable, "-c", script, home / "stock.so"], check=True)

    served, fresh = _median_seconds({"opforge": post, "stock": stock}, BUILDS)
    harness.print_row(f"{op} {shapes(0)[0]}", f"{served * 1e3:.0f}", f"{fresh * 1e3:.0f}", f"{served / fresh:.2f}")


def _fill_cache(home: Path) -> None:
    """Copies of a real artifact's rows and its job's, under other keys."""
    with connect(f"sqlite:///{home}/opforge.db").begin() as connection:
        artifact, job = (connection.execute(select(model.__table__)).mappings().all()[0] for model in (Artifact, Job))
        keys = [{"id": new_id(time.time()), "request_key": secrets.token_hex(32)} for _ in range(STORED_ARTIFACTS)]
        connection.execute(insert(Artifact), [{**artifact, **key} for key in keys])
        connection.execute(insert(Job), [{**job, **key} for key in keys])
        connection.execute(
            insert(ArtifactShape), [{"shape": str(n), "artifact_id": key["id"]} for n, key in enumerate(keys)]
        )


def _hits(client: httpx.Client) -> None:
    body = json.dumps({"op": "exp", "inputs": [{"shape": [40_000]}]}).encode()
    bare = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    assert client.post("/compile", content=body).json()["cached"]

    def with_httpx(method: str, path: str, content: bytes | None) -> None:
        client.request(method, path, content=content).raise_for_status()

    def with_http_client(method: str, path: str, content: bytes | None) -> None:
        bare.request(method, path, content, {"Authorization": client.headers["Authorization"]})
        reply = bare.getresponse()
        assert reply.read() and reply.status == 200

    for name, send in (("httpx", with_httpx), ("http.client", with_http_client)):
        runs = {"hit": partial(send, "POST", "/compile", body), "health": partial(send, "GET", "/healthz", None)}
        hit, health = _median_seconds(runs, REQUESTS)
        harness.print_row(name, f"{hit * 1e6:.0f}", f"{health * 1e6:.0f}", f"{hit / health:.2f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, _running_service(home := Path(folder)) as client:
        harness.print_header("An uncached op, in milliseconds", "op", "POST to verified bundle", "stock TVM", "share")
        for op in OPS:
            _uncached(client, home, *op)
        _fill_cache(home)
        harness.print_header(
            f"A cache hit among {STORED_ARTIFACTS:,}, in microseconds", "client", "hit", "/healthz", "ratio"
        )
        _hits(client)
