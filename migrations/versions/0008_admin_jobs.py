"""Which jobs an admin asked for, and which workers take only those"""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for table, name in (("jobs", "by_admin"), ("workers", "admin_jobs_only")):
        op.add_column(table, sa.Column(name, sa.Boolean(), server_default=sa.false(), nullable=False))
    # A job with no token is OPFORGE_ADMIN_TOKEN's.
    op.execute(
        "UPDATE jobs SET by_admin = true WHERE status IN ('queued', 'running') AND "
        "(token_id IS NULL OR token_id IN (SELECT id FROM tokens WHERE scopes LIKE '%admin%'))"
    )
