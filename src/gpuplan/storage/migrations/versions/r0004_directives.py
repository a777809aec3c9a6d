"""Operators' directives, who did each thing in the audit log, and the record of what services lent."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, Integer, PrimaryKeyConstraint, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("audit", Column("actor", Text))
    op.create_table(
        "directives",
        Column("id", Integer, autoincrement=False),
        Column("content", JSON, nullable=False),
        Column("given", Double, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("actor", "note", "team")),
        *(Column(name, Double) for name in ("missing_since", "undone", "lapsed")),
        PrimaryKeyConstraint("id", name="pk_directives"),
    )
    op.create_table(
        "control_spans",
        Column("origin", Text, primary_key=True),
        Column("service", Text, primary_key=True),
        Column("since", Double, primary_key=True),
        Column("until", Double, nullable=False),
        Column("applied", Boolean, nullable=False),
        *(Column(name, Integer, nullable=False) for name in ("peak", "held", "placed", "freed")),
        Column("lent_gpu_seconds", Double, nullable=False),
    )
