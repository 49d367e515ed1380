"""`opforge jobs`"""

from itertools import islice
from typing import Annotated, Literal

import typer

import opforge
from opforge.commands.flags import Id, InProject, Limit, Timeout, group
from opforge.commands.output import columns, moment, notice, table
from opforge.commands.session import Shown, command

commands = typer.Typer()
jobs = group(commands, "jobs", "List, follow and cancel jobs.")

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"] | None
Kind = Annotated[str | None, typer.Option(help="Such as compile or convert.")]


@command(jobs, "list")
def list_jobs(
    client: "opforge.Client", status: Status = None, kind: Kind = None, limit: Limit = 20, project: InProject = None
) -> Shown:
    """List the jobs."""
    found = list(islice(client.jobs(status, kind, project), limit))
    rows = ((job.id, job.kind, job.status, moment(job.created_at), _outcome(job)) for job in found)
    return {"items": found}, table("id kind status created outcome", rows, "no jobs")


def _outcome(job: "opforge.Job") -> str | None:
    if job.artifact:
        return job.artifact.name + " (cached)" * job.cached
    return (job.error or job.blocked or {}).get("code")


def _shown(job: "opforge.Job") -> Shown:
    facts = {"id": job.id, "kind": job.kind, "status": job.status, "created": moment(job.created_at)}
    facts |= {"project": job.project, "cancelled by": job.cancelled_by.name if job.cancelled_by else None}
    facts["artifact"] = f"{job.artifact.id} {_outcome(job)}" if job.artifact else None
    facts |= {key: problem["message"] for key, problem in (("error", job.error), ("blocked", job.blocked)) if problem}
    return job, columns(row for row in facts.items() if row[1])


@command(jobs, "show")
def show_job(client: "opforge.Client", job_id: Id) -> Shown:
    """Show a job, whatever its status."""
    return _shown(client.job(job_id))


@command(jobs)
def wait(client: "opforge.Client", job_id: Id, timeout: Timeout = None) -> Shown:
    """Wait for a job, and exit as the command that started it would."""
    return _shown(client.wait(job_id, timeout=timeout))


@command(jobs)
def log(client: "opforge.Client", job_id: Id) -> Shown:
    """Print a job's log."""
    text = client.log(job_id)
    return {"log": text}, text.expandtabs().splitlines()


@command(jobs)
def cancel(
    client: "opforge.Client",
    job_id: Id,
    force: Annotated[bool, typer.Option("--force", help="As an admin, end it for every token that asked.")] = False,
) -> Shown:
    """Cancel a job. It goes on if other tokens have asked for it too."""
    job = client.cancel(job_id, force=force)
    if job.wanted_by:
        notice(f"you have withdrawn, and the job goes on for {job.wanted_by} more; an admin can end it with --force")
    return _shown(job)
