"""The answer of /health, which costs the same however many jobs wait."""

from contextlib import suppress

from sqlalchemy import literal, select

from gpuplan.config.settings import Settings
from gpuplan.controller.status.overview import read_basic_status
from gpuplan.controller.status.source import NotStartedError, open_source
from gpuplan.controller.status.views import Versioned
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant
from gpuplan.storage.schema import metadata


class Health(Versioned):
    """Whether each part of gpuplan is well."""

    planner: bool
    """Whether the planner's heartbeat is fresh."""
    database: bool
    """Whether the database opens, and each table answers."""
    configuration: bool
    """False while the last good configuration stands in for the file."""
    cycles: bool
    """False once two or more cycles in a row have failed."""

    @property
    def is_well(self) -> bool:
        return self.planner and self.database and self.configuration and self.cycles


def read_health(settings: Settings, now: Instant, configuration_error: str | None) -> Health:
    database = _is_readable(settings, now)
    status = read_basic_status(settings, now, configuration_error)
    return Health(
        planner=status.planner.alive,
        database=database,
        configuration=status.configuration_error is None,
        cycles=status.failing is None,
    )


def _is_readable(settings: Settings, now: Instant) -> bool:
    """Whether the database opens, and each table answers. Damage within the stored plan fails the cycles."""
    try:
        with (
            suppress(NotStartedError),
            open_source(settings, now) as source,
            source.engine.connect() as connection,
        ):
            for table in metadata.sorted_tables:
                connection.execute(select(literal(1)).select_from(table).limit(1)).all()
    except GpuplanError:
        return False
    return True
