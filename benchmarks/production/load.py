"""What a second worker gains, and what waiting clients cost."""

import itertools
import json
import math
import os
import signal
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from benchmarks import harness
from benchmarks.production.timing import Connection
from tests.support.cluster import Cluster
from tests.support.running import descendants, exp_of

TURNS = 3
BUILDS_A_TURN, BUILDING_CLIENTS = 24, 4
WAITING_CLIENTS, SECONDS_A_TURN, WAIT_SECONDS = 200, 1.5, 5

_sizes = itertools.count(2000)


def _new_op() -> dict[str, Any]:
    size = next(_sizes)
    return exp_of(size) if size % 2 else {"op": "batch_matmul", "inputs": [{"shape": [size, 32]}, {"shape": [32, 32]}]}


def _builds_a_second(cluster: Cluster, builds: int) -> float:
    def build(spec: dict[str, Any]) -> None:
        with closing(Connection(cluster)) as connection:
            job = connection.call("/compile?wait=300", spec)
        assert (job["status"], job["cached"]) == ("succeeded", False)

    start = time.perf_counter()
    with ThreadPoolExecutor(BUILDING_CLIENTS) as pool:
        list(pool.map(build, [_new_op() for _ in range(builds)]))
    return builds / (time.perf_counter() - start)


def two_workers(cluster: Cluster) -> None:
    """The second is frozen in every other turn."""
    second, one, two = descendants(cluster.hosts[1].process.pid)[0], [], []
    _builds_a_second(cluster, BUILDING_CLIENTS)
    for _ in range(TURNS):
        os.kill(second, signal.SIGSTOP)
        one.append(_builds_a_second(cluster, BUILDS_A_TURN // 2))
        os.kill(second, signal.SIGCONT)
        two.append(_builds_a_second(cluster, BUILDS_A_TURN))
    slow, fast = map(statistics.median, (one, two))
    harness.print_header("Uncached ops a second", "one worker", "two workers", "ratio")
    harness.print_row(f"{slow:.1f}", f"{fast:.1f}", f"{fast / slow:.2f}")


def waiting_clients(cluster: Cluster) -> None:
    """They wait on the back of a queue whose front keeps both workers building."""
    probe, hit = Connection(cluster), exp_of(1)
    probe.call("/compile?wait=300", hit)
    queue = [probe.call("/compile", _new_op())["id"] for _ in range(2 * WAITING_CLIENTS)]
    clients = {job_id: Connection(cluster) for job_id in queue[-WAITING_CLIENTS:]}
    times: dict[tuple[str, bool], list[float]] = defaultdict(list)

    def measure(are_waiting: bool, until: float = math.inf) -> None:
        end = min(time.monotonic() + SECONDS_A_TURN, until)
        while time.monotonic() < end:
            times["/healthz", are_waiting].append(probe.seconds("/healthz"))
            times["a cache hit", are_waiting].append(probe.seconds("/compile", hit))

    for _ in range(TURNS):
        measure(are_waiting=False)
        first_leaves_at = time.monotonic() + WAIT_SECONDS
        for job_id, client in clients.items():
            client.ask(f"/jobs/{job_id}?wait={WAIT_SECONDS}")
        # Requests are taken in order, so after these all the clients have arrived.
        for _ in range(2):
            probe.call("/compile", hit)
        measure(are_waiting=True, until=first_leaves_at)
        assert all(json.loads(client.answer())["status"] == "queued" for client in clients.values())
    for job_id in reversed(queue):
        cluster.http.post(f"/jobs/{job_id}/cancel")

    title = "Requests while both workers build, in milliseconds (median, 95th percentile)"
    harness.print_header(title, "request", "nobody waits", f"{WAITING_CLIENTS} wait", "ratio")
    for name in ("/healthz", "a cache hit"):
        alone, crowded = (statistics.quantiles(times[name, each], n=20)[9::9] for each in (False, True))
        cells = [", ".join(f"{seconds * 1e3:.2f}" for seconds in each) for each in (alone, crowded)]
        harness.print_row(name, *cells, ", ".join(f"{b / a:.2f}" for a, b in zip(alone, crowded, strict=True)))
