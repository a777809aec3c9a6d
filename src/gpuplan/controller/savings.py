"""The savings that the dashboard shows: each cycle's record of lending, and the stored month so far.

Reading is cheap. The summary takes a replay, so the flows refresh it, and never a cycle or a page.
"""

from gpuplan.config.settings import Settings
from gpuplan.installation import Installation
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR, MINUTE, Instant
from gpuplan.reports.usage.loans import lent_now
from gpuplan.reports.usage.months import month_of
from gpuplan.reports.usage.reading import last_cycle, read_month
from gpuplan.reports.usage.savings import Savings, measure_savings
from gpuplan.storage.control import INSTALLATION, Loan, note_control
from gpuplan.storage.journal import Journal
from gpuplan.storage.state_folder import OperatingMode

__all__ = ["Loan", "Savings", "lent_now", "read_savings", "record_lending", "refresh_savings"]

MEASURE_EVERY, REPLAY_EVERY = 10 * MINUTE, 3 * HOUR
# With a longer history the replay could hold up the next replan, so it is left to the retrain flow.
MOST_JOBS_IN_A_REPLAN = 10_000


def read_savings(journal: Journal, settings: Settings, now: Instant) -> Savings | None:
    """The billing month's savings up to their `end`, or None if no flow has measured this month yet."""
    stored, zone = journal.get("savings"), settings.billing.time_zone
    savings = Savings.model_validate(stored) if stored else None
    return savings if savings and month_of(savings.start, zone) == month_of(now, zone) else None


def record_lending(installation: Installation, snapshot: Snapshot, mode: OperatingMode) -> None:
    """Store whether gpuplan applied up to this cycle, and what each service lent."""
    settings = installation.settings
    loans = {INSTALLATION: Loan(mode == "apply"), **lent_now(settings, snapshot, mode)}
    note_control(installation.engine, settings, installation.origin, snapshot.time, loans)


def refresh_savings(installation: Installation, may_take_long: bool = False) -> None:
    """Measure the month so far, and replay it under the baseline, as far as each is due."""
    # The simulator loads LightGBM, which a reader does not need.
    from gpuplan.reports.usage.baseline_waits import compare_waits

    settings, journal, now = installation.settings, installation.journal, installation.clock()
    last = read_savings(journal, settings, now)
    is_fresh = last and not may_take_long and 0 <= now - last.end < MEASURE_EVERY
    if is_fresh or not (cycle := last_cycle(journal)):
        return
    waits, history = last.waits if last else None, installation.history
    is_due = not waits or now - waits.end >= REPLAY_EVERY
    replays = may_take_long or (is_due and history.job_count() <= MOST_JOBS_IN_A_REPLAN)
    data = read_month(settings, history, cycle[1], now, with_past=replays)
    # The measured figures are stored first, so that they are there even if the replay fails.
    journal.put("savings", (savings := measure_savings(data, waits)).model_dump())
    if replays:
        journal.put("savings", savings.model_copy(update={"waits": compare_waits(data)}).model_dump())
