"""Each job's checkpoint interval and restart time, and the record of what services lent."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, Integer, Text, cast, column, select, table

revision = "0003"
down_revision = "0002"

ADDED = ("checkpoint_interval_seconds", "restart_seconds")
KEY = ("origin", "submitted", "id", "attempt")
TEN_YEARS = 3650 * 86_400

jobs = table("jobs", *map(column, KEY + ADDED), column("description", JSON))


def upgrade() -> None:
    for name in ADDED:
        op.add_column("jobs", Column(name, Double))
    for name in ADDED:
        _move_out_of_descriptions(name)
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


def _move_out_of_descriptions(name: str) -> None:
    """A job could already describe itself with this key. A value that is no duration gets another key."""
    connection = op.get_bind()
    query = select(jobs).where(cast(jobs.c.description, Text).contains(f'"{name}"'))
    for row in connection.execute(query).mappings().all():
        described = row["description"]["data"]
        if name not in described:
            continue
        value = described.pop(name)
        if type(value) not in (int, float) or not 0 <= value <= TEN_YEARS:
            described[f"described_{name}"], value = value, None
        same = (jobs.c[key] == row[key] for key in KEY)
        connection.execute(
            jobs.update().where(*same).values({name: value, "description": row["description"]})
        )
