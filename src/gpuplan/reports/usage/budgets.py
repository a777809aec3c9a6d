"""Where each team stands against its monthly budget, given what it has spent."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict

from gpuplan.config.cluster import BudgetSettings
from gpuplan.config.settings import Settings
from gpuplan.model.units import DAY, Instant
from gpuplan.reports.usage.months import month_bounds

GPU_HOURS = "GPU-hours"
STATES = {"within": "Within budget", "projected_over": "Projected to exceed", "spent": "Spent"}
# A pace is taken over at least this long, or a month's first job would set off the alert.
SHORTEST_PACE = DAY


class Spending(BaseModel):
    """Each payer's bill for a month, up to `until`. The month's first use of the cluster was at `since`.

    Between the two, nothing at all is on record for `unknown_seconds`.
    """

    month: str
    zone: str
    since: Instant
    until: Instant
    gpu_hours: Mapping[str, float] = {}
    money: Mapping[str, float] = {}
    unknown_seconds: float = 0


class BudgetView(BaseModel):
    """A team's budget for a month. `unit` is GPU-hours or the currency, and holds for all three amounts.

    `priority_factor` is what its jobs' priority is multiplied by now, so it is 1 until the budget is spent.
    """

    model_config = ConfigDict(frozen=True)

    team: str
    month: str
    unit: str
    budget: float
    spent: float
    projected: float
    state: Literal["within", "projected_over", "spent"]
    priority_factor: float

    @property
    def standing(self) -> str:
        """The state, in words."""
        if self.priority_factor < 1:
            return f"Spent; priority × {self.priority_factor:g}"
        return STATES[self.state]

    def amount(self, value: float) -> str:
        return f"{value:,.{0 if self.budget >= 100 else 2}f} {self.unit}"

    def warning(self) -> str | None:
        budget = f"its budget of {self.amount(self.budget)} for {self.month}"
        if self.state == "projected_over":
            return (
                f"Team {self.team} is projected to exceed {budget}. It has used {self.amount(self.spent)}, "
                f"and at this pace will use {self.amount(self.projected)}."
            )
        if self.state == "within":
            return None
        text = f"Team {self.team} has spent {budget}. It has used {self.amount(self.spent)}."
        if self.priority_factor < 1:
            text += (
                f" Its jobs have {self.priority_factor:g} times their priority until the month ends or the "
                "budget is raised."
            )
        return text


def standings(settings: Settings, spending: Spending) -> list[BudgetView]:
    """Hold each team's spending against its budget. Nothing carries over from one month to the next.

    The projection goes on at the month's mean pace: a team that has used 40 GPU-hours after 10 days of 31 is
    projected to use 124. The pace is taken from the cluster's first use in the month, over a day at least,
    and without the time that has no data.
    """
    _, end = month_bounds(spending.month, spending.zone)
    on_record = spending.until - spending.since - spending.unknown_seconds
    growth = 1 + (end - spending.until) / max(on_record, SHORTEST_PACE)

    def standing(team: str, budget: BudgetSettings) -> BudgetView:
        most = budget.money or budget.gpu_hours or 0
        spent = round((spending.money if budget.money else spending.gpu_hours).get(team, 0), 4)
        projected = round(spent * growth, 4)
        return BudgetView(
            team=team,
            month=spending.month,
            unit=settings.currency if budget.money else GPU_HOURS,
            budget=most,
            spent=spent,
            projected=projected,
            state="spent" if spent >= most else "projected_over" if projected > most else "within",
            priority_factor=budget.priority_factor if spent >= most else 1,
        )

    return [standing(team.name, team.budget) for team in settings.teams if team.budget]


def has_budgets(settings: Settings) -> bool:
    return any(team.budget for team in settings.teams)
