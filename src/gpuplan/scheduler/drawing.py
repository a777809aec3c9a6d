"""Drawing the plan: laying it out on numbered GPUs, step by step, for people to see and the checker to judge.

The plan counts in expected GPUs. Here each job gets a real block and keeps it for its median run time, so
the drawing shows what following the plan leads to if all goes as forecast and no other job arrives.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from gpuplan.model.checker import checked
from gpuplan.model.cluster import node_of
from gpuplan.model.jobs import Attempt, GpusByNode, JobSpec
from gpuplan.model.plan import PlacedJob, Plan, ServiceHolding
from gpuplan.model.problem import Job, MaintenanceSteps, Problem, Service
from gpuplan.model.units import HOUR, Instant
from gpuplan.optimizer.live.later_starts import with_later_starts
from gpuplan.scheduler.admission import pool_of
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.dispatch import dispatch
from gpuplan.scheduler.heuristic import standing_plan
from gpuplan.scheduler.lending import hand_over_idle
from gpuplan.scheduler.obligations import meet_obligations, unserved
from gpuplan.scheduler.problem import Step
from gpuplan.scheduler.queue import Queue
from gpuplan.scheduler.ranking import start_as_manager
from gpuplan.scheduler.service_targets import ServiceTarget
from gpuplan.scheduler.start_estimates import estimate_around
from gpuplan.scheduler.state import (
    Decision,
    Drawing,
    PlannedStart,
    Proposal,
    StandingPlan,
    StartEstimate,
)


def draw(context: SchedulingContext, decision: Decision, proposal: Proposal | None) -> Decision:
    """The decision with its drawing and warnings. `context` has the cluster as the actions leave it."""
    from gpuplan.optimizer.explanations.reasons import Verdict, explained

    plan = context.state.plan
    step = Step(context, ClusterState(context.settings, context.snapshot, {}, {}, context.parameters))
    order = step.queue.order(plan)
    schedule = with_later_starts(step.problem, step.step_0_of(step.cluster), step.classes_in(order))
    starts = standing_plan(step, step.cluster, schedule, plan).starts
    if plan.by == "milp":
        starts = {job_id: plan.starts.get(job_id, start) for job_id, start in starts.items()}

    grid = _Grid(context)
    grid.fill(replace(plan, starts=starts, held=()), decision.order)
    problem = grid.problem()
    draft = Plan("full" if plan.by == "milp" else "fast", 0.0, tuple(grid.jobs.values()), (), grid.services())
    verdicts = dict.fromkeys(starts, Verdict.NO_ROOM)
    verdicts |= dict.fromkeys(_too_risky(context, step.queue), Verdict.RISK)
    if ranked := dict.fromkeys(filter(starts.__contains__, decision.order), Verdict.RANKED):
        verdicts = {job_id: verdict for job_id, verdict in verdicts.items() if job_id not in ranked} | ranked
    draft = explained(problem, draft, verdicts, context.snapshot.limits)
    drawn = replace(checked(problem, draft), objective=-step.problem.cost(schedule))
    if proposal and proposal.cost is not None and proposal.bound is not None:
        drawn = replace(drawn, objective=-proposal.cost, bound=-proposal.bound)

    floors = {target.service.name: target.floor for target in context.targets}
    forecasts = context.forecasts
    warnings = [forecast.warning for forecast in forecasts.demand.values() if forecast.warning]
    return Decision(
        decision.actions,
        replace(decision.state, start_estimates=_estimates(context, starts, drawn)),
        Drawing(problem, drawn, forecasts.demand, floors, _run_times(context)),
        (*warnings, *forecasts.warnings, *drawn.warnings),
        decision.order,
    )


def problem_of(context: SchedulingContext) -> Problem:
    """The cluster as it stands, on numbered GPUs, with each job's median run time taken as certain."""
    return _Grid(context).problem()


def _too_risky(context: SchedulingContext, queue: Queue) -> list[str]:
    """The jobs whose risk to services is now above their worth, in every pool that they may use."""
    worth, is_risky = queue.worth(np.arange(len(queue.jobs))), np.ones(len(queue.jobs), bool)
    for pool in context.pools:
        if here := [index for index, job in enumerate(queue.jobs) if job.may_use(pool)]:
            jobs, gpus = [queue.jobs[index] for index in here], queue.gpus[here].tolist()
            prices = context.risk_in(pool).prices(gpus, context.firm_if_started(jobs, gpus, pool))
            is_risky[here] &= (prices > worth[here]) & bool(context.targets_in(pool))
    return list(compress(queue.ids, is_risky))


class _Run(NamedTuple):
    attempt: Attempt
    end: int


class _Grid:
    """The cluster's GPUs over the horizon, filled one step after another."""

    def __init__(self, context: SchedulingContext) -> None:
        self._context, snapshot = context, context.snapshot
        self._seconds, self._horizon = context.settings.step_seconds, context.settings.horizon_steps
        self._free = defaultdict(list, {node.name: node.gpu_names() for node in snapshot.nodes})
        # The jobs that end last are numbered first, and services from the other end, so free GPUs adjoin.
        left = sorted(((_hours_left(context, a), a) for a in snapshot.running), key=lambda pair: -pair[0])
        self._running = [_running_job(context, a, hours, self._take(a.nodes)) for hours, a in left]
        self._waiting = {job.id: _waiting_job(context, job) for job in snapshot.waiting}
        self.jobs = {job.id: PlacedJob(job.id, 0, job.holding) for job in self._running}
        self._held = {
            target.service.name: [self._take(snapshot.holdings.get(target.service.name, {}), from_end=True)]
            for target in context.targets
        }
        self._frame = self.problem()
        self._runs = {
            job.id: _Run(attempt, self._frame.run_steps(job, attempt.gpus))
            for job, (_, attempt) in zip(self._running, left, strict=True)
        }

    def problem(self) -> Problem:
        context, settings = self._context, self._context.settings
        return Problem(
            nodes=tuple(context.snapshot.nodes),
            services=tuple(
                _service(context, t, self._held[t.service.name][0], self._horizon) for t in context.targets
            ),
            jobs=(*self._running, *self._waiting.values()),
            step_minutes=settings.step_minutes,
            horizon_steps=self._horizon,
            half_life_hours=settings.planning.half_life_hours,
            pools=tuple(pool_of(settings, name) for name in context.pools),
            teams=context.teams,
            maintenance=tuple(
                MaintenanceSteps(
                    w.name,
                    max(math.floor(_step_at(context, w.start)), 0),
                    math.ceil(_step_at(context, w.end)),
                    w.nodes,
                )
                for w in context.snapshot.maintenance
            ),
        )

    def services(self) -> tuple[ServiceHolding, ...]:
        return tuple(ServiceHolding(name, tuple(steps)) for name, steps in self._held.items())

    def fill(self, plan: StandingPlan, order: Sequence[str]) -> None:
        """Follow the plan through the horizon, with the code that will carry it out.

        The jobs in `order` start as their cluster manager should start them.
        """
        context = self._context
        windows = [
            replace(real, start=self._time(steps.start), end=self._time(steps.end))
            for real, steps in zip(context.snapshot.maintenance, self._frame.maintenance, strict=True)
        ]
        # Jobs that are only observed are drawn too. A drawing has no way to stop a job that it starts.
        as_drawn = partial(replace, managed=True, checkpointable=False, queue="", limit_seconds=None)
        jobs = {job.id: as_drawn(job) for job in context.snapshot.waiting}
        ranked = {job_id: jobs[job_id] for job_id in order if job_id in jobs}
        waiting = [replace(job, managed=False) if job.id in ranked else job for job in jobs.values()]
        services = {name: replace(s, yielding=frozenset()) for name, s in context.snapshot.services.items()}
        snapshot = replace(
            context.snapshot,
            waiting=waiting,
            maintenance=windows,
            services=services,
            pending=(),
            priorities={},
        )
        state = replace(context.state, swaps_spent={}, warming={})
        for step in range(1, self._horizon):
            self._end([job_id for job_id, run in self._runs.items() if run.end == step])
            snapshot = replace(
                snapshot, time=self._time(step), running=[r.attempt for r in self._runs.values()]
            )
            then, cluster, reserved = meet_obligations(context.of(snapshot, state), is_new_plan=True)
            dispatch(then, cluster, plan, reserved)
            start_as_manager(then, cluster, [job for job in ranked.values() if job.id not in self.jobs])
            hand_over_idle(then.targets, cluster, reserved)
            for job_id in cluster.stopped:
                self.jobs[job_id] = replace(self.jobs[job_id], stop=step)
            self._end(list(cluster.stopped))
            self._number(cluster, step)
            waiting = [job for job in snapshot.waiting if job.id not in cluster.started]
            # A stopped job is not drawn again, but it has not ended for those that wait for it.
            awaited = {earlier for job in waiting for earlier in job.after} if cluster.stopped else ()
            waiting += [
                replace(a.job, managed=False, queue="") for i, a in cluster.stopped.items() if i in awaited
            ]
            snapshot = replace(snapshot, waiting=waiting, holdings=cluster.holdings)
            state = replace(state, reservations=unserved(reserved, cluster))

    def _end(self, job_ids: Sequence[str]) -> None:
        for job_id in job_ids:
            del self._runs[job_id]
            self._give_back(self.jobs[job_id].gpus)

    def _number(self, cluster: ClusterState, step: int) -> None:
        """Name the GPUs that the services and the new jobs hold in this step."""
        kept = {}
        for name, steps in self._held.items():
            wanted, kept[name] = Counter(cluster.holdings.get(name, {})), list[str]()
            for gpu in steps[-1]:
                wanted[node_of(gpu)] -= 1
                if wanted[node_of(gpu)] >= 0:
                    kept[name].append(gpu)
                else:
                    self._give_back([gpu])
        for job_id, attempt in cluster.started.items():
            speed = self._frame.pool(self._context.pool_of(attempt)).speed
            self.jobs[job_id] = PlacedJob(job_id, step, self._take(attempt.nodes))
            self._runs[job_id] = _Run(
                attempt, step + self._frame.run_steps(self._waiting[job_id], attempt.gpus, speed)
            )
            if len(attempt.nodes) == 1:  # A cluster manager picks the GPUs, so they need not be adjacent.
                self._waiting[job_id] = replace(self._waiting[job_id], gpus_per_node=attempt.gpus)
        for name, steps in self._held.items():
            gained = Counter(cluster.holdings.get(name, {})) - Counter(map(node_of, kept[name]))
            steps.append((*kept[name], *self._take(gained, from_end=True)))

    def _take(self, nodes: GpusByNode, from_end: bool = False) -> tuple[str, ...]:
        return tuple(
            self._free[node].pop(-1 if from_end else 0) for node, n in nodes.items() for _ in range(n)
        )

    def _give_back(self, gpus: Sequence[str]) -> None:
        for gpu in gpus:
            self._free[node_of(gpu)].append(gpu)
        for node in set(map(node_of, gpus)):
            self._free[node].sort(key=lambda gpu: (len(gpu), gpu))

    def _time(self, step: int) -> Instant:
        return self._context.step_start + step * self._seconds


def _estimates(
    context: SchedulingContext, starts: Mapping[str, PlannedStart], drawn: Plan
) -> dict[str, StartEstimate]:
    """Each range takes in both the planned start and the one that is drawn."""
    estimates = {}
    for job_id, step in drawn.explanation.starts.items():
        if step is not None:
            shown = context.step_start + step * context.settings.step_seconds
            around = estimate_around(context, max(starts[job_id].time or shown, context.snapshot.time))
            estimates[job_id] = StartEstimate(min(around.earliest, shown), max(around.latest, shown))
    return estimates


def _run_times(context: SchedulingContext) -> dict[str, tuple[int, ...]]:
    """The jobs of an array share one curve, which is read once."""
    snapshot, levels, curves = context.snapshot, (0.1, 0.5, 0.9), context.forecasts.run_times
    quantiles = cache(lambda curve: tuple(round(curve.quantile(q)) for q in levels))
    waiting = {job.id: quantiles(curves[job.id]) for job in snapshot.waiting}
    return waiting | {
        a.job.id: tuple(round(snapshot.time - a.started + context.seconds_left(a, q)) for q in levels)
        for a in snapshot.running
    }


def _step_at(context: SchedulingContext, time: Instant) -> float:
    return (time - context.step_start) / context.settings.step_seconds


def _hours_left(context: SchedulingContext, attempt: Attempt) -> float:
    """Step 0 is partly over, and a plan counts from its start."""
    left = context.seconds_left(attempt, context.parameters.planning_quantile)
    return (context.snapshot.time - context.step_start + left) / HOUR


def _running_job(context: SchedulingContext, attempt: Attempt, hours: float, holding: tuple[str, ...]) -> Job:
    job, settings = attempt.job, context.settings
    return Job(
        **job.request(gpus=attempt.gpus, checkpointable=settings.may_stop(job)),
        hours=hours,
        holding=holding,
        deadline_step=_deadline_step(context, job),
        lost_hours=settings.planning.lost_work_minutes / 60,
    )


def _waiting_job(context: SchedulingContext, job: JobSpec) -> Job:
    return Job(
        **job.request(),
        hours=context.likely_seconds(job) / HOUR,
        min_gpus=min((context.fewest_gpus(job, p) for p in context.pools if job.may_use(p)), default=0),
        release_step=max(0, math.ceil(_step_at(context, job.earliest))) if job.earliest else 0,
        deadline_step=_deadline_step(context, job),
    )


def _deadline_step(context: SchedulingContext, job: JobSpec) -> int | None:
    return None if job.deadline is None else math.floor(_step_at(context, job.deadline))


def _service(
    context: SchedulingContext, target: ServiceTarget, holding: tuple[str, ...], steps: int
) -> Service:
    """Step 0 is decided, so it has no swaps left."""
    service, state = target.service, context.snapshot.services.get(target.service.name)
    return Service(
        name=service.name,
        demand=tuple(target.firm.take(range(steps), mode="clip").tolist()),
        min_gpus=service.min_gpus,
        max_gpus=service.max_gpus,
        swap_cap=service.swap_cap,
        priority=target.penalty,
        holding=holding,
        pool=service.pool,
        replica_gpus=service.replica_gpus,
        swaps_spent=service.swap_cap,
        pod_gpus=context.settings.pod_gpus(service, state),
    )
