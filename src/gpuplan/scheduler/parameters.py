"""Every constant that tunes the scheduler, in one object."""

from dataclasses import dataclass

import numpy as np

from gpuplan.model.units import HOUR, MINUTE, WEEK, Floats, Ints


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerParameters:
    """The scheduler's tuning constants. Durations are in seconds, unless the name says hours or days.

    Operators set none of these. To try other values, replay a case with them:

        case = replace(case, parameters=SchedulerParameters(patience=24 * HOUR))
    """

    # Run times

    planning_quantile: float = 0.5
    """The hard rules take this quantile of a job's forecast as its run time. Risk uses the whole curve."""
    safe_quantile: float = 0.9
    """A job is fitted before a deadline or a maintenance window by this quantile of its run time."""

    # The order of the queue

    wait_cost: float = 3.0
    """An hour's wait costs a new one-GPU job of priority 1 this many GPU-hours."""
    patience: float = 60 * HOUR
    """Once a job has waited this long, each further hour costs twice as much as its first."""
    size_exponent: float = 0.25
    """A job's cost of waiting grows with its GPUs to this power, or big jobs would always be last."""
    value_at_stake: float = 0.1
    """Work that is put off is not lost, so a job may risk only this share of its value."""
    deadline_margin: float = 12 * HOUR
    """A job goes to the front once it has less than this to spare before its deadline."""
    arrival_wait_hours: float = 5.0
    """A later arrival that finds its GPUs taken is expected to wait this many hours."""
    arrivals_half_life_hours: float = 24
    """The waits of later arrivals count for half when they are this many hours away."""

    # Stopping jobs

    shortest_trial: float = 2 * HOUR
    """A job that may be stopped is ranked by its chance of ending in a trial of at least this long."""
    urgency_to_stop: float = 2.0
    """A job is stopped only for one that is this many times as urgent, or whose deadline is near."""
    wait_hours_saved: float = 10.0
    """A stop is taken to spare the waiting jobs this many hours."""
    pause_hours: float = 4.0
    """A stop is taken to hold up the stopped job for this many hours."""
    lost_share: float = 0.03
    """Stops may lose this share of the work done. The bar for a stop rises as that budget runs out."""
    lost_budget_hours: float = 72
    """Stops may run ahead of their budget by this many hours' worth of it."""

    # The solvers

    search_moves: int = 3
    """The heuristic tries this many other plans in each step, such as holding back a large job."""
    clear_gain: float = 10.0
    """A plan replaces another only if it costs this many GPU-hours less, at the jobs' mean priority."""
    change_hours: float = 4.0
    """Moving the planned start of a job whose forecast is sharp costs as much as this many hours' wait."""
    few_classes: int = 20
    """Like jobs are grouped into classes, more and more coarsely until there are no more than this."""
    most_classes: int = 64
    """The problem holds this many classes at most. Other jobs are still offered the GPUs that remain."""
    most_stops: int = 8
    """The MILP considers stopping this many of the least urgent jobs, and as many that could grow."""
    stop_cost_factor: float = 2.0
    """A plan pays this many times over for the work that a stop loses."""
    milp_nodes: int = 20
    """The MILP explores this many branch-and-bound nodes at most, so that its answer is repeatable."""

    # The price of a service's shortfall

    penalty_per_allowance: float = 0.02
    """An unmet GPU-hour first costs this many GPU-hours of work, over the allowance, `1 − served`."""
    least_allowance: float = 1e-5
    """The allowance counts as at least this, so that a target of 100% has a price."""
    allowance_aim: float = 0.7
    """The price aims at this much of the allowance. Aiming at all of it would miss half the time."""
    days_of_debt_per_doubling: float = 2.0
    """The price doubles for each this many days' allowance that a service has missed beyond that aim."""
    least_doublings: float = -1.0
    """The price may fall this far while a service is served well, in doublings."""
    most_doublings: float = 6.0
    """The price may rise this far while a service falls short, in doublings."""

    # The risk of lending

    period_ends_hours: tuple[float, ...] = (
        0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 21, 24, 30, 36, 48, 60, 72, 96, 120, 144, 168,
    )  # fmt: skip
    """The ends of the problem's periods. They span a week, so that Saturday's loan meets Monday's peak."""
    overrun_correlation: float = 0.15
    """How closely jobs overrun together. Taken as independent, a burst of small ones would look safe."""
    risk_budget_hours: float = 10
    """The price of risk doubles when the shortfall already expected equals this many hours' allowance."""
    shortest_loan: float = 2 * HOUR
    """A job runs this long before a solver may stop it, so a checkpointable job is a risk for this long."""
    recall_share: float = 0.03
    """If a loan can be recalled, a miss lasts for this share of a step, and for the replica's warm-up."""
    recall_quantile: float = 0.6
    """A service holds this quantile of its demand even if it can recall loans, as a recall loses work."""
    moving_time: float = 3 * HOUR
    """Services move off a node this long before its maintenance, to leave time for swap caps and warm-up."""

    # Reservations for jobs that smaller ones keep passing

    earliest_reservation: float = 1 * HOUR
    """A job waits at least this long before nodes are emptied for it, unless its deadline is near."""
    latest_reservation: float = WEEK
    """After this wait, nodes are emptied for a job whatever that costs others."""
    hours_of_arrivals: float = 4.0
    """Emptying nodes is taken to hold up the waiting jobs, and those that arrive in this many hours."""
    drain_cost: float = 2.2
    """An hour of emptying holds them up this many hours, times the root of the job's share of the pool."""
    wide_share: float = 0.25
    """A job is wide if it needs this share of its pool. It seldom finds room by chance."""
    brief_hours: float = 1.0
    """A wide job is brief if it runs for under this many hours, so that its nodes soon come back."""
    brief_discount: float = 0.25
    """Only this share of the cost of emptying nodes counts against a wide, brief job."""
    longest_wide_wait: float = 48 * HOUR
    """After this wait, a wide job may hold up any queue, however fast that queue grows."""
    short_delay_hours: float = 5.0
    """Such a job may hold up the queue for this many hours."""
    small_share: float = 0.1
    """A job is small if it needs at most this share of its pool."""
    longest_hold: float = 36 * HOUR
    """A small job that has room is held back for later arrivals for no longer than this."""
    reservation_quantile: float = 0.8
    """A reservation is due when each job on its nodes has ended with this chance."""
    share_of_owners_risk: float = 0.02
    """While a reservation waits, others may take this share of its job's risk, or half of what it leaves."""
    late_doubling: float = 12 * HOUR
    """Once a reservation is late, the risk that its job may take doubles this often."""
    most_late_doublings: int = 30
    """That risk doubles at most this many times."""
    quota_patience: float = 24 * HOUR
    """After this wait, a job's team keeps quota free for it."""

    # Start estimates

    start_estimate_factors: tuple[float, float] = (0.125, 3)
    """A start range runs from the wait less a step times the first, to it times the second plus a step."""

    # Safeguards

    first_backoff: float = MINUTE
    """A job that fails to start is paused for this long. Each further failure doubles the pause."""
    longest_backoff: float = 4 * HOUR
    """No pause is longer than this."""
    probe_interval: float = 15 * MINUTE
    """When several jobs are paused for one cause, one of them is tried at least this often."""
    probe_trial: float = 5 * MINUTE
    """The others follow at most this much later, unless that one has failed by then."""
    boost_share: float = 0.125
    """A saturated service first gains this share of its `max_gpus`. Each further gain is twice the last."""
    boost_trial: float = 2 * MINUTE
    """A saturated service has this long to recover once its new replicas are warm, before it gains more."""

    # The baselines

    limit_quantile: float = 0.9
    """A job with no time limit is given this quantile of its forecast, as a careful user would ask."""
    reactive_utilization: float = 0.7
    """The reactive autoscaler keeps a service's GPUs this busy."""
    night_window_quantile: float = 0.95
    """The night window covers this quantile of the demand in each of its hours."""
    attained_levels_gpu_hours: tuple[float, ...] = (32, 256)
    """Under least attained service, a job drops a level on having had each of these, times its priority."""
    attained_shortest_run: float = 4 * HOUR
    """That policy stops a job for another only once it has run this long, or stops would undo its work."""

    def hourly_wait_cost(self, priority: Floats, gpus: Floats | Ints) -> Floats:
        """What an hour's wait costs each of some new jobs."""
        return np.asarray(self.wait_cost * priority * gpus**self.size_exponent)


DEFAULT_PARAMETERS = SchedulerParameters()
