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

    # The hard rules take this quantile as a job's run time. The whole curve prices the risk.
    planning_quantile: float = 0.5
    # A deadline or a maintenance window is planned for with this quantile.
    safe_quantile: float = 0.9

    # The order of the queue

    # An hour's wait costs a new one-GPU job of priority 1 this many GPU-hours.
    wait_cost: float = 3.0
    # After waiting this long, it costs twice that.
    patience: float = 60 * HOUR
    # A bigger job's wait costs its GPUs to this power more, or it would always be last.
    size_exponent: float = 0.25
    # Work that is put off is not lost, so a job may risk only this share of its value.
    value_at_stake: float = 0.1
    # A job goes to the front once it has less than this to spare before its deadline.
    deadline_margin: float = 12 * HOUR
    # A later arrival that finds its GPUs taken is expected to wait this many hours.
    arrival_wait_hours: float = 5.0
    # The waits of later arrivals count for half when they are this far off.
    arrivals_half_life_hours: float = 24

    # Stopping jobs

    # A job that may be stopped is ranked by its chance of ending in a trial of at least this long.
    shortest_trial: float = 2 * HOUR
    # A job is stopped only for one that is this many times as urgent, or whose deadline is near.
    urgency_to_stop: float = 2.0
    # A stop is taken to spare the waiting jobs this many hours, and to hold the stopped one up for this many.
    wait_hours_saved: float = 10.0
    pause_hours: float = 4.0
    # Stops may lose this share of the work done, and may run ahead of it by this many hours' worth.
    lost_share: float = 0.03
    lost_budget_hours: float = 72

    # The solvers

    # The other plans that the heuristic tries in each step.
    search_moves: int = 3
    # A plan replaces another only if it costs this many GPU-hours less, at the jobs' mean priority.
    clear_gain: float = 10.0
    # Moving a planned start whose forecast is sure costs as much as this many hours of its wait.
    change_hours: float = 4.0
    # Jobs are grouped more coarsely until there are few classes. The problem holds no more than the most.
    few_classes: int = 20
    most_classes: int = 64
    # The MILP considers stopping this many jobs, and counts the work that a stop loses this many times.
    most_stops: int = 8
    stop_cost_factor: float = 2.0
    # The MILP explores this many branch-and-bound nodes at most.
    milp_nodes: int = 20

    # The price of a service's shortfall

    # An unmet GPU-hour first costs this many GPU-hours of batch work, over the share that may go unserved.
    penalty_per_allowance: float = 0.02
    # That share counts as at least this, so that a target of 100% has a price.
    least_allowance: float = 1e-5
    # The shortfall is steered at this much of the allowance. Steering at all of it would miss half the time.
    allowance_aim: float = 0.7
    # The price doubles for each this many days' allowance that a service has missed beyond that aim.
    days_of_debt_per_doubling: float = 2.0
    # How far the price may fall and rise, in doublings.
    least_doublings: float = -1.0
    most_doublings: float = 6.0

    # The risk of lending

    # A week, in periods that lengthen with distance, or Saturday's loan would meet Monday's peak unpriced.
    period_ends_hours: tuple[float, ...] = (
        0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 21, 24, 30, 36, 48, 60, 72, 96, 120, 144, 168,
    )  # fmt: skip
    # Jobs come in bursts that overrun together. Taken as independent, many small ones would look safe.
    overrun_correlation: float = 0.15
    # The price of risk doubles when the shortfall already expected equals this many hours' allowance.
    risk_budget_hours: float = 10
    # A job that may be stopped is a risk for only this long: enough to outweigh the work that a stop loses.
    shortest_loan: float = 2 * HOUR
    # If a loan can be recalled, a miss lasts for this share of a step, and for the replica's warm-up.
    recall_share: float = 0.03
    # Even so, a service holds this quantile of its demand, since each recall loses work.
    recall_quantile: float = 0.6
    # Services move off a node this long before its maintenance, which leaves time for swap caps and warm-up.
    moving_time: float = 3 * HOUR

    # Reservations for jobs that smaller ones keep passing

    # The least and the most that a job waits before nodes are emptied for it.
    earliest_reservation: float = 1 * HOUR
    latest_reservation: float = WEEK
    # In between, it waits until that has cost as much as emptying nodes would cost the jobs that wait, and
    # those that arrive in this many hours.
    hours_of_arrivals: float = 4.0
    # Each hour of draining holds them up for this many hours, times the root of the job's share of the pool.
    drain_cost: float = 2.2
    # A job of this share of its pool seldom finds room by chance. If it runs for under this many hours, the
    # nodes soon come back, so only this much of the cost counts.
    wide_share: float = 0.25
    brief_hours: float = 1.0
    brief_discount: float = 0.25
    # After this wait, such a job may hold up any queue for these hours, however fast that queue grows.
    longest_wide_wait: float = 48 * HOUR
    short_delay_hours: float = 5.0
    # A job that has room, and needs at most this share of its pool, yields to later arrivals only this long.
    small_share: float = 0.1
    longest_hold: float = 36 * HOUR
    # A reservation is due when each job on its nodes has ended with this chance.
    reservation_quantile: float = 0.8
    # While a reservation waits, others may take this share of its owner's risk, or half of what it leaves.
    share_of_owners_risk: float = 0.02
    # An owner's worth doubles this often once it is overdue, so that nodes never idle for long.
    late_doubling: float = 12 * HOUR
    most_late_doublings: int = 30
    # After this wait, a job's team keeps quota free for it.
    quota_patience: float = 24 * HOUR

    # Start estimates

    # A start is estimated from the planned wait, less a step, times the first, to that wait times the second,
    # plus a step.
    start_estimate_factors: tuple[float, float] = (0.125, 3)

    # Safeguards

    # A job that fails to start is paused for the first of these. Each failure doubles that, up to the second.
    first_backoff: float = MINUTE
    longest_backoff: float = 4 * HOUR
    # Of jobs that are paused for one cause, one is tried at least this often. The rest follow this much later
    # at most, unless it has failed by then.
    probe_interval: float = 15 * MINUTE
    probe_trial: float = 5 * MINUTE
    # A saturated service first gains this share of its most GPUs, and has this long to recover on them.
    boost_share: float = 0.125
    boost_trial: float = 2 * MINUTE

    # The baselines

    # A job with no time limit is given this quantile of its forecast, as a careful user would ask.
    limit_quantile: float = 0.9
    # The reactive autoscaler keeps a service's GPUs this busy.
    reactive_utilization: float = 0.7
    # The night window covers this quantile of the demand in each of its hours.
    night_window_quantile: float = 0.95
    # Under least attained service, a job drops a level on having had each of these, times its priority.
    attained_levels_gpu_hours: tuple[float, ...] = (32, 256)
    # It is stopped for another job only once its attempt has run this long, or stops would undo its work.
    attained_shortest_run: float = 4 * HOUR

    def hourly_wait_cost(self, priority: Floats, gpus: Floats | Ints) -> Floats:
        """What an hour's wait costs each of some new jobs."""
        return np.asarray(self.wait_cost * priority * gpus**self.size_exponent)


DEFAULT_PARAMETERS = SchedulerParameters()
