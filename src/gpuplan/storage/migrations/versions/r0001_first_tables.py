"""History, the latest state and the audit log."""

from alembic import op
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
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
        Column("ran_on", Text),
        Column("manager", Text),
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
        *(Column(name, Double) for name in ("gpus", "requests_per_second", "tokens_per_second", "replicas")),
        PrimaryKeyConstraint("origin", "time", "service", name="pk_demand"),
    )
    labels = ("node", "gpu", "mig", "namespace", "pod", "job")
    op.create_table(
        "utilization",
        Column("origin", Text),
        Column("time", Double),
        *(Column(name, Text) for name in labels),
        *(Column(name, Double) for name in ("busy", "tensor", "memory_gb", "cpu", "step_seconds")),
        Column("samples", Integer, nullable=False),
        Column("grain", Integer, nullable=False),
        PrimaryKeyConstraint("origin", "time", *labels, name="pk_utilization"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "holdings",
        Column("time", Double),
        Column("service", Text),
        Column("gpus", Integer, nullable=False),
        Column("floor", Integer, nullable=False),
        PrimaryKeyConstraint("time", "service", name="pk_holdings"),
    )
    op.create_table(
        "latest",
        Column("name", Text),
        Column("content", JSON, nullable=False),
        PrimaryKeyConstraint("name", name="pk_latest"),
    )
    op.create_table(
        "audit",
        Column("id", Integer),
        Column("time", Double, nullable=False),
        Column("mode", Text, nullable=False),
        Column("cause", Text, nullable=False),
        Column("action", Text, nullable=False),
        Column("subject", Text, nullable=False),
        Column("nodes", JSON, nullable=False),
        Column("applied", Double),
        Column("error", Text),
        PrimaryKeyConstraint("id", name="pk_audit"),
    )
    op.create_index("ix_audit_time", "audit", ["time"])
    op.create_index("ix_audit_subject", "audit", ["subject"])
