"""Problem files: a problem with no uncertainty, written in JSON or YAML.

Each entry of a file's lists has the fields of its namesake in `gpuplan.model`, with limits on their values.
"""

import difflib
import json
import os
import textwrap
from collections.abc import Collection, Iterable, Sequence
from dataclasses import MISSING, fields
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import Field, create_model, field_validator, model_validator

from gpuplan.config.documents import Schema, require_unique, validate
from gpuplan.model.cluster import DEFAULT_POOL, Node, NodeState, Pool, Team
from gpuplan.model.errors import InputError
from gpuplan.model.problem import Job, MaintenanceSteps, Problem, Service, doublings
from gpuplan.model.wording import printable

Name = Annotated[str, Field(min_length=1, max_length=256)]
Label = Annotated[str, Field(max_length=256)]
Count = Annotated[int, Field(ge=0, le=1_000_000)]
Size = Annotated[int, Field(ge=1, le=1_000_000)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Amount = Annotated[float, Field(ge=0, le=1e12)]
Duration = Annotated[float, Field(ge=1e-6, le=1e9)]

# A problem file is the certain case, so its jobs lack what only a live problem has.
_FROM_FORECASTS = ("min_gpus",)
_BOUNDS: dict[object, object] = {
    str: Label,
    float: Weight,
    int: Count,
    int | None: Count | None,
    tuple[str, ...]: tuple[Name, ...],
    "id": Name,
    "gpus": Size,
    "max_gpus": Size | None,
    "gpus_per_node": Size | None,
    "hours": Duration,
    "speedup": Annotated[float, Field(ge=0.1, le=10)],
    "holding": tuple[str, ...],
}

_given_once = partial(require_unique, fix="give it once")

VERSION = 1
MOST_GPUS = 32_768
MOST_JOBS = 50_000
MOST_SERVICES = 256
MOST_POOLS = 64
MOST_TEAMS = 1_024
MOST_WINDOWS = 1_024
MOST_DEPENDENCIES = 200_000
MOST_STEPS = 2_016
MOST_CELLS = 8_000_000  # Steps × GPUs, and likewise for jobs and services.
MOST_NAMED = 8


class PoolEntry(Schema):
    """A pool, which is the nodes that have one type of GPU. The pool `default` need not be listed."""

    name: Name
    """The pool's name."""
    speed: Annotated[float, Field(ge=0.001, le=1000)] = 1.0
    """Jobs run this many times as fast here as their `hours` say."""
    gpu_memory_gb: Weight | None = None
    """The memory of each GPU. If it is unset, any job fits."""
    price: Weight = 0.0
    """The price of a GPU-hour. It only breaks ties between pools."""


class TeamEntry(Schema):
    """A group of users who share a quota."""

    name: Name
    """The team's name, as in `jobs[].team`."""
    quota: Count | None = None
    """The GPUs that it is owed. If it is unset, the team has no limit."""
    borrow: Count = 0
    """The GPUs that it may hold beyond its `quota`."""
    share: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """Its fair share of the teams' use, relative to their shares."""
    used: Amount = 0.0
    """The GPU-hours that it has used in the past, already discounted for their age."""

    @model_validator(mode="after")
    def _borrows_above_a_quota(self) -> Self:
        if self.borrow and self.quota is None:
            raise ValueError("borrow counts GPUs above a quota; add a quota, or remove borrow")
        return self


class MaintenanceEntry(Schema):
    """A time in which some nodes take no new work."""

    name: Name
    """What the window is called in the reasons why jobs wait."""
    start_step: Count
    """The first step in which the nodes are closed."""
    end_step: Count
    """The step in which they open again. It may lie past the horizon."""
    nodes: Annotated[tuple[Name, ...], Field(min_length=1)]
    """The nodes that close."""

    @model_validator(mode="after")
    def _lasts(self) -> Self:
        if self.end_step <= self.start_step:
            raise ValueError(
                f"end_step ({self.end_step}) is not after start_step ({self.start_step}); raise it"
            )
        return self


class NodeEntry(Schema):
    """One machine. Its GPUs are named `NAME/0`, `NAME/1` and so on."""

    name: Name
    """The node's name."""
    gpus: Size
    """How many GPUs it has."""
    pool: Name = DEFAULT_POOL
    """The pool that it is in."""
    island: Label = ""
    """The fabric that it is on. A job's nodes all lie on one island."""
    cpus: Weight | None = None
    """The CPUs that it has for jobs. Services use none. If it is unset, there is no limit."""
    memory_gb: Weight | None = None
    """The memory that it has for jobs. Services use none. If it is unset, there is no limit."""
    state: NodeState = "up"
    """A node that is `drained` keeps its work and gains none. One that has `failed` gains none either, and
    services lose their GPUs on it.
    """


class ServiceEntry(Schema):
    """A real-time inference service, whose GPUs follow its demand."""

    name: Name
    """The service's name."""
    priority: Weight = 1.0
    """The cost of its unmet demand is multiplied by this."""
    min_gpus: Count
    """The fewest GPUs that it may hold."""
    max_gpus: Count
    """The most GPUs that it may hold."""
    swap_cap: Count
    """The most GPUs that it may gain and give up, added together, from one step to the next. Step 0 is
    compared with `holding`.
    """
    holding: tuple[str, ...] = ()
    """The GPUs that it holds now, such as `[node-0/6, node-0/7]`."""
    demand: tuple[Weight, ...]
    """The GPUs that it wants, with one value for each step of the horizon."""
    pool: Name = DEFAULT_POOL
    """The pool that it runs in."""
    replica_gpus: Size = 1
    """The GPUs in one replica. It holds whole replicas, each inside one node."""

    @model_validator(mode="after")
    def _has_a_band(self) -> Self:
        if self.min_gpus > self.max_gpus:
            raise ValueError(f"min_gpus ({self.min_gpus}) is above max_gpus ({self.max_gpus}); lower it")
        if 0 < self.max_gpus < self.replica_gpus:
            raise ValueError(
                f"replica_gpus ({self.replica_gpus}) is above max_gpus ({self.max_gpus}); lower it"
            )
        return self


def _job_fields() -> type[Schema]:
    """A schema with the fields and defaults of `Job`, each bounded as its name or else its type says."""
    bounded: dict[str, Any] = {
        field.name: (
            _BOUNDS.get(field.name) or _BOUNDS.get(field.type, field.type),
            ... if field.default is MISSING else field.default,
        )
        for field in fields(Job)
        if field.name not in _FROM_FORECASTS
    }
    return create_model("JobFields", __base__=Schema, **bounded)


class JobEntry(_job_fields()):  # type: ignore[misc]
    """A job, which holds one block of GPUs from its start to its end.

    `gpus_per_node` must divide `gpus`, and a job that has a `holding` may have no `release_step`.
    """

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.max_gpus is not None and self.max_gpus < self.gpus:
            raise ValueError(f"max_gpus ({self.max_gpus}) is below gpus ({self.gpus}); raise or remove it")
        if self.holding and self.release_step:
            raise ValueError("a job with a holding is already running; remove its release_step")
        if self.gpus_per_node and self.gpus % self.gpus_per_node:
            raise ValueError(f"gpus_per_node ({self.gpus_per_node}) must divide gpus ({self.gpus})")
        return self


class ProblemFile(Schema):
    """A problem file describes a cluster, its services and its jobs, with nothing uncertain.

    Every pool, team, node or job that an entry names must be in the file, and dependencies may not form a
    cycle.
    """

    version: int = VERSION
    """The version of this file's format."""
    step_minutes: Duration = 30
    """The length of a step, which is the unit of time in the plan."""
    horizon_steps: Annotated[int, Field(ge=1, le=MOST_STEPS)] = 48
    """How many steps the plan covers. They are numbered from 0."""
    half_life_hours: Duration = 12
    """Work that is done this far ahead is worth half as much as work done now."""
    penalty: Weight = 8
    """What one GPU-hour of unmet demand costs, in GPU-hours of jobs' work at the same priority."""
    nodes: Annotated[list[NodeEntry], Field(min_length=1, max_length=MOST_GPUS)]
    """The cluster's machines."""
    services: Annotated[tuple[ServiceEntry, ...], Field(max_length=MOST_SERVICES)] = ()
    """The real-time inference services."""
    jobs: Annotated[tuple[JobEntry, ...], Field(max_length=MOST_JOBS)] = ()
    """The running and waiting jobs. The `fifo` planner takes them in this order."""
    pools: Annotated[tuple[PoolEntry, ...], Field(max_length=MOST_POOLS)] = ()
    """What is known of each type of GPU."""
    teams: Annotated[tuple[TeamEntry, ...], Field(max_length=MOST_TEAMS)] = ()
    """The teams that share the cluster."""
    maintenance: Annotated[tuple[MaintenanceEntry, ...], Field(max_length=MOST_WINDOWS)] = ()
    """Times in which nodes take no new work."""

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
        if (links := sum(len(job.after) for job in self.jobs)) > MOST_DEPENDENCIES:
            raise ValueError(
                f"jobs: {links:,} dependencies is over the limit of {MOST_DEPENDENCIES:,}; plan fewer jobs"
            )
        pools = len({entry.pool for entry in self.nodes} | {entry.pool for entry in self.services})
        sizes = pools * sum(len(doublings(job.gpus, job.max_gpus)) for job in self.jobs)
        peaks = sum(min(service.max_gpus, gpus) for service in self.services)
        for count, what in (
            (gpus, "GPUs"),
            (sizes, "sizes and pools of jobs"),
            (peaks, "GPUs that services may hold"),
        ):
            if count * self.horizon_steps > MOST_CELLS:
                raise ValueError(
                    f"horizon_steps: {self.horizon_steps:,} steps × {count:,} {what} is over the limit of "
                    f"{MOST_CELLS:,}; use fewer, longer steps"
                )
        return self

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        _given_once("nodes", (node.name for node in self.nodes))
        _given_once("services", (service.name for service in self.services))
        _given_once("jobs", (job.id for job in self.jobs))
        _given_once("pools", (pool.name for pool in self.pools))
        _given_once("teams", (team.name for team in self.teams))
        _given_once("maintenance", (window.name for window in self.maintenance))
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

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        pools = {DEFAULT_POOL, *(pool.name for pool in self.pools)}
        _refuse_unknown("nodes[{}].pool", ([node.pool] for node in self.nodes), "pools", pools)
        _refuse_unknown("jobs[{}].pools", (job.pools for job in self.jobs), "pools", pools)
        with_nodes = {node.pool for node in self.nodes}
        _refuse_unknown(
            "services[{}].pool", ([s.pool] for s in self.services), "the nodes' pools", with_nodes
        )
        teams = {team.name for team in self.teams}
        _refuse_unknown(
            "jobs[{}].team", ([job.team] if job.team else [] for job in self.jobs), "teams", teams
        )
        nodes = {node.name for node in self.nodes}
        _refuse_unknown("jobs[{}].nodes", (job.nodes for job in self.jobs), "nodes", nodes)
        _refuse_unknown("maintenance[{}].nodes", (w.nodes for w in self.maintenance), "nodes", nodes)
        _refuse_unknown("jobs[{}].after", (job.after for job in self.jobs), "jobs", {j.id for j in self.jobs})
        return self

    @model_validator(mode="after")
    def _has_no_cycle(self) -> Self:
        try:
            TopologicalSorter({job.id: job.after for job in self.jobs if job.after}).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            index = [job.id for job in self.jobs].index(cycle[0])
            chain = " after ".join(cycle[:MOST_NAMED]) + " ..." * (len(cycle) > MOST_NAMED)
            raise ValueError(f"jobs[{index}].after: is a cycle ({chain}); remove one link") from None
        return self


def load_problem(path: str | os.PathLike[str]) -> Problem:
    """Read a problem from a JSON or YAML file. Raises InputError, naming the field, if it is malformed."""
    return _problem(ProblemFile.load(Path(path)))


def from_document(document: object, source: str) -> Problem:
    """The problem that a file with this content holds. Errors begin with `source`."""
    return _problem(validate(ProblemFile, document, source))


def to_document(problem: Problem) -> dict[str, Any]:
    """The problem as a file has it, in dicts and lists, with every default written out."""
    return {
        "version": VERSION,
        "step_minutes": problem.step_minutes,
        "horizon_steps": problem.horizon_steps,
        "half_life_hours": problem.half_life_hours,
        "penalty": problem.penalty,
        "pools": [entry_of(pool, PoolEntry) for pool in problem.pools],
        "nodes": [entry_of(node, NodeEntry) for node in problem.nodes],
        "teams": [entry_of(team, TeamEntry) for team in problem.teams],
        "maintenance": [
            {"name": w.name, "start_step": w.start, "end_step": w.end, "nodes": list(w.nodes)}
            for w in problem.maintenance
        ],
        "services": [entry_of(service, ServiceEntry) for service in problem.services],
        "jobs": [entry_of(job, JobEntry) for job in problem.jobs],
    }


def entry_of(part: object, schema: type[Schema]) -> dict[str, Any]:
    """Those of a node's, job's or other part's fields that its entry in a file has."""
    values = {name: getattr(part, name) for name in schema.model_fields}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def save_problem(problem: Problem, path: Path, notes: Sequence[str] = ()) -> None:
    """Write a problem file, without the defaults. Unless it is named .json it is YAML, headed by `notes`."""
    file = validate(ProblemFile, to_document(problem), str(path))
    axes = file.model_dump(include={"version", "step_minutes", "horizon_steps"})
    document = axes | file.model_dump(mode="json", exclude_defaults=True)
    if path.suffix.lower() == ".json":
        text = json.dumps(document) + "\n"
    else:
        text = "".join(f"# {line}\n" for note in notes for line in textwrap.wrap(printable(note), 108))
        text += yaml.dump(
            document, Dumper=yaml.CSafeDumper, sort_keys=False, default_flow_style=None, width=110
        )
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Name another file.") from None


def _problem(file: ProblemFile) -> Problem:
    return Problem(
        nodes=tuple(Node(**dict(node)) for node in file.nodes),
        services=tuple(Service(**dict(service)) for service in file.services),
        jobs=tuple(Job(**dict(job)) for job in file.jobs),
        step_minutes=file.step_minutes,
        horizon_steps=file.horizon_steps,
        half_life_hours=file.half_life_hours,
        penalty=file.penalty,
        pools=tuple(Pool(**dict(pool)) for pool in file.pools),
        teams=tuple(Team(**dict(team)) for team in file.teams),
        maintenance=tuple(
            MaintenanceSteps(w.name, w.start_step, w.end_step, w.nodes) for w in file.maintenance
        ),
    )


def _refuse_unknown(field: str, entries: Iterable[Iterable[str]], where: str, known: Collection[str]) -> None:
    for index, names in enumerate(entries):
        for name in names:
            if name not in known:
                nearest = difflib.get_close_matches(name, known, n=1)
                fix = f"did you mean {nearest[0]!r}?" if nearest else "add it there, or name one that is"
                raise ValueError(f"{field.format(index)}: {name!r} is not in {where}; {fix}")


def _refuse_unknown_gpus(field: str, holdings: Iterable[tuple[str, ...]], gpus: list[str]) -> None:
    known = set(gpus)
    for index, holding in enumerate(holdings):
        _given_once(f"{field}[{index}].holding", holding)
        for gpu in holding:
            if gpu not in known:
                raise ValueError(
                    f"{field}[{index}].holding: there is no GPU {gpu!r}; name one as in {gpus[0]!r}"
                )
