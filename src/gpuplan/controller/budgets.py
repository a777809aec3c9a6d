"""The teams' budgets on a live cluster: their stored spending, the warnings, and a spent team's priority.

Only the spending is stored. It is held against the budgets as it is read, so a raised budget or a new month
counts at once.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from threading import Thread

from gpuplan.config.settings import Settings
from gpuplan.installation import Installation
from gpuplan.model.jobs import JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import MINUTE, Instant
from gpuplan.reports.usage.budgets import BudgetView, Spending, has_budgets, standings
from gpuplan.reports.usage.months import month_of
from gpuplan.reports.usage.reading import last_cycle, read_month
from gpuplan.reports.usage.sections.budgets import spending_of
from gpuplan.reports.usage.usage_table import usage_table
from gpuplan.storage.journal import Journal

__all__ = [
    "BudgetRefresher",
    "BudgetView",
    "budget_warnings",
    "read_budgets",
    "refresh_budgets",
    "with_budget_priorities",
]

REFRESH_EVERY = 5 * MINUTE

log = logging.getLogger(__name__)


def read_budgets(journal: Journal, settings: Settings, now: Instant) -> list[BudgetView]:
    """Each team's budget as of the last refresh. There are none before the first."""
    if not (has_budgets(settings) and (stored := journal.get("spending"))):
        return []
    spending, zone = Spending.model_validate(stored), settings.billing.time_zone
    if spending.month != (month := month_of(now, zone)):
        spending = Spending(month=month, zone=zone, since=now, until=now)
    return standings(settings, spending)


def budget_warnings(budgets: Iterable[BudgetView]) -> list[str]:
    return [warning for budget in budgets if (warning := budget.warning())]


def with_budget_priorities(snapshot: Snapshot, budgets: Sequence[BudgetView]) -> Snapshot:
    """Lower the priority of the waiting and running jobs of each team that has spent its budget.

    Its jobs still start on GPUs that nobody else wants, and a checkpointable one is more readily stopped. A
    priority that an operator gives to one job takes the place of the lowered one. Services are not affected.
    Spending is worked out every five minutes, so a team can run that far past its budget.
    """
    factors = {budget.team: budget.priority_factor for budget in budgets if budget.priority_factor < 1}
    if not factors:
        return snapshot

    def lowered(job: JobSpec) -> JobSpec:
        return replace(job, priority=job.priority * factors[job.team]) if job.team in factors else job

    return snapshot.with_each_job(lowered)


def refresh_budgets(installation: Installation, snapshot: Snapshot | None = None) -> None:
    """Work out the month's bill so far, and store it. By default, the last cycle tells what runs."""
    settings, journal = installation.settings, installation.journal
    if not has_budgets(settings):
        return
    if not snapshot and (cycle := last_cycle(journal)):
        snapshot = cycle[1]
    if snapshot:
        data = read_month(settings, installation.history, replace(snapshot, waiting=()), installation.clock())
        journal.put("spending", spending_of(data, usage_table(data)).model_dump())


class BudgetRefresher:
    """Refreshes the budgets for the event loop, in a thread, so that no cycle waits for the bill."""

    def __init__(self) -> None:
        self._thread: Thread | None = None
        self._began = -math.inf

    def refresh_if_due(self, installation: Installation, snapshot: Snapshot) -> None:
        """Begin a refresh, unless one began in the last five minutes. It returns at once."""
        is_due = has_budgets(installation.settings) and abs(snapshot.time - self._began) >= REFRESH_EVERY
        if is_due and not (self._thread and self._thread.is_alive()):
            self._began = snapshot.time
            self._thread = Thread(target=self._refresh_or_log, args=(installation, snapshot), daemon=True)
            self._thread.start()

    def wait(self) -> None:
        """Let a refresh that is under way end."""
        if self._thread:
            self._thread.join()

    @staticmethod
    def _refresh_or_log(installation: Installation, snapshot: Snapshot) -> None:
        try:
            refresh_budgets(installation, snapshot)
        except Exception:  # Nobody waits for this thread, and the last spending stands meanwhile.
            log.exception("The budgets were not refreshed, and will be tried again.")
