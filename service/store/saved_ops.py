"""Custom ops that are stored under a name, and the cached conversions that still hold for them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json
from sqlalchemy import Connection, Row, Select, delete, select, text

from service.store import artifacts
from service.store.clock import NOW
from service.store.database import upsert
from service.store.models import Artifact, SavedOp

NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")


def visible(project: str) -> Select[Any]:
    """The base of every query. Names are unique only within a project, so it is always of one."""
    return select(SavedOp.__table__).where(SavedOp.project == project).order_by(SavedOp.name)


def get(connection: Connection, project: str, name: str) -> Row[Any] | None:
    return connection.execute(visible(project).filter_by(name=name)).first()


def every(connection: Connection, project: str) -> Sequence[Row[Any]]:
    return connection.execute(visible(project)).all()


def lock(connection: Connection) -> None:
    """Until the transaction ends, so that what a change was checked against stays true. Readers do not wait."""
    is_sqlite = connection.dialect.name == "sqlite"
    connection.execute(text("BEGIN IMMEDIATE" if is_sqlite else "LOCK TABLE saved_ops IN EXCLUSIVE MODE"))


def save(
    connection: Connection,
    project: str,
    name: str,
    source: str,
    sha256: str,
    description: Mapping[str, Any],
    token_id: str | None,
) -> Row[Any]:
    """An op stays its first saver's."""
    values = {"source": source, "sha256": sha256, "description": json.dumps(description), "saved_at": NOW}
    row = upsert(connection, SavedOp).values(project=project, name=name, token_id=token_id, **values)
    row = row.on_conflict_do_update(index_elements=["project", "name"], set_=values)
    return connection.execute(row.returning(SavedOp.__table__)).one()


def remove(connection: Connection, project: str, name: str) -> None:
    connection.execute(delete(SavedOp).filter_by(project=project, name=name))


def language_of(row: Row[Any]) -> dict[str, str]:
    """The `language` and the `entry` of TVM code, as an op spec has them."""
    description = json.loads(row.description)
    return {key: description[key] for key in ("language", "entry") if key in description}


def mapping(connection: Connection, project: str, format_name: str | None) -> list[dict[str, Any]]:
    """The ops that map node types of this format, or of any, as a job is given them."""
    ops = []
    for row in every(connection, project):
        entries = [each for each in json.loads(row.description)["maps"] if format_name in (None, each["format"])]
        if entries:
            maps = [[each["format"], each["type"]] for each in entries]
            overrides = any(each["overrides"] for each in entries)
            source = {"name": row.name, "sha256": row.sha256, "source": row.source}
            ops.append(source | language_of(row) | {"maps": maps, "overrides": overrides})
    return ops


def find_hit(connection: Connection, project: str, key_start: str, hashes: Mapping[str, str]) -> Row[Any] | None:
    """A conversion of the same request for which every saved op that it used still has the same hash."""
    # The range is for the index.
    same_request = Artifact.request_key.between(key_start, f"{key_start}g") & Artifact.request_key.startswith(key_start)
    for key in connection.scalars(select(Artifact.request_key).where(same_request).order_by(Artifact.id.desc())).all():
        artifact = artifacts.find_hit(connection, project, key)
        if artifact and from_json(artifact.manifest)["request"].get("saved_ops", {}).items() <= hashes.items():
            return artifact
    return None
