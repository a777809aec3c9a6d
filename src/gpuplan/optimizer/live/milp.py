"""The live problem as a MILP, written in PuLP and solved by HiGHS.

Step 0's starts, stops and replicas are integers. Later starts are continuous, since none is ever committed.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import highspy
import numpy as np
import pulp

from gpuplan.model.errors import SolverError
from gpuplan.model.units import Floats
from gpuplan.optimizer.live.problem import JobClass, Limit, LiveProblem, Load, Option, Replicas, Schedule

# A load of fewer GPUs than this is left out of the rows.
NEGLIGIBLE = 0.01
# The model is small and its relaxation is tight, so these would only take time.
_QUICK = {
    "presolve": "off",
    "mip_heuristic_effort": 0.0,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_detect_symmetry": False,
    "mip_pscost_minreliable": 0,
}

Terms = list[tuple[pulp.LpVariable, float]]


@dataclass(frozen=True, slots=True)
class Effort:
    """When the solver stops. With no limit on seconds, the same problem always gets the same answer."""

    nodes: int
    gap: float  # The gain that is too small to look for.
    seconds: float = np.inf


class Milp:
    """One problem, loaded into the solver so that it can be asked several times."""

    def __init__(self, problem: LiveProblem, limits: Sequence[Limit], effort: Effort) -> None:
        self._problem, self._effort = problem, effort
        self._lp = pulp.LpProblem("step", pulp.LpMinimize)
        self._costs: Terms = []
        self._whole: list[pulp.LpVariable] = []
        self._starts: dict[Option, dict[int, pulp.LpVariable]] = {}
        self._stops: dict[JobClass, pulp.LpVariable] = {}
        self._replicas: dict[Replicas, pulp.LpVariable] = {}
        self._firm: dict[tuple[int, int], Terms] = defaultdict(list)
        self._recallable: dict[tuple[int, int], Terms] = defaultdict(list)
        self._constant = 0.0

        self._each_job_starts_once_or_never()
        self._loads_fit_and_pay()
        self._later_starts_keep_within_usage_limits()
        self._services_pay_for_shortfall()
        self._limits = [self._step_0_keeps_within(limit) for limit in limits]
        self._highs = self._load()

    def completed(self, step_0: Schedule) -> Schedule:
        """This step 0, with the best later starts that can follow it.

        The step has been placed on nodes, which is better proof that it fits than the limits are.
        """
        values = self._values_of(step_0)
        self._bound_step_0(values, values, np.full(len(self._limits), np.inf))
        self._highs.setOptionValue("solve_relaxation", True)
        return self._run()[0]

    def improved(self) -> tuple[Schedule, float, float]:
        """The best schedule found from the last one, its cost, and a cost that none can go below."""
        start = self._highs.getSolution()
        self._bound_step_0(
            np.array([variable.lowBound for variable in self._whole], float),
            np.array([variable.upBound for variable in self._whole], float),
            np.array([-limit.constant for limit in self._limits], float),
        )
        self._highs.setOptionValue("solve_relaxation", False)
        self._highs.setSolution(start)
        return *self._run(), float(self._highs.getInfo().mip_dual_bound + self._constant)

    def _each_job_starts_once_or_never(self) -> None:
        for job_class in self._problem.classes:
            jobs, terms = len(job_class.jobs), Terms()
            for option in job_class.options:
                gains = option.costs - job_class.cost_of_never
                self._starts[option] = {0: self._variable(gains[0], jobs, is_whole=True)} | {
                    period: self._variable(gains[period])
                    for period in range(option.first_period, len(gains))
                    if gains[period] < 0
                }
                for period, start in self._starts[option].items():
                    self._add_load(option.pool, start, option.load.held[period], option.load.firm[period])
                    terms.append((start, 1))
            if stop := job_class.stop:
                self._stops[job_class] = self._variable(stop.cost + job_class.cost_of_never, 1, is_whole=True)
                self._add_load(stop.pool, self._stops[job_class], -stop.load.held, -stop.load.firm)
                self._at_most([*terms, (self._stops[job_class], -1)], 0)
            else:
                self._constant += jobs * job_class.cost_of_never
                self._at_most(terms, jobs)

    def _loads_fit_and_pay(self) -> None:
        """The firm load fills the segments of the convex cost, which it does cheapest first."""
        for number, pool in enumerate(self._problem.pools):
            running: Load = pool.running
            self._constant -= float((pool.cost(running.firm) - pool.costs[:, 0]).sum())
            widths, rises = np.diff(pool.loads).tolist(), np.diff(pool.costs).tolist()
            for period, room in enumerate(pool.room - running.held + running.firm):
                segments = [
                    self._variable(rise / width, width)
                    for width, rise in zip(widths[period], rises[period], strict=True)
                    if width
                ]
                firm, recallable = self._firm[number, period], self._recallable[number, period]
                self._at_most([*firm, *((segment, -1) for segment in segments)], -running.firm[period])
                self._at_most([*recallable, *((segment, 1) for segment in segments)], room + 1e-6)

    def _later_starts_keep_within_usage_limits(self) -> None:
        rows: dict[tuple[int, int], Terms] = defaultdict(list)
        for job_class in self._problem.classes:
            for (limit, amount), option in product(job_class.usage, job_class.options):
                for begins, start in self._starts[option].items():
                    for period in np.flatnonzero((held := option.load.held[begins]) > NEGLIGIBLE).tolist():
                        rows[limit, period].append((start, amount * held[period] / option.gpus))
        for (limit, period), terms in rows.items():
            self._at_most(terms, max(self._problem.headroom[limit, period], 0) + 1e-6)

    def _services_pay_for_shortfall(self) -> None:
        for service in self._problem.services:
            self._constant += service.costs[0]
            gained = self._replicas[service] = self._variable(0, len(service.gpus) - 1, is_whole=True)
            savings = [self._variable(saving, 1) for saving in np.diff(service.costs)]
            self._at_most([*((saving, 1) for saving in savings), (gained, -1)], 0)

    def _step_0_keeps_within(self, limit: Limit) -> pulp.LpConstraint:
        terms = [(self._starts[option][0], used) for option, used in limit.starts.items()]
        terms += [(self._stops[job_class], used) for job_class, used in limit.stops.items()]
        terms += [(self._replicas[s], used * _replica_gpus(s)) for s, used in limit.services.items()]
        return self._at_most(terms, limit.most - sum(s.gpus[0] * n for s, n in limit.services.items()))

    def _variable(self, cost: float, most: float | None = None, is_whole: bool = False) -> pulp.LpVariable:
        category = pulp.LpInteger if is_whole else pulp.LpContinuous
        variable = self._lp.add_variable(f"x{len(self._costs):06}", 0, most, category)
        self._costs.append((variable, float(cost)))
        if is_whole:
            self._whole.append(variable)
        return variable

    def _add_load(self, pool: int, variable: pulp.LpVariable, held: Floats, firm: Floats) -> None:
        for rows, load in ((self._firm, firm), (self._recallable, held - firm)):
            for period, gpus in enumerate(load.tolist()):
                if abs(gpus) > NEGLIGIBLE:
                    rows[pool, period].append((variable, gpus))

    def _at_most(self, terms: Iterable[tuple[pulp.LpVariable, float]], most: float) -> pulp.LpConstraint:
        row = pulp.LpConstraint(pulp.LpAffineExpression(terms), pulp.LpConstraintLE, rhs=float(most))
        self._lp.addConstraint(row)
        return row

    def _load(self) -> Any:
        """PuLP's own solve ignores a warm start and fails at a node limit, so it only loads the model."""
        self._lp.setObjective(pulp.LpAffineExpression(self._costs))
        effort = self._effort
        solver = pulp.HiGHS(msg=False, threads=1, gapRel=0, gapAbs=effort.gap, **_QUICK)
        solver.createAndConfigureSolver(self._lp)
        solver.buildSolverModel(self._lp)
        self._columns = np.array([variable.index for variable in self._whole], np.int32)
        self._lp.solverModel.setOptionValue("mip_max_nodes", effort.nodes)
        self._lp.solverModel.setOptionValue("time_limit", float(effort.seconds))
        return self._lp.solverModel

    def _values_of(self, schedule: Schedule) -> Floats:
        values = {self._starts[option][0].index: jobs[0] for option, jobs in schedule.starts.items()}
        values |= {self._stops[job_class].index: 1 for job_class in schedule.stops}
        for service, gpus in schedule.replicas.items():
            values[self._replicas[service].index] = np.abs(service.gpus - gpus).argmin()
        return np.array([values.get(column, 0) for column in self._columns.tolist()], float)

    def _bound_step_0(self, least: Floats, most: Floats, limits: Floats) -> None:
        self._highs.changeColsBounds(len(least), self._columns, least, most)
        for row, limit in zip(self._limits, limits, strict=True):
            self._highs.changeRowBounds(row.index, -np.inf, limit)

    def _run(self) -> tuple[Schedule, float]:
        highs = self._highs
        highs.run()
        if highs.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
            raise SolverError(f"HiGHS found no solution: {highs.modelStatusToString(highs.getModelStatus())}")
        values = np.array(highs.getSolution().col_value)
        values[self._columns] = values[self._columns].round()
        starts = {option: np.zeros(len(option.costs)) for option in self._starts}
        for option, variables in self._starts.items():
            starts[option][list(variables)] = values[[variable.index for variable in variables.values()]]
        schedule = Schedule(
            starts,
            frozenset(job_class for job_class, stop in self._stops.items() if values[stop.index]),
            {s: int(s.gpus[int(values[gained.index])]) for s, gained in self._replicas.items()},
        )
        return schedule, float(highs.getInfo().objective_function_value + self._constant)


def _replica_gpus(service: Replicas) -> int:
    return int(np.diff(service.gpus).max(initial=1))
