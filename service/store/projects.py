"""Projects, and the condition that keeps each to its own rows.

Each table's module has one base query, `visible`, which starts from `within`. Routes and pages build on nothing else.
"""

import re
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, insert, select, true, update
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from service.store import clock
from service.store.database import upsert
from service.store.models import Project, Sample

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
NAME_RULE = "must be a letter or a digit, and up to 63 more letters, digits, or any of _ . -"
# In place of a project's name, for those who manage them all. No name can be this.
EVERY = "*"


class _Likely(FunctionElement[bool]):
    """SQLite keeps no statistics, and takes any equality for a selective one. One project may have every row."""

    inherit_cache = True


@compiles(_Likely)
def _plainly(element: _Likely, compiler: SQLCompiler, **options: Any) -> str:
    return compiler.process(element.clauses, **options)


@compiles(_Likely, "sqlite")
def _with_a_hint(element: _Likely, compiler: SQLCompiler, **options: Any) -> str:
    return f"likelihood({compiler.process(element.clauses, **options)}, 0.5)"


def within(column: Any, project: str) -> ColumnElement[bool]:
    return true() if project == EVERY else _Likely(column == project)


def visible(project: str) -> Select[Any]:
    return select(Project.__table__).where(within(Project.name, project)).order_by(Project.name)


def get(connection: Connection, project: str, name: str) -> Row[Any] | None:
    return connection.execute(visible(project).where(Project.name == name)).first()


def ensure(connection: Connection, name: str) -> bool:
    """Whether it is new."""
    now = clock.now(connection)
    row = upsert(connection, Project).values(name=name, created_at=now).on_conflict_do_nothing()
    if not connection.scalar(row.returning(Project.name)):
        return False
    # So that its history has totals to be counted from.
    zeros = dict.fromkeys(Sample.__table__.columns.keys(), 0)
    connection.execute(insert(Sample).values(zeros | {"project": name, "minute": int(now // 60) - 1}))
    return True


def lock(connection: Connection, name: str) -> None:
    """Until the transaction ends. An update that changes nothing takes the lock."""
    connection.execute(update(Project).filter_by(name=name).values(created_at=Project.created_at))


def set_quota(connection: Connection, name: str, quota_bytes: int | None) -> Row[Any] | None:
    changed = update(Project).filter_by(name=name).values(quota_bytes=quota_bytes)
    return connection.execute(changed.returning(Project.__table__)).first()
