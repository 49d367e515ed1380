"""The ranges of the inputs that have dynamic dimensions"""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    numbers = ("input", "axis", "rank", "min", "max", "step", "equals_axis")
    op.create_table(
        "artifact_ranges",
        sa.Column("artifact_id", sa.Text(), nullable=False),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in numbers),
        sa.ForeignKeyConstraint(
            ["artifact_id"], ["artifacts.id"], name=op.f("fk_artifact_ranges_artifact_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("artifact_id", "input", "axis", name=op.f("pk_artifact_ranges")),
    )
    op.create_index(op.f("ix_artifact_ranges_rank"), "artifact_ranges", ["rank"])
