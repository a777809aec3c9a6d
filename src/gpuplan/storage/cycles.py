"""The form in which a cycle is stored: whole, and as a digest that does not grow with the queue."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, with_config

from gpuplan.model.plan import PlacedJob, Plan, ServiceHolding, StoredExplanation, WaitingJob
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import Instant
from gpuplan.scheduler.state import SchedulerState, StandingPlan

ValueT = TypeVar("ValueT")

# A digest names this many of the jobs that are left waiting, and keeps this many warnings.
DIGEST_JOBS, DIGEST_WARNINGS = 200, 20

# The stored state spells these fields differently from the code.
_STORED_KEYS = {
    "scheduler_state": "memory",
    "start_estimates": "promises",
    "metrics_stale": "blind",
    "terminating": "remnant",
    "unfinished": "fates",
}
STORED_NAMES = ConfigDict(alias_generator=lambda name: _STORED_KEYS.get(name, name), serialize_by_alias=True)


@dataclass(frozen=True, slots=True)
class ForecastBand:
    """A service's forecast in GPUs, for each step of the plan."""

    p10: tuple[float, ...]
    p50: tuple[float, ...]
    p90: tuple[float, ...]
    floor: tuple[int, ...]


@with_config(STORED_NAMES)
@dataclass(frozen=True, slots=True)
class CycleContext:
    """What a cycle knew when it decided.

    `snapshot` is as observed, before any action. `run_steps` is how long the plan runs each placed job.
    `run_times` has the P10, median and P90 of each job's present or next attempt, in seconds.
    """

    snapshot: Snapshot
    scheduler_state: SchedulerState
    step_start: Instant
    step_seconds: float
    run_steps: Mapping[str, int] = field(default_factory=dict)
    bands: Mapping[str, ForecastBand] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    run_times: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class StoredCycle:
    """A cycle's context and plan, as they are stored.

    Step 0 of `plan` is the cluster as the actions leave it, or in shadow mode would have.
    """

    context: CycleContext
    plan: Plan

    def dump(self, exclude_defaults: bool = False) -> dict[str, Any]:
        context = _CONTEXT.dump_python(self.context, mode="json", exclude_defaults=exclude_defaults)
        return {"basis": context, "plan": self.plan.to_dict()}

    @classmethod
    def load(cls, stored: dict[str, Any]) -> "StoredCycle":
        return cls(_CONTEXT.validate_python(stored["basis"]), _load_plan(stored["plan"]))


@dataclass(frozen=True, slots=True)
class OtherJobs:
    """The waiting jobs that a digest does not name: how many they are, and how many GPUs they ask for.

    `runs` says where the plan puts them. By their kind and by GPU, it has a number whose bit `n` is set if
    one of them runs there in step `n`. Some of them are `backed_off`, and the oldest was `submitted` then.
    """

    count: int = 0
    gpus: int = 0
    runs: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    backed_off: int = 0
    backed_off_gpus: int = 0
    submitted: Instant | None = None


@dataclass(frozen=True, slots=True)
class CycleDigest:
    """A cycle in a form that grows with the cluster, but not with the queue. It is only for showing.

    `cycle` has the jobs that run or start now, and the next `DIGEST_JOBS` to start.
    """

    cycle: StoredCycle
    others: OtherJobs
    other_warnings: int = 0

    @classmethod
    def of(cls, cycle: StoredCycle) -> "CycleDigest":
        context, plan = cycle.context, cycle.plan
        snapshot, starts = context.snapshot, plan.explanation.starts
        placed = {job.id: job for job in plan.jobs}
        later = [job for job in snapshot.waiting if job.id not in placed or placed[job.id].start]
        later.sort(key=lambda job: math.inf if (step := starts.get(job.id)) is None else step)
        others = later[DIGEST_JOBS:]
        runs = defaultdict[str, dict[str, int]](dict)
        for job in others:
            if run := placed.get(job.id):
                steps = ((1 << context.run_steps[job.id]) - 1) << run.start
                by_gpu = runs[job.kind or "job"]
                by_gpu |= {gpu: by_gpu.get(gpu, 0) | steps for gpu in run.gpus}
        tasks = [1 + snapshot.unlisted.get(job.id, 0) for job in others]
        gpus = sum(count * job.gpus for count, job in zip(tasks, others, strict=True))
        paused = {
            i for i, backoff in context.scheduler_state.backoffs.items() if backoff.until > snapshot.time
        }
        sizes = [job.gpus for job in others if job.id in paused]
        oldest = min((job.submitted for job in others), default=None)
        return cls(
            _without(cycle, {job.id for job in others}),
            OtherJobs(sum(tasks), gpus, dict(runs), len(sizes), sum(sizes), oldest),
            len(context.warnings[DIGEST_WARNINGS:]),
        )

    def dump(self) -> dict[str, Any]:
        # Defaults are most of a job's fields, and would be most of the time that reading takes.
        cycle = self.cycle.dump(exclude_defaults=True)
        return {"cycle": cycle, "others": asdict(self.others), "warnings": self.other_warnings}

    @classmethod
    def load(cls, stored: dict[str, Any]) -> "CycleDigest":
        return cls(StoredCycle.load(stored["cycle"]), OtherJobs(**stored["others"]), stored["warnings"])


_CONTEXT = TypeAdapter(CycleContext)


def _without(cycle: StoredCycle, job_ids: Collection[str]) -> StoredCycle:
    """The cycle without these waiting jobs, and without what only the next cycle needs of any job."""

    def rest(by_job: Mapping[str, ValueT]) -> dict[str, ValueT]:
        return {job_id: value for job_id, value in by_job.items() if job_id not in job_ids}

    context, plan = cycle.context, cycle.plan
    snapshot, state = context.snapshot, context.scheduler_state
    snapshot = replace(
        snapshot,
        waiting=[job for job in snapshot.waiting if job.id not in job_ids],
        unlisted=rest(snapshot.unlisted),
        unplanned=rest(snapshot.unplanned),
        withheld=frozenset(),
        warnings=(),
        limits=(),
        same_cause={},
        pending=(),
        priorities={},
    )
    state = SchedulerState(
        plan=StandingPlan(state.plan.by),
        start_estimates=rest(state.start_estimates),
        backoffs=rest(state.backoffs),
    )
    context = replace(
        context,
        snapshot=snapshot,
        scheduler_state=state,
        run_steps=rest(context.run_steps),
        run_times={},
        warnings=context.warnings[:DIGEST_WARNINGS],
    )
    plan = replace(
        plan,
        jobs=tuple(job for job in plan.jobs if job.id not in job_ids),
        waiting=tuple(job for job in plan.waiting if job.id not in job_ids),
        explanation=StoredExplanation(rest(plan.explanation.starts), rest(plan.explanation.reasons)),
        warnings=(),
    )
    return StoredCycle(context, plan)


def _load_plan(stored: dict[str, Any]) -> Plan:
    explained = [job for job in stored["jobs"] + stored["waiting"] if "reason" in job]
    explanation = StoredExplanation(
        {job["id"]: job["expected_start"] for job in explained},
        {job["id"]: job["reason"] for job in explained},
    )
    return Plan(
        stored["mode"],
        stored["objective"],
        tuple(PlacedJob(job["id"], job["start"], tuple(job["gpus"]), job["stop"]) for job in stored["jobs"]),
        tuple(WaitingJob(job["id"], explanation) for job in stored["waiting"]),
        tuple(ServiceHolding(held["name"], tuple(map(tuple, held["gpus"]))) for held in stored["services"]),
        stored["bound"],
        tuple(stored["warnings"]),
        explanation,
    )
