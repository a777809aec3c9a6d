"""Single jobs in the stored history, found without reading all of it."""

from typing import Any

from sqlalchemy import Row, select

from gpuplan.storage.history import History
from gpuplan.storage.schema import jobs


def last_attempt(history: History, job_id: str) -> Row[Any] | None:
    """Of the latest job with that id."""
    query = select(jobs).filter_by(origin=history.origin, id=job_id)
    with history.engine.connect() as connection:
        return connection.execute(query.order_by(jobs.c.submitted.desc(), jobs.c.attempt.desc())).first()


def latest_ids(history: History, most: int) -> list[str]:
    query = select(jobs.c.id).filter_by(origin=history.origin).order_by(jobs.c.submitted.desc()).limit(most)
    with history.engine.connect() as connection:
        return list(connection.scalars(query))
