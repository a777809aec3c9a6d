"""The heuristic: dispatch in order for step 0, a list schedule for the rest, and a short search."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuplan.model.jobs import Attempt
from gpuplan.optimizer.live.later_starts import with_later_starts
from gpuplan.optimizer.live.problem import Schedule
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.dispatch import dispatch
from gpuplan.scheduler.lending import hand_over_idle
from gpuplan.scheduler.preemption import preempt_for_jobs
from gpuplan.scheduler.problem import Step
from gpuplan.scheduler.state import Reservation, StandingPlan


@dataclass(frozen=True, slots=True)
class Answer:
    """A plan for a step: the cluster as its step 0 leaves it, its whole schedule, and what that costs."""

    cluster: ClusterState
    plan: StandingPlan
    schedule: Schedule
    cost: float


def decide(
    context: SchedulingContext, cluster: ClusterState, reserved: Mapping[str, Reservation]
) -> tuple[ClusterState, StandingPlan]:
    """The cluster as the heuristic leaves it in a new step, and the plan for the jobs that still wait.

    If no job is new and none can start, there is nothing to choose, and the last plan stands.
    """
    standing, tried = StandingPlan(starts=context.state.plan.starts), cluster.copy()
    is_same_queue = standing.starts.keys() == {job.id for job in context.snapshot.waiting}
    if is_same_queue and standing.starts:
        dispatch(context, tried, standing, reserved)
    if tried.started or not is_same_queue:
        answer = solve(Step(context, cluster), reserved)
        return answer.cluster, answer.plan
    hand_over_idle(context.targets, cluster, reserved)
    return cluster, standing


def solve(step: Step, reserved: Mapping[str, Reservation]) -> Answer:
    """The best of a few plans. The last plan's order stands unless another is clearly better."""
    best = _build(step, reserved, StandingPlan(starts=step.context.state.plan.starts))
    for plan in _alternatives(step, best):
        if (other := _build(step, reserved, plan)).cost < best.cost - step.least_gain:
            best = other
    if step.stoppable:  # The cycle would make these stops, so they are part of what the MILP must beat.
        best = min(best, _build(step, reserved, best.plan, step.stoppable), key=lambda answer: answer.cost)
    return replace(best, plan=standing_plan(step, best.cluster, best.schedule, best.plan))


def standing_plan(step: Step, cluster: ClusterState, schedule: Schedule, plan: StandingPlan) -> StandingPlan:
    """The plan, with a start from the schedule for each job that is left waiting."""
    order = map(step.queue.ids.__getitem__, step.queue.order(plan).tolist())
    waiting = [
        job_id for job_id in dict.fromkeys([*order, *cluster.stopped]) if job_id not in cluster.started
    ]
    return replace(plan, starts=step.planned_starts(schedule, waiting))


def _alternatives(step: Step, first: Answer) -> Iterator[StandingPlan]:
    """The order of urgency, and then holding back each of the largest jobs that would start."""
    moves = step.context.parameters.search_moves
    if moves and (step.queue.order() != step.queue.order(first.plan)).any():
        yield StandingPlan()
    # A team's quota is its due, so its job is not held back for a borrower to pass it.
    started = [
        attempt
        for job_id, attempt in first.cluster.started.items()
        if job_id not in step.cluster.started and not step.cluster.admission.is_owed(attempt.job)
    ]
    for attempt in sorted(started, key=lambda attempt: -attempt.gpus)[: max(moves - 1, 0)]:
        yield replace(first.plan, held=(attempt.job.id,))


def _build(
    step: Step, reserved: Mapping[str, Reservation], plan: StandingPlan, stoppable: Sequence[Attempt] = ()
) -> Answer:
    cluster = step.cluster.copy()
    dispatch(step.context, cluster, plan, reserved, step.queue)
    preempt_for_jobs(step.context, cluster, plan, reserved, stoppable)
    hand_over_idle(step.context.targets, cluster, reserved)
    step_0 = step.step_0_of(cluster)
    stopped = [job_class for job_class in step.problem.classes if job_class in step_0.stops]
    schedule = with_later_starts(step.problem, step_0, step.classes_in(step.queue.order(plan)) + stopped)
    return Answer(cluster, plan, schedule, step.problem.cost(schedule))
