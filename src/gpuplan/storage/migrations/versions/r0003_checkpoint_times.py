"""Each job's checkpoint interval and restart time."""

from alembic import op
from sqlalchemy import JSON, Column, Double, Text, cast, column, select, table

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
