"""Mixed jobs while processes are killed at random."""

import hashlib
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

import httpx
import psycopg

from benchmarks import harness
from benchmarks.production.workload import Request, mixed
from tests.support.cluster import Cluster
from tests.support.running import Command, descendants, kill
from tests.support.servers import PostgreSQL, Redis

JOBS, CLIENTS = 1000, 12
SECONDS_BETWEEN_FAULTS = 3
STUCK_SECONDS = 120
# In each round of faults, in a random order. The others take seconds of CPU to start again.
FAULTS = ["build"] * 4 + ["Redis", "PostgreSQL"] * 2 + ["fork server", "worker", "worker's machine", "API"]


class Saboteur(threading.Thread):
    def __init__(self, cluster: Cluster, servers: dict[str, PostgreSQL | Redis], chance: random.Random) -> None:
        super().__init__(daemon=True)
        self._cluster, self._servers, self._chance = cluster, servers, chance
        self.done = threading.Event()
        self.kills: Counter[str] = Counter()

    def run(self) -> None:
        while True:
            for victim in self._chance.sample(FAULTS, len(FAULTS)):
                if self.done.wait(self._chance.uniform(0.5, 1.5) * SECONDS_BETWEEN_FAULTS):
                    return
                self.kills[victim] += self._kill(victim)
                self._cluster.restart_the_dead()

    def _building_hosts(self) -> list[Command]:
        listed = _insist(self._cluster, "GET", "/workers").json()["items"]
        return [host for worker in listed if worker["jobs"] and (host := self._cluster.host_of(worker))]

    def _kill(self, victim: str) -> bool:
        """One that is slow to start again is killed only if its twin is at work, or nothing would ever be built."""
        if victim in self._servers:
            self._servers[victim].stop()
            self._servers[victim].start()
            return True
        ready = [api for api in self._cluster.apis if "curl" in api.log.read_text()]
        ready = ready if victim == "API" else self._building_hosts()
        if len(ready) < (1 if victim == "build" else 2):
            return False
        command = self._chance.choice(ready)
        if victim in ("API", "worker's machine"):
            command.kill()
            return True
        pid = [command.process.pid]
        for _ in range(("worker", "fork server", "monitor", "build").index(victim) + 1):
            pid = descendants(pid[0])[:1] if pid else []
        kill(*pid)
        return bool(pid)


def _insist(cluster: Cluster, method: str, path: str, **body: Any) -> httpx.Response:
    """As `curl --retry` does."""
    deadline = time.monotonic() + STUCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if (reply := cluster.http.request(method, path, **body)).status_code != 503:
                return reply
        time.sleep(0.5)
    raise TimeoutError(f"the service did not answer {path}")


def _follow(cluster: Cluster, request: Request) -> tuple[str, bytes, float]:
    """What became of it, its bundle, and its seconds. Once accepted, it is never sent again."""
    start, job = time.monotonic(), _insist(cluster, "POST", request.path, **request.body).json()
    while job.get("status") in ("queued", "running") and time.monotonic() < start + STUCK_SECONDS:
        job = _insist(cluster, "GET", f"/jobs/{job['id']}?wait=10").json()
    seconds = time.monotonic() - start
    if job.get("status") in (None, "queued", "running"):
        return "stuck" if "status" in job else "lost", b"", seconds
    if job["status"] != "succeeded":
        is_expected = request.expected is None and job["error"]["code"] == "bad_model"
        return "right" if is_expected else "lost", b"", seconds
    bundle = _insist(cluster, "GET", job["artifact"]["url"]).content
    is_whole = request.expected and hashlib.sha256(bundle).hexdigest() == job["artifact"]["sha256"]
    return "right" if is_whole else "wrong", bundle, seconds


def _totals(cluster: Cluster) -> tuple[Any, ...]:
    """Artifacts, jobs that ran more than once, jobs that ended, and endings."""
    with psycopg.connect(cluster.database_url) as connection:
        return connection.execute(
            "SELECT (SELECT count(*) FROM artifacts), count(*) FILTER (WHERE attempts > 1),"
            " count(*) FILTER (WHERE finished_at IS NOT NULL AND request IS NOT NULL),"
            " (SELECT coalesce(sum(value), 0) FROM counters WHERE name = 'ended') FROM jobs"
        ).fetchall()[0]


def measure(cluster: Cluster, postgresql: PostgreSQL, redis: Redis) -> None:
    requests, before = mixed(JOBS, random.Random(1)), _totals(cluster)
    saboteur = Saboteur(cluster, {"PostgreSQL": postgresql, "Redis": redis}, random.Random())
    saboteur.start()
    try:
        with ThreadPoolExecutor(CLIENTS) as pool:
            results = list(pool.map(partial(_follow, cluster), requests))
    finally:
        saboteur.done.set()
        saboteur.join()
    is_right = cache(Request.is_right)
    fates = Counter(
        "wrong" if fate == "right" and bundle and not is_right(request, bundle) else fate
        for request, (fate, bundle, _) in zip(requests, results, strict=True)
    )
    artifacts, retried, ended, endings = (now - then for now, then in zip(_totals(cluster), before, strict=True))
    harness.print_header(f"{JOBS:,} mixed jobs while processes are killed", "what", "count")
    rows = {
        "killed": ", ".join(f"{victim}: {count}" for victim, count in sorted(saboteur.kills.items())),
        "jobs that ran more than once": retried,
        **{fate: fates[fate] for fate in ("right", "lost", "stuck", "wrong")},
        "jobs that ended twice": round(endings - ended),
        "keys, and artifacts": f"{len({each for each in requests if each.expected})}, {artifacts}",
        "seconds of the slowest request": f"{max(seconds for *_, seconds in results):.0f}",
    }
    for row in rows.items():
        harness.print_row(*row)
