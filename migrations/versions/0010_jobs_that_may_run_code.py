"""Which jobs may run TVM code, and so are for workers with a complete sandbox"""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("may_run_code", sa.Boolean(), server_default=sa.false(), nullable=False))
