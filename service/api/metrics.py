"""`/metrics`. All is read from the database, so every API process gives the same figures."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from sqlalchemy import Connection, func, true

from service.api.context import Caller, Reader
from service.api.reference import (
    TEXT,
    reply,
)
from service.store import artifacts, counters, housekeeping, jobs, projects, quotas, workers
from service.store.clock import NOW
from service.store.errors import STORAGE_FAULTS
from service.store.models import Artifact, Job

Family = type[CounterMetricFamily | GaugeMetricFamily]

router = APIRouter(tags=["status"])


@router.get("/metrics", responses=reply(200, {"text/plain": TEXT}))
def metrics(caller: Reader) -> Response:
    """In Prometheus's text format. They are the project's, or the whole service's for its admins."""
    engine = caller.service.engine
    with suppress(*STORAGE_FAULTS):  # A full database can still be read.
        housekeeping.count_hits(engine)
        counters.noted.save(engine)
    with engine.connect() as connection:
        return Response(generate_latest(_Figures(connection, caller)), media_type=CONTENT_TYPE_LATEST)


def _gauge(name: str, meaning: str, value: float | None) -> Metric:
    return GaugeMetricFamily(f"opforge_{name}", meaning, value)


def _family(
    kind: Family,
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    family = kind(f"opforge_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class _Figures(Collector):
    def __init__(self, connection: Connection, caller: Caller) -> None:
        self._connection, self._service, self._project = connection, caller.service, caller.sees
        self._totals = counters.read(connection, caller.sees)

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        yield self._stages()
        yield from self._jobs()
        yield from self._cache_and_workers()
        yield from self._storage()

    def _counters(self) -> Iterator[Metric]:
        for name, meaning in (
            ("hits", "Requests that the cache answered"),
            ("misses", "Requests that started or joined a job"),
            ("evictions", "Artifacts removed to keep within the cache's cap or a quota"),
        ):
            yield CounterMetricFamily(f"opforge_cache_{name}", meaning, self._totals[name].get("", 0))
        ended = dict.fromkeys(jobs.ENDED, 0.0) | self._totals["ended"]
        yield _family(CounterMetricFamily, "jobs_ended", "Jobs that ended, hits aside", "status", ended)
        yield _family(CounterMetricFamily, "job_failures", "Jobs that failed", "code", self._totals["failures"])
        yield _family(CounterMetricFamily, "request_errors", "Error replies", "code", self._totals["errors"])

    def _stages(self) -> Metric:
        family = HistogramMetricFamily("opforge_stage_seconds", "Time in each stage of a job", labels=["stage"])
        for stage, seconds in self._totals["stage_seconds"].items():
            counts = accumulate(self._totals[counters.bucket_name(bound)].get(stage, 0) for bound in counters.BUCKETS)
            family.add_metric([stage], list(zip(map(floatToGoString, counters.BUCKETS), counts, strict=True)), seconds)
        return family

    def _jobs(self) -> Iterator[Metric]:
        # From the counters, as there may be millions of rows.
        ended, expired = self._totals["ended"], self._totals["expired"]
        on_record = {each: ended.get(each, 0) - expired.get(each, 0) for each in jobs.ENDED}
        on_record["succeeded"] += self._totals["hits"].get("", 0)
        on_record |= dict.fromkeys(jobs.UNDER_WAY, 0)
        depths, ages = {"short": 0.0, "long": 0.0}, {"short": 0.0, "long": 0.0}
        groups = jobs.visible(self._project, Job.status, Job.is_long, func.count(), NOW - func.min(Job.created_at))
        groups = groups.where(Job.status.in_(jobs.UNDER_WAY)).group_by(Job.status, Job.is_long)
        for status, is_long, count, age in self._connection.execute(groups):
            on_record[status] += count
            if status == "queued":
                lane = "long" if is_long else "short"
                depths[lane], ages[lane] = count, age
        yield _family(GaugeMetricFamily, "jobs", "Jobs on record", "status", on_record)
        yield _family(GaugeMetricFamily, "queue_depth", "Jobs that wait for a worker", "lane", depths)
        yield _family(GaugeMetricFamily, "queue_oldest_seconds", "The age of the oldest of them", "lane", ages)

    def _cache_and_workers(self) -> Iterator[Metric]:
        connection, live = self._connection, workers.live(self._connection)
        stored = connection.scalar(artifacts.visible(self._project, func.count()))
        yield _gauge("artifacts", "Stored artifacts", stored)
        yield _gauge("artifact_bytes", "Their size", artifacts.total_bytes(connection, self._project))
        pinned = artifacts.total_bytes(connection, self._project, Artifact.pinned == true())
        yield _gauge("pinned_bytes", "The size of the pinned ones", pinned)
        yield _gauge("cache_cap_bytes", "OPFORGE_MAX_CACHE_BYTES", self._service.settings.max_cache_bytes)
        yield _gauge("workers", "Live workers", len(live))
        unconfined = sum(each.missing_protections != "[]" for each in live)
        yield _gauge("workers_unconfined", "Those that lack a protection", unconfined)

    def _storage(self) -> Iterator[Metric]:
        found = self._connection.execute(projects.visible(self._project)).all()
        used = {each.name: quotas.used_bytes(self._connection, each.name) for each in found}
        limits = {each.name: quota for each in found if (quota := self._service.quotas.of(each))}
        yield _family(GaugeMetricFamily, "project_used_bytes", "What counts against a quota", "project", used)
        yield _family(GaugeMetricFamily, "project_quota_bytes", "The quota, if there is one", "project", limits)
