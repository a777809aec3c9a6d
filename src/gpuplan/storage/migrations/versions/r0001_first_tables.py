"""History, proposals, plans and commitments."""

from alembic import op
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKeyConstraint,
    Integer,
    PrimaryKeyConstraint,
    Text,
)

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        Column("origin", Text),
        Column("submitted", Double),
        Column("id", Text),
        Column("attempt", Integer),
        Column("started", Double),
        Column("gpus", BigInteger, nullable=False),
        Column("run_seconds", Double),
        Column("outcome", Text, nullable=False),
        Column("kind", Text),
        Column("priority", Double, nullable=False),
        Column("team", Text),
        Column("limit_seconds", Double),
        Column("max_gpus", BigInteger),
        Column("gpus_per_node", BigInteger),
        Column("pool", Text),
        Column("queue", Text),
        Column("gpu_memory_gb", Double),
        Column("cpus", Double),
        Column("memory_gb", Double),
        Column("earliest", Double),
        Column("deadline", Double),
        Column("after", Text),
        Column("checkpointable", Boolean),
        Column("description", JSON),
        PrimaryKeyConstraint("origin", "submitted", "id", "attempt", name="pk_jobs"),
    )
    op.create_table(
        "demand",
        Column("origin", Text),
        Column("time", Double),
        Column("service", Text),
        Column("gpus", Double, nullable=False),
        PrimaryKeyConstraint("origin", "time", "service", name="pk_demand"),
    )
    op.create_table(
        "proposals",
        Column("id", Integer),
        Column("time", Double, nullable=False),
        Column("proposal", JSON, nullable=False),
        PrimaryKeyConstraint("id", name="pk_proposals"),
    )
    op.create_table(
        "plans",
        Column("id", Integer),
        Column("time", Double, nullable=False),
        Column("plan", JSON, nullable=False),
        PrimaryKeyConstraint("id", name="pk_plans"),
    )
    op.create_table(
        "commitments",
        Column("id", Integer),
        Column("time", Double, nullable=False),
        Column("plan_id", Integer),
        Column("actions", JSON, nullable=False),
        Column("memory", JSON, nullable=False),
        Column("applied", Double),
        PrimaryKeyConstraint("id", name="pk_commitments"),
        ForeignKeyConstraint(["plan_id"], ["plans.id"], name="fk_commitments_plan_id", ondelete="SET NULL"),
    )
    op.create_index("ix_commitments_plan_id", "commitments", ["plan_id"])
