"""Problem files: the certain, single-pool case of a problem, in JSON or YAML."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from gpuplan.config.documents import Section
from gpuplan.domain.cluster import Node
from gpuplan.domain.problem import Job, Problem, Service, doublings
from gpuplan.domain.workloads import DEFAULT_SPEEDUP, JobKind

VERSION = 1
MOST_GPUS = 32_768
MOST_JOBS = 50_000
MOST_SERVICES = 256
MOST_STEPS = 2_016
MOST_CELLS = 8_000_000  # Steps × GPUs, and likewise for jobs and services.

Name = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=0, le=1_000_000)]
Size = Annotated[int, Field(ge=1, le=1_000_000)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Duration = Annotated[float, Field(ge=1e-6, le=1e9)]


class NodeEntry(Section):
    name: Name
    gpus: Size


class ServiceEntry(Section):
    name: Name
    priority: Weight = 1.0
    min_gpus: Count
    max_gpus: Count
    swap_cap: Count
    holding: tuple[str, ...] = ()
    demand: tuple[Weight, ...]

    @model_validator(mode="after")
    def _has_a_band(self) -> Self:
        if self.min_gpus > self.max_gpus:
            raise ValueError(f"min_gpus ({self.min_gpus}) is above max_gpus ({self.max_gpus}); lower it")
        return self


class JobEntry(Section):
    id: Name
    kind: JobKind | None = None
    priority: Weight = 1.0
    gpus: Size
    hours: Duration
    max_gpus: Size | None = None
    speedup: Annotated[float, Field(ge=0.1, le=10)] = DEFAULT_SPEEDUP
    release_step: Count = 0
    holding: tuple[str, ...] = ()

    @field_validator("holding", mode="before")
    @classmethod
    def _null_is_not_running(cls, given: object) -> object:
        return () if given is None else given

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.max_gpus is not None and self.max_gpus < self.gpus:
            raise ValueError(f"max_gpus ({self.max_gpus}) is below gpus ({self.gpus}); raise or remove it")
        if self.holding and self.release_step:
            raise ValueError("a job with a holding is already running; remove its release_step")
        return self


class ProblemFile(Section):
    version: int = VERSION
    step_minutes: Duration = 30
    horizon_steps: Annotated[int, Field(ge=1, le=MOST_STEPS)] = 48
    half_life_hours: Duration = 12
    penalty: Weight = 8
    nodes: Annotated[list[NodeEntry], Field(min_length=1, max_length=MOST_GPUS)]
    services: Annotated[tuple[ServiceEntry, ...], Field(max_length=MOST_SERVICES)] = ()
    jobs: Annotated[tuple[JobEntry, ...], Field(max_length=MOST_JOBS)] = ()

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version != VERSION:
            raise ValueError(f"this gpuplan reads version {VERSION}; upgrade it to read a later one")
        return version

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        gpus = sum(node.gpus for node in self.nodes)
        if gpus > MOST_GPUS:
            raise ValueError(
                f"nodes: {gpus:,} GPUs is over the limit of {MOST_GPUS:,}; plan a part at a time"
            )
        sizes = sum(len(doublings(job.gpus, job.max_gpus)) for job in self.jobs)
        peaks = sum(min(service.max_gpus, gpus) for service in self.services)
        for count, what in (gpus, "GPUs"), (sizes, "sizes of jobs"), (peaks, "GPUs that services may hold"):
            if count * self.horizon_steps > MOST_CELLS:
                raise ValueError(
                    f"horizon_steps: {self.horizon_steps:,} steps × {count:,} {what} is over the limit of "
                    f"{MOST_CELLS:,}; use fewer, longer steps"
                )
        return self

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        _refuse_repeats("nodes", (node.name for node in self.nodes))
        _refuse_repeats("services", (service.name for service in self.services))
        _refuse_repeats("jobs", (job.id for job in self.jobs))
        for index, service in enumerate(self.services):
            if len(service.demand) != self.horizon_steps:
                raise ValueError(
                    f"services[{index}].demand: has {len(service.demand)} values; "
                    f"give one for each of the {self.horizon_steps} steps"
                )
        known = [gpu for node in self.nodes for gpu in Node(node.name, node.gpus).gpu_names()]
        _refuse_unknown_gpus("services", (service.holding for service in self.services), known)
        _refuse_unknown_gpus("jobs", (job.holding for job in self.jobs), known)
        return self


def load_problem(path: str | os.PathLike[str]) -> Problem:
    """Read a problem from a JSON or YAML file. Raises InputError, naming the field, if it is malformed."""
    file = ProblemFile.load(Path(path))
    return Problem(
        nodes=tuple(Node(**dict(node)) for node in file.nodes),
        services=tuple(Service(**dict(service)) for service in file.services),
        jobs=tuple(Job(**dict(job)) for job in file.jobs),
        step_minutes=file.step_minutes,
        horizon_steps=file.horizon_steps,
        half_life_hours=file.half_life_hours,
        penalty=file.penalty,
    )


def _refuse_repeats(field: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{field}: {name!r} appears {count} times; give it once")


def _refuse_unknown_gpus(field: str, holdings: Iterable[tuple[str, ...]], gpus: list[str]) -> None:
    known = set(gpus)
    for index, holding in enumerate(holdings):
        _refuse_repeats(f"{field}[{index}].holding", holding)
        for gpu in holding:
            if gpu not in known:
                raise ValueError(
                    f"{field}[{index}].holding: there is no GPU {gpu!r}; name one as in {gpus[0]!r}"
                )
