"""The cache: a bundle for each request key and toolchain."""

import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, Select, bindparam, delete, insert, select, update

from opforge.manifest import Manifest
from service.store.blobs import Content
from service.store.database import upsert
from service.store.models import Artifact, ArtifactShape, Blob, new_id
from service.store.workers import CURRENT_TOOLCHAINS

_HIT = select(Artifact.__table__).where(
    Artifact.request_key == bindparam("key"), Artifact.toolchain.in_(CURRENT_TOOLCHAINS)
)


def request_key(kind: str, request: Mapping[str, Any], files: Mapping[str, Content]) -> str:
    # A lone file's name says nothing that the canonical options do not.
    contents = {name if len(files) > 1 else "": content.sha256 for name, content in files.items()}
    return hashlib.sha256(json.dumps([kind, request, contents], sort_keys=True).encode()).hexdigest()


def shape_text(shape: Sequence[int | None]) -> str:
    return "x".join(map(str, shape))


def find_hit(connection: Connection, key: str) -> Row[Any] | None:
    return connection.execute(_HIT, {"key": key, "now": time.time()}).first()


def built_by(connection: Connection, key: str, toolchain: str) -> str | None:
    return connection.scalar(select(Artifact.id).filter_by(request_key=key, toolchain=toolchain))


def get(connection: Connection, artifact_id: str) -> Row[Any] | None:
    return connection.execute(select(Artifact.__table__).filter_by(id=artifact_id)).first()


def matching(op: str | None, shapes: Sequence[Sequence[int]], target: str | None) -> Select[Any]:
    query = select(Artifact.__table__)
    query = query.where(Artifact.op == op) if op else query
    query = query.where(Artifact.target == target) if target else query
    for shape in shapes:
        query = query.where(Artifact.id.in_(select(ArtifactShape.artifact_id).filter_by(shape=shape_text(shape))))
    return query


def add(connection: Connection, job: Row[Any], toolchain: str, manifest: Manifest, content: Content) -> str:
    """The artifact's id: a new one, or that of an equal one that was stored meanwhile."""
    row = upsert(connection, Artifact).values(
        id=new_id(),
        request_key=job.request_key,
        toolchain=toolchain,
        kind=job.kind,
        op=manifest.request.get("op"),
        target=manifest.target or manifest.to,
        name=manifest.name,
        sha256=content.sha256,
        size=content.size,
        created_at=time.time(),
        build_seconds=time.time() - job.started_at,
        manifest=manifest.model_dump_json(exclude_none=True),
    )
    artifact_id = connection.scalar(row.on_conflict_do_nothing().returning(Artifact.id))
    if artifact_id is None:
        return built_by(connection, job.request_key, toolchain) or ""
    for shape in {
        shape_text(port.shape) for port in manifest.inputs if port.shape is not None and None not in port.shape
    }:
        connection.execute(insert(ArtifactShape).values(shape=shape, artifact_id=artifact_id))
    return artifact_id


def remove(connection: Connection, artifact_id: str) -> bool:
    """Its bytes stay a while, so that downloads under way finish."""
    sha256 = connection.scalar(delete(Artifact).filter_by(id=artifact_id).returning(Artifact.sha256))
    connection.execute(update(Blob).filter_by(sha256=sha256).values(touched_at=time.time()))
    return sha256 is not None
