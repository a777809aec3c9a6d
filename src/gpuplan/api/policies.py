"""A user's own policy in a replay: what its function is shown, and the check of what it returns."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from typing import TypeAlias

from gpuplan.api.arguments import described
from gpuplan.model.errors import InputError
from gpuplan.model.forecasts import SurvivalCurve
from gpuplan.model.jobs import JobKind, JobSpec
from gpuplan.model.units import HOUR
from gpuplan.model.wording import named
from gpuplan.scheduler import baselines
from gpuplan.scheduler.baselines.turn import Turn
from gpuplan.simulation.forecasters import LearnedRunTimes
from gpuplan.simulation.policies import NamedPolicy

CONTRACT = "A policy takes the list of waiting jobs, and returns them all in the order in which to try them."


@dataclass(frozen=True, slots=True)
class QueuedJob:
    """A waiting job, as your own policy is shown it: with only what is known at that moment of a replay.

    It has no run time, outcome or real start. Nor has it the job table's further columns, since any of them
    may have been recorded after the job ran.
    """

    id: str
    """Its id in the job table."""
    gpus: int
    """The GPUs that it asks for."""
    priority: float
    """Its weight beside other jobs. The usual one is 1."""
    team: str
    """Its team, or empty text."""
    user: str
    """Who submitted it, or empty text."""
    kind: JobKind | None
    """The sort of work that it does, if that is known."""
    submitted: datetime
    """When it was submitted, in UTC."""
    deadline: datetime | None
    """When it should have ended, in UTC."""
    waited_hours: float
    """The time since it was submitted, or since its earliest start."""
    limit_hours: float | None
    """Its time limit, if it has one."""
    forecast_hours: float
    """The median of gpuplan's forecast of its run time, from only the jobs seen so far."""
    team_gpus: int
    """The GPUs that its team's jobs hold now."""


Ordering: TypeAlias = Callable[[list[QueuedJob]], Iterable[QueuedJob]]
Policy: TypeAlias = str | Ordering
"""The name of one of gpuplan's policies, or a function that puts a list of `QueuedJob` in order.

The function is called at each event at which there are enough free GPUs for some job. Its list is in order of
submission, and leaves out jobs that still wait for a time or for another job. Each job that fits is then
started, and one that does not is skipped. The services keep their peaks, and quotas and the other rules hold.

If it returns anything but the jobs that it was given, once each, `replay` raises `InputError`. An exception
of its own reaches you unchanged.
"""


def own_policy(name: str, function: Ordering) -> NamedPolicy:
    """First fit in the function's order, with the services' peaks reserved."""
    _require_one_argument(name, function)
    median_seconds = lru_cache(maxsize=1 << 14)(lambda curve: SurvivalCurve.quantile(curve, 0.5))

    def order(turn: Turn, jobs: list[JobSpec]) -> list[JobSpec]:
        now, curves, held = turn.snapshot.time, turn.forecasts.run_times, Counter[str]()
        for attempt in turn.snapshot.running:
            held[attempt.job.team] += attempt.gpus
        shown = [_queued(job, now, median_seconds(curves[job.id]), held[job.team]) for job in jobs]
        try:
            answer = function(shown)
            # One too many is enough to find the fault, and a generator may never end.
            ordered = list(islice(answer, len(jobs) + 1)) if _has_an_order(answer) else None
        except Exception as error:  # It is the user's own, and its traceback shows them the line.
            error.add_note(f"Raised by the policy {name!r}. {CONTRACT}")
            raise
        by_id = {job.id: job for job in jobs}
        if ordered is None or (fault := _fault(ordered, by_id)):
            fault = described(answer) if ordered is None else fault
            raise InputError(f"policy {name!r}: returned {fault}. {CONTRACT}")
        return [by_id[job.id] for job in ordered]

    return NamedPolicy(name, lambda _: baselines.first_fit_in(order), LearnedRunTimes)


def _require_one_argument(name: str, function: Ordering) -> None:
    try:
        inspect.signature(function).bind([])
    except TypeError:
        raise InputError(f"policy {name!r}: cannot be called with one argument. {CONTRACT}") from None
    except ValueError:  # Some built-in functions, such as `list`, have no signature.
        pass


def _queued(job: JobSpec, now: float, forecast_seconds: float, team_gpus: int) -> QueuedJob:
    return QueuedJob(
        id=job.id,
        gpus=job.gpus,
        priority=job.priority,
        team=job.team,
        user=str(job.description.get("user", "")),
        kind=job.kind,
        submitted=datetime.fromtimestamp(job.submitted, UTC),
        deadline=None if job.deadline is None else datetime.fromtimestamp(job.deadline, UTC),
        waited_hours=(now - job.ready) / HOUR,
        limit_hours=None if job.limit_seconds is None else job.limit_seconds / HOUR,
        forecast_hours=forecast_seconds / HOUR,
        team_gpus=team_gpus,
    )


def _has_an_order(answer: object) -> bool:
    return isinstance(answer, Iterable) and not isinstance(answer, str | Set | Mapping)


def _fault(ordered: list[QueuedJob], waiting: Mapping[str, JobSpec]) -> str | None:
    """What keeps it from being the waiting jobs, once each."""
    for entry in ordered:
        if not isinstance(entry, QueuedJob):
            return f"{described(entry)} in place of a job"
    times = Counter(job.id for job in ordered)
    if strangers := [job_id for job_id in times if job_id not in waiting]:
        return f"{named('job', map(repr, strangers))}, which it was not given"
    if repeated := [job_id for job_id, count in times.items() if count > 1]:
        return f"{named('job', map(repr, repeated))} more than once"
    if missing := [job_id for job_id in waiting if job_id not in times]:
        return f"an order without {named('job', map(repr, missing))}"
    return None
