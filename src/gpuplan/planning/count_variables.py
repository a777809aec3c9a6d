"""The count model's variables, and the sums over them from which its rows are made."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pulp
from numpy.typing import NDArray

from gpuplan.planning.relaxation import Counts, Relaxation

Variable: TypeAlias = Any
Terms: TypeAlias = list[tuple[Variable, float]]


class CountModel:
    """`starts[i]` is 1 if choice i is taken, and `stops[job id][i]` if the job stops at its i-th step.

    `parked[service][step]` are those of its `holds` that are on nodes under maintenance. Every variable is
    given its value in the plan to start from.
    """

    def __init__(self, relaxation: Relaxation, first: Counts) -> None:
        self.relaxation = relaxation
        self.lp = pulp.LpProblem("counts", pulp.LpMinimize)
        self.values: dict[str, float] = {}
        choices, jobs = relaxation.choices, relaxation.jobs
        self.sizes = jobs.size[choices.option]
        self.ends = choices.start + jobs.steps[choices.option, choices.pool]
        self.starts = [self.variable(value, 0, 1, pulp.LpInteger) for value in first.taken.tolist()]
        gains = jobs.gain[choices.option, choices.pool, choices.start]
        self.costs: Terms = list(zip(self.starts, (-gains).tolist(), strict=True))
        self.stops: dict[str, list[Variable]] = {}
        for stoppable in relaxation.stoppables:
            self.stops[stoppable.job.id] = [self.variable(0, 0, 1, pulp.LpInteger) for _ in stoppable.steps]
            self.costs += zip(self.stops[stoppable.job.id], stoppable.losses.tolist(), strict=True)
        held, fewest, most = first.held.tolist(), relaxation.fewest.tolist(), relaxation.most.tolist()
        self.holds = [
            [self.variable(*bounded, pulp.LpInteger) for bounded in zip(*rows, strict=True)]
            for rows in zip(held, fewest, most, strict=True)
        ]
        self.parked = [
            {step: self.variable(now[step], 0, room) for step, room in enumerate(rooms) if room}
            for now, rooms in zip(first.parked.tolist(), relaxation.parking.tolist(), strict=True)
        ]

    def variable(self, value: float, low: float = 0, high: float | None = None, kind: str = "") -> Variable:
        name = f"v{len(self.values)}"
        self.values[name] = value
        return self.lp.add_variable(name, low, high, kind or pulp.LpContinuous)

    def require(self, terms: Terms, sense: int, limit: float) -> None:
        self.lp.addConstraint(pulp.LpConstraint(pulp.LpAffineExpression(terms), sense, rhs=limit))

    def total(self, terms: Terms) -> float:
        return sum(self.values[variable.name] * weight for variable, weight in terms)

    def chosen(self, weights: NDArray[Any]) -> Terms:
        """The sum of the weights of the choices taken."""
        return [(self.starts[choice], float(weights[choice])) for choice in np.flatnonzero(weights).tolist()]

    def load(self, step: int, weights: NDArray[Any]) -> Terms:
        """The same, for those that run in this step."""
        return self.chosen(weights * ((self.relaxation.choices.start <= step) & (step < self.ends)))

    def freed(self, step: int, weights: Mapping[str, float]) -> Terms:
        """The sum of the weights, by id, of the jobs that would run in this step but have been stopped."""
        return [
            (stop, weights[one.job.id])
            for one in self.relaxation.stoppables
            if weights.get(one.job.id) and step < one.end
            for stop, when in zip(self.stops[one.job.id], one.steps.tolist(), strict=True)
            if when <= step
        ]

    def serving(self, service: int, step: int) -> Terms:
        parked = self.parked[service].get(step)
        return [(self.holds[service][step], 1), *([] if parked is None else [(parked, -1)])]


def negated(terms: Terms) -> Terms:
    return [(variable, -weight) for variable, weight in terms]
