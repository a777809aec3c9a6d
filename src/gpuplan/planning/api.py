"""The public face of the planners."""

from gpuplan.domain.plan import Mode, Plan
from gpuplan.domain.problem import Problem
from gpuplan.planning import planner


def plan(problem: Problem, mode: Mode = "fast", *, time_limit: float = 30.0) -> Plan:
    """Plan a problem, and check the plan against the rules.

    `fast` searches a fixed number of moves, and always gives the same plan. `full` improves on that for up to
    `time_limit` seconds, and reports a bound on what any plan can score. `fifo` is the baseline.
    """
    return planner.plan(problem, mode, time_limit=time_limit)
