"""Lists and filters with a thousand jobs stored, and with a million."""

import json
import statistics
import time

import psycopg

from benchmarks import harness
from benchmarks.production.timing import Connection
from service.store.models import first_id_at
from tests.support.cluster import Cluster

FEW, MANY, MANY_ARTIFACTS = 1000, 1_000_000, 100_000
TURNS = 40

# The first thousand rows are the same in both, and hold all the rare values: the worst case for the newest first.
_ID = "lpad(to_hex(%(start)s + {}), 14, '0')"
_ARTIFACTS = f"""
INSERT INTO artifacts (id, request_key, toolchain, kind, op, target, name, sha256, size, created_at, used_at,
                       build_seconds, manifest, pinned)
SELECT {_ID.format("n")}, md5(n::text), '', 'compile', CASE WHEN rare THEN 'pow' ELSE 'exp' END,
       CASE WHEN rare THEN 'aarch64' ELSE 'x86-64-v3' END, 'op', '', 20000, %(now)s, %(now)s, 1, %(manifest)s, rare
FROM generate_series(1, %(artifacts)s) n, LATERAL (SELECT n <= {FEW} AND mod(n, 10) = 0 AS rare) r
"""
_SHAPES = "INSERT INTO artifact_shapes SELECT CASE WHEN pinned THEN '7x7' ELSE '8x128' END, id FROM artifacts"
_JOBS = f"""
INSERT INTO jobs (id, kind, status, request_key, cached, artifact_id, attempts, created_at, finished_at)
SELECT {_ID.format("n")}, CASE WHEN n <= {FEW} AND mod(n, 2) = 0 THEN 'convert' ELSE 'compile' END,
       CASE WHEN n <= {FEW} AND mod(n, 5) = 0 THEN 'cancelled' ELSE 'succeeded' END, md5(n::text), false,
       {_ID.format("1 + mod(n, %(artifacts)s)")}, 1, %(now)s, %(now)s
FROM generate_series(1, %(jobs)s) n
"""
PATHS = (
    "/jobs",
    "/jobs?cursor={middle}",
    "/jobs?status=succeeded",
    "/jobs?status=cancelled",
    "/jobs?status=running",
    "/jobs?kind=convert",
    "/jobs?kind=convert&status=succeeded",
    "/artifacts",
    "/artifacts?op=pow",
    "/artifacts?op=exp&shape=8x128",
    "/artifacts?shape=7x7",
    "/artifacts?target=aarch64",
    "/artifacts?pinned=true",
)


def _fill(cluster: Cluster, jobs: int, artifacts: int) -> str:
    """The id of the job in the middle."""
    start = int(first_id_at(time.time() - 3600), 16)
    manifest = json.dumps({"name": "op", "inputs": [{"name": "x", "shape": [8, 128], "dtype": "float32"}]})
    values = {"start": start, "now": time.time(), "jobs": jobs, "artifacts": artifacts, "manifest": manifest}
    with psycopg.connect(cluster.database_url, autocommit=True) as connection:
        connection.execute("INSERT INTO blobs VALUES ('', 0)")
        for statement in (_ARTIFACTS, _SHAPES, _JOBS):
            connection.execute(statement, values)
        connection.execute("ANALYZE")
    return f"{start + jobs // 2:014x}"


def measure(few: Cluster, many: Cluster) -> None:
    middles = [_fill(few, FEW, FEW), _fill(many, MANY, MANY_ARTIFACTS)]
    connections = [Connection(few), Connection(many)]
    columns = (f"{FEW:,} jobs and artifacts", f"{MANY:,} jobs, {MANY_ARTIFACTS:,} artifacts")
    harness.print_header("A page of a list, in milliseconds", "request", *columns, "ratio")
    for path in PATHS:
        asked = [(each, path.format(middle=middle)) for each, middle in zip(connections, middles, strict=True)]
        assert len({len(connection.call(url)["items"]) for connection, url in asked}) == 1
        turns = [[connection.seconds(url) for connection, url in asked] for _ in range(TURNS)]
        small, large = map(statistics.median, zip(*turns, strict=True))
        harness.print_row(
            f"`{path.format(middle='...')}`", f"{small * 1e3:.1f}", f"{large * 1e3:.1f}", f"{large / small:.2f}"
        )
