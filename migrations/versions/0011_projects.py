"""Projects, with their uploads, the interests in jobs, and the audit log. All that exists goes into `default`"""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

# The tables whose primary key gains the project.
KEYED = ("counters", "samples", "saved_ops", "tuned_schedules")


def _texts(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text(), nullable=False) for name in names]


def _owner() -> sa.Column[str]:
    return sa.Column("project", sa.Text(), nullable=False, server_default="default")


def upgrade() -> None:
    for table in ("tokens", "jobs", "artifacts", "pipelines"):
        op.add_column(table, _owner())
    op.add_column("jobs", sa.Column("cancelled_by", sa.Text(), nullable=True))
    for table in KEYED:
        _key_by_project(table)
    figures = "minute, hits, misses, saved_seconds, queued, running, workers"
    op.execute(f"INSERT INTO samples (project, {figures}) SELECT '*', {figures} FROM samples")
    _index_by_project()
    _add_projects()
    _add_uploads()
    _add_interests()
    _add_audit_events()


def _key_by_project(name: str) -> None:
    """SQLite cannot change a primary key, so the table is made anew. Nothing refers to these."""
    old = sa.Table(name, sa.MetaData(), autoload_with=op.get_bind())
    names = ", ".join(f'"{column.name}"' for column in old.columns)
    op.execute(f"CREATE TABLE old_{name} AS SELECT * FROM {name}")
    op.drop_table(name)
    op.create_table(
        name,
        _owner(),
        *(sa.Column(column.name, column.type, nullable=column.nullable) for column in old.columns),
        sa.PrimaryKeyConstraint("project", *old.primary_key.columns.keys(), name=op.f(f"pk_{name}")),
    )
    op.execute(f"INSERT INTO {name} ({names}) SELECT {names} FROM old_{name}")
    op.drop_table(f"old_{name}")


def _index_by_project() -> None:
    op.create_index("ix_artifacts_eviction", "artifacts", ["project", "pinned", "used_at", "size"])
    op.create_index("ix_artifacts_project", "artifacts", ["project", "id"])
    op.create_index("ix_jobs_project", "jobs", ["project", "id"])
    op.create_index("ix_jobs_project_status", "jobs", ["project", "status", "id"])
    some = sa.text("started_at IS NOT NULL")
    op.create_index("ix_jobs_started", "jobs", ["project", "started_at"], postgresql_where=some, sqlite_where=some)


def _add_projects() -> None:
    op.create_table(
        "projects",
        *_texts("name"),
        sa.Column("quota_bytes", sa.BigInteger(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_projects")),
    )
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    now = "CAST(strftime('%s', 'now') AS REAL)" if is_sqlite else "date_part('epoch', now())"
    op.execute(
        f"INSERT INTO projects (name, created_at) SELECT 'default', coalesce(min(created_at), {now}) FROM tokens"
    )


def _add_uploads() -> None:
    op.create_table(
        "uploads",
        *_texts("project", "sha256"),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("project", "sha256", name=op.f("pk_uploads")),
    )
    op.execute("INSERT INTO uploads (project, sha256, used_at) SELECT 'default', sha256, touched_at FROM blobs")


def _add_interests() -> None:
    op.create_table(
        "interests",
        *_texts("job_id", "token_id"),
        sa.Column("withdrawn", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_interests_job_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("job_id", "token_id", name=op.f("pk_interests")),
    )
    under_way = "SELECT id, coalesce(token_id, '') FROM jobs WHERE status IN ('queued', 'running')"
    op.execute(f"INSERT INTO interests (job_id, token_id) {under_way}")


def _add_audit_events() -> None:
    op.create_table(
        "audit_events",
        *_texts("id", "project", "action", "kind", "subject_id", "subject_name", "details", "token_name"),
        sa.Column("token_id", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_audit_events")),
    )
    op.create_index("ix_audit_events_project", "audit_events", ["project", "id"])
