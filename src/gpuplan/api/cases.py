"""`gpuplan.Case`, and the ways to get one: from a folder, from an imported history, or from DataFrames."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import pandas as pd

from gpuplan.api.arguments import as_document, as_path, options_as, wrong
from gpuplan.config.documents import validate
from gpuplan.model.errors import InputError
from gpuplan.model.units import iso
from gpuplan.model.wording import counted
from gpuplan.simulation import case as simulation
from gpuplan.simulation.loading import read_case, with_warnings

_PERIOD = {"--from": "start", "--until": "end"}
# A command has options for what a table does not say for itself. Here the table is made to say it.
_READING = {
    option: f"Give Case.from_frames a DataFrame {fix}."
    for option, fix in {
        "--column": "whose columns you have renamed",
        "--time-zone": "whose times have a zone, as from .dt.tz_localize('UTC')",
        "--dates": "whose times you have read with pandas.to_datetime",
        "--origin": "whose times you have read with pandas.to_datetime",
        "--duration-unit": "whose durations you have read with pandas.to_timedelta",
        "--service": "that has a column named service",
    }.items()
}


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Case:
    """A recorded workload, the cluster to replay it on, and the period to replay."""

    _case: simulation.Case

    def __post_init__(self) -> None:
        if not isinstance(self._case, simulation.Case):
            raise InputError("Case: make one with load_case(folder) or Case.from_frames(config, jobs).")

    @classmethod
    def from_frames(
        cls, config: Mapping[str, Any], jobs: pd.DataFrame, demand: pd.DataFrame | None = None
    ) -> Self:
        """Make a case from what a case folder's three files would hold. It is checked as they would be.

        `config` is a configuration, with the `start` and `end` of the period. `demand` is for its services.
        Errors number the rows from 0, as `iloc` does, and a named index counts as a column. There are no
        options such as `--column` here, so rename the columns and give times their zone with pandas.
        """
        settings = validate(simulation.CaseFile, as_document("config", config), "config")
        if not isinstance(jobs, pd.DataFrame):
            raise wrong("jobs", "a DataFrame", jobs)
        if settings.services and not isinstance(demand, pd.DataFrame):
            raise wrong("demand", "a DataFrame, since config has services", demand)
        if demand is not None and not settings.services:
            raise InputError("demand: config has no services. Add them to it, or leave demand out.")
        with options_as({}, _READING):
            return cls(with_warnings(simulation.case_of_frames(settings, jobs, demand)))

    @property
    def start(self) -> datetime:
        """When the replay begins. The forecasters learn from what comes before."""
        return datetime.fromtimestamp(self._case.start, UTC)

    @property
    def end(self) -> datetime:
        """When the replay ends."""
        return datetime.fromtimestamp(self._case.end, UTC)

    @property
    def jobs(self) -> pd.DataFrame:
        """A copy of the job table, as it was read."""
        return self._case.jobs.copy()

    @property
    def demand(self) -> pd.DataFrame:
        """A copy of the demand table, as it was read."""
        return self._case.demand.copy()

    @property
    def notes(self) -> tuple[str, ...]:
        """What was left out, and what would make a replay's figures mislead."""
        return self._case.notes

    def __repr__(self) -> str:
        case, settings = self._case, self._case.settings
        gpus = sum(node.gpus for node in settings.cluster_nodes())
        notes = f"; {counted(len(case.notes), 'note')}" if case.notes else ""
        return (
            f"<Case: {counted(len(case.judged), 'job')} from {iso(case.start)} to {iso(case.end)}, "
            f"{counted(gpus, 'GPU')}, {counted(len(settings.services), 'service')}{notes}>"
        )


def load_case(
    folder: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    start: str | datetime | None = None,
    end: str | datetime | None = None,
) -> Case:
    """Read a case folder, or else the imported history of the configuration file `config`.

    `start` and `end` choose the period, and need a time zone, as in "2026-03-01T00:00Z".
    """
    if (folder is None) == (config is None):
        raise InputError("load_case: give either a case folder, or config= for your imported history.")
    period = _as_text("start", start), _as_text("end", end)
    with options_as(_PERIOD, _READING):
        if folder is None:
            return Case(read_case(None, as_path("config", config), *period))
        return Case(read_case(as_path("folder", folder), Path(), *period))


def _as_text(name: str, time: object) -> str | None:
    if not (time is None or isinstance(time, str | datetime)):
        raise wrong(name, 'a datetime, or text like "2026-03-01T00:00Z"', time)
    return time.isoformat() if isinstance(time, datetime) else time
