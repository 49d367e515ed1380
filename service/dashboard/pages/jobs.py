"""The list of jobs, and one job as it runs."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response
from pydantic_core import from_json
from sqlalchemy import Connection, Row, Select, func

from opforge.manifest import Report
from opforge.specs import is_library, output_kind
from service.api.context import Reader
from service.api.jobs import log_of
from service.api.outcomes import Outcome, look_up
from service.api.parameters import DEFAULT_PAGE_SIZE, Cursor, Text
from service.dashboard.advice import ADVICE
from service.dashboard.rendering import Link, page_router, render
from service.dashboard.reports import verdict_of
from service.dashboard.traits import ports_of, traits_of
from service.store import clock, jobs
from service.store.database import page
from service.store.models import Job

LINK = Link("Jobs", "/dashboard/jobs")
# A longer request is mostly constants, and not worth reading for its name.
MAX_REQUEST_CHARACTERS = 2**17
STAGES = ("queue", "read", "compile", "link", "verify", "pack")
BUILDS = ("compile", "convert")

router = page_router()


@dataclass(frozen=True)
class Entry:
    """A job as the pages show it. A hit has no request."""

    job: Mapping[str, Any]
    artifact: Row[Any] | None
    request: Mapping[str, Any]
    now: float

    @property
    def name(self) -> str:
        return self.artifact.name if self.artifact else self.request.get("name") or self.job["kind"]

    @cached_property
    def manifest(self) -> Mapping[str, Any]:
        return from_json(self.artifact.manifest) if self.artifact else {}

    @property
    def asked(self) -> Mapping[str, Any]:
        """The request of a build, even if it was a hit."""
        return (self.request or self.manifest.get("request", {})) if self.job["kind"] in BUILDS else {}

    @property
    def is_check(self) -> bool:
        return self.asked.get("to") == "check"

    @property
    def report(self) -> Report | None:
        return Report.model_validate(self.manifest["report"]) if "report" in self.manifest else None

    @property
    def standing(self) -> tuple[str, str]:
        """Its status in words, and their tone. A pre-check's is what it found."""
        status = self.job["status"]
        if self.is_check and status == "succeeded":
            return verdict_of(self.report) if self.report else ("checked", "plain")
        return "cache hit" if self.job["cached"] else status, status

    @property
    def traits(self) -> list[str]:
        return ports_of(self.manifest.get("inputs") or self.asked.get("inputs", [])) + traits_of(self.asked)

    @property
    def unverified(self) -> str | None:
        """Why its artifact was not verified."""
        verification = self.manifest.get("verification", {}) if self.asked and not self.is_check else {}
        return verification.get("reason", "it was not run") if verification.get("status") == "not_run" else None

    @property
    def target(self) -> str:
        to = self.request.get("to", "native")
        asked = self.request.get("target", "") if is_library(to) else to
        return self.artifact.target if self.artifact else asked

    @property
    def is_under_way(self) -> bool:
        return self.job["status"] in jobs.UNDER_WAY

    @property
    def seconds(self) -> float:
        return max((self.job["finished_at"] or self.now) - self.job["created_at"], 0)

    @property
    def error(self) -> dict[str, Any] | None:
        return json.loads(self.job["error"] or "null")

    @property
    def advice(self) -> str | None:
        advice = ADVICE.get(self.error["code"]) if self.error else None
        return None if self.job["kind"] != "convert" and "Convert" in (advice or "") else advice


def entries_of(connection: Connection, project: str, outcomes: list[Outcome]) -> list[Entry]:
    which = Job.id.in_([each.job["id"] for each in outcomes]) & (func.length(Job.request) <= MAX_REQUEST_CHARACTERS)
    rows = connection.execute(jobs.visible(project, Job.id, Job.request).where(which))
    requests = {row.id: json.loads(row.request) for row in rows}
    now = clock.now(connection)
    return [Entry(each.job, each.artifact, requests.get(each.job["id"], {}), now) for each in outcomes]


def page_of_jobs(
    connection: Connection, project: str, query: Select[Any], cursor: str | None, limit: int
) -> tuple[list[Entry], str | None]:
    rows, after = page(connection, query, Job.id, cursor, limit)
    found = jobs.explained(connection, (row._asdict() for row in rows))
    return entries_of(connection, project, Outcome.of_each(connection, found)), after


def stages_of(entry: Entry, log: str) -> dict[str, str]:
    """The state of each stage: `done`, `skipped`, `ahead`, or the job's status for the one that it has reached."""
    if entry.job["cached"] or entry.job["kind"] not in BUILDS or entry.report:
        return {}
    skipped = {"read"} if entry.job["kind"] == "compile" else set()
    kind = output_kind(entry.request.get("to", "native"))
    skipped |= {"native": set(), "check": {"link", "verify"}}.get(kind, {"link"})
    names, status = [name for name in STAGES if name not in skipped], entry.job["status"]
    attempt = re.split(r"^attempt \d", log, flags=re.MULTILINE)[-1]
    # The last, as a target's first build starts with a small one that prepares its linker.
    is_unverified = entry.unverified or re.findall(r" verification (passed|not_run):", attempt)[-1:] == ["not_run"]
    passed = {name: "skipped" if name == "verify" and is_unverified else "done" for name in names}
    if status == "succeeded":
        return passed
    begun = set(re.findall(r"stage (\w+) begins", attempt))
    # Reading lies inside compiling, and logs its end even if it fails.
    if "read" in begun and ("stage read:" not in attempt or (entry.error and "file" in entry.error["details"])):
        begun.discard("compile")
    reached = next((name for name in reversed(names) if name in begun), names[1])
    if status == "queued" or not entry.job["attempts"]:
        reached = "queue"
    at = names.index(reached)
    return dict(list(passed.items())[:at]) | {reached: status} | dict.fromkeys(names[at + 1 :], "ahead")


@router.get(LINK.url)
def jobs_page(
    request: Request,
    caller: Reader,
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"] | None = None,
    ids: Annotated[list[Text] | None, Query(alias="id", max_length=DEFAULT_PAGE_SIZE)] = None,
    cursor: Cursor = None,
) -> Response:
    query = jobs.matching(caller.sees, status, None)
    query = query.where(Job.id.in_(ids)) if ids else query
    with caller.service.engine.connect() as connection:
        entries, after = page_of_jobs(connection, caller.sees, query, cursor, DEFAULT_PAGE_SIZE)
    statuses = (*jobs.UNDER_WAY, *jobs.ENDED)
    return render(request, "jobs.html", entries=entries, after=after, status=status, statuses=statuses, ids=ids)


@router.get(LINK.url + "/{job_id}")
async def job_page(request: Request, caller: Reader, job_id: Text) -> Response:
    service = caller.service
    outcome = await look_up(caller, job_id)
    (entry,) = await service.short.run(lambda connection: entries_of(connection, caller.sees, [outcome]))
    log = await log_of(service, outcome.job)
    return render(request, "job.html", entry=entry, log=log, stages=stages_of(entry, log))
