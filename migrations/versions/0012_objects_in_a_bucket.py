"""The objects that hold blobs in an S3 bucket, and the folders that they lie in"""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "folders",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("turn", sa.BigInteger(), nullable=False),
        sa.Column("is_owned", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("is_closed", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("listed_to", sa.Text(), server_default="", nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_folders"),
    )
    op.create_table(
        "objects",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=True),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("touched_at", sa.Double(), nullable=False),
        sa.Column("digests", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("key", name="pk_objects"),
        sa.ForeignKeyConstraint(["folder"], ["folders.name"], name="fk_objects_folder"),
        sa.ForeignKeyConstraint(["sha256"], ["blobs.sha256"], name="fk_objects_sha256"),
        sa.UniqueConstraint("sha256", name="uq_objects_sha256"),
    )
    op.create_index("ix_objects_folder", "objects", ["folder", "sha256"])
