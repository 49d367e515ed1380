"""The API's memory while a large file goes up and comes down. No worker takes part: the upload is made an artifact."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import psycopg

from benchmarks import harness
from benchmarks.memory import status_bytes
from benchmarks.production.timing import Connection
from tests.support.cluster import Cluster

FILE_BYTES = 2**30
_AS_ARTIFACT = """
INSERT INTO artifacts (id, request_key, toolchain, kind, target, name, sha256, size, created_at, build_seconds,
                       manifest)
SELECT 'large', '', '', 'convert', 'onnx', 'large', sha256, size, 0, 0, '{}' FROM job_files
"""


@contextmanager
def _watched(cluster: Cluster, name: str, resting_bytes: int) -> Iterator[None]:
    probe, sizes, pauses, start = Connection(cluster), [], [], time.perf_counter()

    def sample() -> None:
        sizes.append(status_bytes(cluster.apis[0].process.pid, "VmRSS"))
        pauses.append(probe.seconds("/healthz"))

    with harness.sampling(sample, 0.05):
        yield
    growth = (max(sizes) - resting_bytes) / 1e6
    harness.print_row(name, f"{time.perf_counter() - start:.1f}", f"{growth:.0f}", f"{max(pauses) * 1e3:.0f}")


def measure(cluster: Cluster) -> None:
    path, sent, received = cluster.folder / "large.onnx", hashlib.sha256(), hashlib.sha256()
    with path.open("wb") as file:
        for chunk in map(np.random.default_rng(0).bytes, [2**20] * (FILE_BYTES // 2**20)):
            file.write(chunk)
            sent.update(chunk)
    columns = ("seconds", "the API's memory grows by, MB", "the slowest /healthz, ms")
    harness.print_header(f"A file of {FILE_BYTES / 1e9:.2f} GB", "step", *columns)
    resting_bytes = status_bytes(cluster.apis[0].process.pid, "VmRSS")
    with _watched(cluster, "upload", resting_bytes), path.open("rb") as upload:
        job = cluster.http.post("/convert", files={"files": upload}, timeout=600).raise_for_status().json()
    path.unlink()
    with psycopg.connect(cluster.database_url) as connection:
        connection.execute(_AS_ARTIFACT)
    with _watched(cluster, "download", resting_bytes), cluster.http.stream("GET", "/artifacts/large/bundle") as reply:
        for chunk in reply.iter_raw():
            received.update(chunk)
    assert received.digest() == sent.digest()
    cluster.http.post(f"/jobs/{job['id']}/cancel")
    cluster.http.delete("/artifacts/large")
