"""A recorded workload and the cluster to replay it on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import pandas as pd
from pydantic import AwareDatetime, model_validator

from gpuplan.config.settings import Settings
from gpuplan.ingest.capacity_advice import capacity_advice
from gpuplan.ingest.demand import demand_table, usable
from gpuplan.ingest.export import Export, Kind, ReadOptions
from gpuplan.ingest.jobs import to_instants
from gpuplan.integrations.exports import read_file, read_frame
from gpuplan.model.cluster import Outage
from gpuplan.model.errors import InputError
from gpuplan.model.units import Instant, iso
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters

MOST_BAD_ROWS_SHOWN = 20


class CaseFile(Settings):
    """`case.json`: the ordinary settings, the period to replay, and whether the data is made up."""

    start: AwareDatetime
    """When the replay begins, with a time zone. The forecasters learn from the jobs submitted before it."""
    end: AwareDatetime
    """When the replay ends, with a time zone."""
    synthetic: bool = False
    """If true, the conclusion says that the data is made up."""

    def step_start(self, time: Instant) -> Instant:
        """A case's clock begins with the case."""
        return time - (time - self.start.timestamp()) % self.step_seconds

    @model_validator(mode="after")
    def _ends_after_it_starts(self) -> Self:
        if self.end <= self.start:
            raise ValueError("end: must be after start")
        return self


@dataclass(frozen=True, eq=False)
class Case:
    """A cluster, its jobs and its demand, with the period to replay.

    `carried` names the earlier jobs that were really running or waiting at the start.
    """

    settings: Settings
    start: Instant
    end: Instant
    jobs: pd.DataFrame
    demand: pd.DataFrame
    notes: tuple[str, ...] = ()
    carried: frozenset[str] = frozenset()
    outages: tuple[Outage, ...] = ()
    left_to_lending: float = 0.0  # The share of the period's GPU-hours left out as it fits only in lent GPUs.
    parameters: SchedulerParameters = DEFAULT_PARAMETERS
    synthetic: bool = False
    withheld: frozenset[str] = frozenset()  # Jobs that no run-time model is trained on, as they have a twin.
    misfits: pd.DataFrame | None = None  # The period's jobs that were left out, as no node has room for them.

    @cached_property
    def history(self) -> pd.DataFrame:
        """Jobs submitted before the start. They hold no GPUs, and ran as soon as they were submitted."""
        earlier = self.runs[(to_instants(self.runs["submitted"]) < self.start) & ~self._is_carried]
        return earlier.assign(started=earlier["submitted"])

    @cached_property
    def arrivals(self) -> pd.DataFrame:
        """The jobs to replay, in order of submission: those carried over, then the period's own."""
        in_period = to_instants(self.runs["submitted"]).between(self.start, self.end, "left")
        return self.runs[in_period | self._is_carried]

    @cached_property
    def judged(self) -> pd.DataFrame:
        """The jobs submitted in the period. Only their waits count."""
        return self.arrivals[~self.arrivals["id"].isin(self.carried)]

    def since(self, start: Instant) -> "Case":
        if not self.start <= start < self.end:
            raise InputError(f"--from must be no earlier than {iso(self.start)} and before {iso(self.end)}.")
        return replace(self, start=start)

    def until(self, end: Instant) -> "Case":
        if not self.start < end <= self.end:
            raise InputError(f"--until must be after {iso(self.start)} and no later than {iso(self.end)}.")
        return replace(self, end=end)

    def require_jobs(self) -> None:
        if self.judged.empty:
            raise InputError(
                f"no job that ran was submitted from {iso(self.start)} to {iso(self.end)}. "
                "Replay another period."
            )

    @property
    def _is_carried(self) -> "pd.Series[bool]":
        return self.runs["id"].isin(self.carried)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """Each job that has run, as its last attempt. One that was cut short counts as having timed out."""
        ran = self.jobs[self.jobs["outcome"] != "waiting"]
        last = ran[ran["attempt"] == ran.groupby("id")["attempt"].transform("max")]
        ended = last.replace({"outcome": {"running": "timeout", "preempted": "timeout"}})
        return ended.sort_values("submitted", kind="stable")


def load_case(folder: Path, options: ReadOptions | None = None) -> Case:
    """A case folder has `case.json`, a job table named like `jobs.csv`, and for services a `demand.csv`.

    Jobs submitted before the start hold no GPUs, and count as having run as soon as they were submitted. If
    there are limits or chains, and every job has a `started` time, the replay instead begins as the cluster
    really stood. A job that can never fit stays in, and the output warns of it.
    """
    if not os.path.isdir(folder):  # noqa: PTH112 (Path's raises for a name that cannot be looked up.)
        raise InputError(f"{folder}: is not a folder. Give one with case.json, jobs.csv and demand.csv.")
    settings = CaseFile.load(folder / "case.json")
    options = options or ReadOptions()
    kinds: tuple[Kind, ...] = ("jobs", "demand") if settings.services else ("jobs",)
    read = [_read_table(folder, kind, settings, options) for kind in kinds]
    return _case_of(settings, read, options.check_effects())


def case_of_frames(settings: CaseFile, jobs: pd.DataFrame, demand: pd.DataFrame | None) -> Case:
    """The case of a folder whose files have these cells."""

    def table(kind: Kind, frame: pd.DataFrame) -> _ReadTable:
        export = read_frame(Path(kind), frame, settings)
        return _checked_table(Path(kind), export, kind, settings, MOST_BAD_ROWS_SHOWN)

    return _case_of(settings, [table("jobs", jobs), *([] if demand is None else [table("demand", demand)])])


class _ReadTable(NamedTuple):
    """A case's table, and how its file contradicted or repeated itself."""

    table: pd.DataFrame
    corrections: list[str]


def _case_of(settings: CaseFile, read: Sequence[_ReadTable], warnings: Sequence[str] = ()) -> Case:
    """`read` has the jobs, and then the demand if there is any."""
    start, end = settings.start.timestamp(), settings.end.timestamp()
    demand = read[1].table if len(read) > 1 else demand_table([])
    notes = (*(sentence for each in read for sentence in each.corrections), *warnings)
    return Case(settings, start, end, read[0].table, demand, notes, synthetic=settings.synthetic)


def _read_table(folder: Path, kind: Kind, settings: Settings, options: ReadOptions) -> _ReadTable:
    paths = sorted(folder.glob(f"{kind}.*"))
    if len(paths) != 1:
        found = " and ".join(path.name for path in paths) or "none"
        raise InputError(f"{folder}: needs one file named like {kind}.csv or {kind}.xlsx, and has {found}.")
    (path,) = paths
    return _checked_table(path, read_file(path, settings, options), kind, settings)


def _checked_table(
    path: Path, export: Export, kind: Kind, settings: Settings, most_shown: int | None = None
) -> _ReadTable:
    if export.kind != kind:
        raise InputError(f"{path}: holds {export.kind}, not {kind}. Check which table is which.")
    export.refuse_bad_rows(path, "so nothing was replayed", most_shown)
    corrections = [f"{path.name}: {sentence}" for sentence in export.corrections]
    if export.kind != "demand":
        return _ReadTable(export.table, corrections)
    demand = usable(export.table, settings.services)
    if len(demand) < len(export.table):
        advice = capacity_advice(export.table, settings.services)
        raise InputError("\n".join([f"{path}: is not all known in GPUs.", *map(" ".join, advice)]))
    return _ReadTable(demand, corrections)
