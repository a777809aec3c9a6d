"""Operators' directives, and who did each thing in the audit log."""

from alembic import op
from sqlalchemy import JSON, Column, Double, Integer, PrimaryKeyConstraint, Text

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
