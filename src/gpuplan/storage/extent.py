"""How much history is stored, without reading it."""

from sqlalchemy import func, select

from gpuplan.domain.units import Instant
from gpuplan.storage import schema
from gpuplan.storage.history import History


def job_count(history: History) -> int:
    """Each attempt counts."""
    query = select(func.count()).where(schema.jobs.c.origin == history.origin)
    with history.engine.connect() as connection:
        return connection.execute(query).scalar_one()


def last_demand(history: History) -> dict[str, Instant]:
    """The time of each service's newest sample."""
    columns = schema.demand.c
    query = select(columns.service, func.max(columns.time)).where(columns.origin == history.origin)
    query = query.where(history.is_usable_demand()).group_by(columns.service)
    with history.engine.connect() as connection:
        return dict(connection.execute(query).all())
