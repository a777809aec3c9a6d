"""What the writer has stored, opened for reading."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from sqlalchemy import Engine

from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from gpuplan.storage.journal import Journal, StoredCycle
from gpuplan.storage.state_folder import OperatingMode, operating_modes


class NotStartedError(GpuplanError):
    def __init__(self) -> None:
        super().__init__("No cycle has run yet. Start the planner with `gpuplan up`.")


@dataclass(frozen=True)
class StatusSource:
    settings: Settings
    engine: Engine
    now: Instant

    @property
    def journal(self) -> Journal:
        return Journal(self.engine)

    @property
    def history(self) -> History:
        return History(self.engine, "real" if self.settings.managers else "synthetic", self.settings.services)

    @cached_property
    def states(self) -> dict[OperatingMode, StoredCycle]:
        return {mode: state for mode in get_args(OperatingMode) if (state := self.journal.state(mode))}

    @cached_property
    def mode(self) -> OperatingMode:
        """Of the state to show. Just after a switch, the mode before it still has the newest."""
        if not self.states:
            raise NotStartedError
        first = operating_modes(self.settings)[0]
        return max(self.states, key=lambda mode: (self.states[mode].context.snapshot.time, mode == first))

    @property
    def state(self) -> StoredCycle:
        return self.states[self.mode]


@contextmanager
def open_source(settings: Settings, now: Instant) -> Iterator[StatusSource]:
    """It creates no state."""
    if not (settings.database.url or (settings.state_dir / "gpuplan.db").exists()):
        raise NotStartedError
    with open_database(settings) as engine:
        yield StatusSource(settings, engine, now)
