"""The cache: a bundle for each request key and toolchain."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, bindparam, delete, func, select, update

from opforge.manifest import Manifest
from service.store import blobs, clock, jobs
from service.store.blobs import Content
from service.store.database import upsert
from service.store.models import DEFAULT_PROJECT, Artifact, new_id
from service.store.projects import within
from service.store.shapes import index_inputs, takes
from service.store.workers import CURRENT_TOOLCHAINS

# All but what may be large.
_SUMMARY = [column for column in Artifact.__table__.columns if column.name not in ("request", "uploads")]


def visible(project: str, *columns: Any) -> Select[*tuple[Any, ...]]:
    """The base of every query that is made for a token."""
    return select(*(columns or _SUMMARY)).select_from(Artifact).where(within(Artifact.project, project))


# These two are built once for each project, as that takes longer than to run them.
@cache
def _hit(project: str) -> Select[*tuple[Any, ...]]:
    same = visible(project).where(Artifact.request_key == bindparam("key"), Artifact.toolchain.in_(CURRENT_TOOLCHAINS))
    return same.where(~Artifact.damaged).order_by(Artifact.awaits_verifier)


@cache
def _by_ids(project: str) -> Select[*tuple[Any, ...]]:
    return visible(project).where(Artifact.id.in_(bindparam("ids", expanding=True)))


def request_key(project: str, kind: str, request: Mapping[str, Any], files: Mapping[str, Content]) -> str:
    """No two projects have a key in common, so they share neither an artifact nor a job."""
    # A lone file's name says nothing that the canonical options do not.
    contents = {name if len(files) > 1 else "": content.sha256 for name, content in files.items()}
    # Stored keys of `default` lack the name.
    parts = [kind, request, contents, *([] if project == DEFAULT_PROJECT else [project])]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def find_hit(connection: Connection, project: str, key: str) -> Row[Any] | None:
    return connection.execute(_hit(project), {"key": key}).first()


def reuse(connection: Connection, key: str, toolchain: str, can_verify: bool = False) -> str | None:
    """The id of a sound artifact that this worker could not better, which is marked as used."""
    used = update(Artifact).filter_by(request_key=key, toolchain=toolchain, damaged=False).values(used_at=clock.NOW)
    used = used.filter_by(awaits_verifier=False) if can_verify else used
    return connection.scalar(used.returning(Artifact.id))


def by_ids(connection: Connection, project: str, artifact_ids: Collection[str]) -> dict[str, Row[Any]]:
    if not artifact_ids:
        return {}
    return {row.id: row for row in connection.execute(_by_ids(project), {"ids": list(artifact_ids)})}


def get(connection: Connection, project: str, artifact_id: str) -> Row[Any] | None:
    return by_ids(connection, project, [artifact_id]).get(artifact_id)


def request_of(connection: Connection, project: str, artifact_id: str) -> Mapping[str, Any] | None:
    return json.loads(connection.scalar(visible(project, Artifact.request).filter_by(id=artifact_id)) or "null")


def uploads_of(connection: Connection, project: str, artifact_id: str) -> dict[str, str]:
    return json.loads(connection.scalar(visible(project, Artifact.uploads).filter_by(id=artifact_id)) or "{}")


def values_of(connection: Connection, project: str, column: Any, limit: int = 1000) -> Sequence[str]:
    """The different ones that an indexed column has."""
    query = visible(project, column).where(column.is_not(None)).distinct()
    return connection.scalars(query.order_by(column).limit(limit)).all()


def matching(
    project: str, op: str | None, shapes: Sequence[Sequence[int]], target: str | None, pinned: bool | None
) -> Select[Any]:
    query = visible(project).where(Artifact.op == op) if op else visible(project)
    query = query.where(Artifact.target == target) if target else query
    query = query if pinned is None else query.where(Artifact.pinned == pinned)
    return query.where(*map(takes, shapes))


def total_bytes(connection: Connection, project: str, *which: ColumnElement[bool]) -> int:
    return int(connection.scalar(visible(project, func.sum(Artifact.size)).where(*which)) or 0)


def mendable_bytes(connection: Connection, key: str, toolchain: str) -> int:
    """The size of the artifact that a new build of this key would replace."""
    return connection.scalar(select(Artifact.size).filter_by(request_key=key, toolchain=toolchain)) or 0


def add(
    connection: Connection,
    job: Row[Any],
    toolchain: str,
    manifest: Manifest,
    content: Content,
    had_uploads: bool,
    awaits_verifier: bool = False,
) -> str:
    """The artifact's id. An equal one stays, unless it is damaged or awaited this: then it keeps its id and its pin."""
    # Downloads of the bytes that this replaces may be under way.
    equal = select(Artifact.sha256).filter_by(request_key=job.request_key, toolchain=toolchain, awaits_verifier=True)
    blobs.touch(connection, connection.scalars(equal).all())
    now = clock.now(connection)
    built = {
        "sha256": content.sha256,
        "size": content.size,
        "used_at": now,
        "build_seconds": now - job.started_at,
        "manifest": manifest.model_dump_json(exclude_none=True),
        "damaged": False,
        "awaits_verifier": awaits_verifier,
    }
    row = upsert(connection, Artifact).values(
        id=new_id(now),
        project=job.project,
        request_key=job.request_key,
        toolchain=toolchain,
        kind=job.kind,
        op=manifest.request.get("op"),
        target=manifest.target or manifest.to,
        name=manifest.name,
        created_at=now,
        request=None if had_uploads else job.request,
        uploads=json.dumps({name: each.sha256 for name, each in sorted(jobs.files_of(connection, job.id).items())}),
        **built,
    )
    mended = {name: row.excluded[name] for name in built}
    is_worse = Artifact.damaged | (Artifact.awaits_verifier & ~row.excluded.awaits_verifier)
    row = row.on_conflict_do_update(index_elements=["request_key", "toolchain"], set_=mended, where=is_worse)
    artifact_id = connection.scalar(row.returning(Artifact.id)) or reuse(connection, job.request_key, toolchain)
    index_inputs(connection, artifact_id or "", manifest)
    return artifact_id or ""


def set_pin(connection: Connection, project: str, artifact_id: str, pinned: bool) -> Row[Any] | None:
    """The artifact, if this changed it."""
    which = (Artifact.id == artifact_id, within(Artifact.project, project), Artifact.pinned != pinned)
    return connection.execute(update(Artifact).where(*which).values(pinned=pinned).returning(*_SUMMARY)).first()


def remove(connection: Connection, project: str, artifact_id: str, condition: ColumnElement[bool]) -> Row[Any] | None:
    """The artifact, if this removed it. Its bytes stay a while, so that downloads under way finish."""
    removed = delete(Artifact).where(Artifact.id == artifact_id, within(Artifact.project, project), condition)
    row = connection.execute(removed.returning(*_SUMMARY)).first()
    blobs.touch(connection, [row.sha256] if row else [])
    return row
