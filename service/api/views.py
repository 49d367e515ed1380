"""Rows as the API shows them."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json
from sqlalchemy import Row


def _moment(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _columns(row: Row[Any], *names: str) -> dict[str, Any]:
    """Under their own names, with times as text."""
    return {name: _moment(getattr(row, name)) if name.endswith("_at") else getattr(row, name) for name in names}


def artifact_view(artifact: Row[Any]) -> dict[str, Any]:
    facts = _columns(artifact, "project", "kind", "name", "op", "target", "sha256", "size", "pinned", "created_at")
    url = f"/artifacts/{artifact.id}/bundle"
    return {"id": artifact.id, "url": url, **facts, "manifest": from_json(artifact.manifest)}


def job_view(job: Mapping[str, Any], artifact: Row[Any] | None) -> dict[str, Any]:
    shown = artifact_view(artifact) if artifact else None
    return {
        **{key: job[key] for key in ("id", "project", "kind", "status", "cached", "attempts")},
        **{key: _moment(job.get(key)) for key in ("created_at", "started_at", "finished_at")},
        "error": json.loads(job["error"]) if job.get("error") else None,
        "cancelled_by": json.loads(job["cancelled_by"]) if job.get("cancelled_by") else None,
        "blocked": job["blocked"].as_json() if job.get("blocked") else None,
        "result": from_json(job["result"]) if job.get("result") else shown and shown["manifest"].get("report"),
        "artifact": shown,
    } | ({"pipeline": job["pipeline_id"]} if job.get("pipeline_id") else {})


def pipeline_view(pipeline: Row[Any]) -> dict[str, Any]:
    description = from_json(pipeline.description)
    shown = {key: description[key] for key in ("steps", "keys", "notices")}
    return _columns(pipeline, "id", "project", "name", "created_at") | shown


def token_view(token: Row[Any]) -> dict[str, Any]:
    moments = _columns(token, "created_at", "expires_at", "revoked_at")
    return {"id": token.id, "project": token.project, "name": token.name, "scopes": token.scopes.split(), **moments}


def project_view(project: Row[Any], quota_bytes: int | None, used_bytes: int) -> dict[str, Any]:
    return _columns(project, "name", "created_at") | {"quota_bytes": quota_bytes, "used_bytes": used_bytes}


def event_view(event: Row[Any]) -> dict[str, Any]:
    return {
        **_columns(event, "id", "project", "created_at", "action"),
        "by": {"token_id": event.token_id, "name": event.token_name},
        "subject": {"kind": event.kind, "id": event.subject_id, "name": event.subject_name},
        "details": json.loads(event.details),
    }


def worker_view(worker: Row[Any], job_ids: list[str], is_busy: bool) -> dict[str, Any]:
    return {
        **_columns(worker, "name", "host"),
        "state": worker.paused or ("building" if is_busy else "idle"),
        "jobs": job_ids,
        "toolchain": worker.toolchain,
        "plugins": worker.plugins.split(),
        "targets": json.loads(worker.targets),
        "missing_protections": json.loads(worker.missing_protections),
        **_columns(worker, "admin_jobs_only", "started_at", "seen_at"),
    }
