"""The savings that the dashboard shows: each cycle's record of lending, and the stored month so far.

Reading is cheap. The summary takes a replay, so the flows refresh it, and never a cycle or a page.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace

from pydantic import TypeAdapter

from gpuplan.config.settings import Settings
from gpuplan.installation import Installation
from gpuplan.model.snapshot import Action, Snapshot
from gpuplan.model.units import HOUR, MINUTE, Instant
from gpuplan.reports.usage.loans import LOANS, SAME_TIME, GpuHolders, lent_between, lent_now, loans_of
from gpuplan.reports.usage.months import month_of
from gpuplan.reports.usage.reading import last_cycle, read_month
from gpuplan.reports.usage.savings import Savings, measure_savings
from gpuplan.storage.control import INSTALLATION, Loan, note_control, read_runs
from gpuplan.storage.journal import Journal
from gpuplan.storage.state_folder import OperatingMode

__all__ = ["Loan", "Savings", "lent_now", "read_savings", "record_lending", "refresh_savings"]

MEASURE_EVERY, REPLAY_EVERY = 10 * MINUTE, 3 * HOUR
# With a longer history the replay could hold up the next replan, so it is left to the retrain flow.
MOST_JOBS_IN_A_REPLAN = 10_000

_HOLDERS = TypeAdapter(GpuHolders)


def read_savings(journal: Journal, settings: Settings, now: Instant) -> Savings | None:
    """The billing month's savings up to their `end`, or None if no flow has measured this month yet."""
    stored, zone = journal.get("savings"), settings.billing.time_zone
    savings = Savings.model_validate(stored) if stored else None
    return savings if savings and month_of(savings.start, zone) == month_of(now, zone) else None


def record_lending(
    installation: Installation, snapshot: Snapshot, mode: OperatingMode, applied: Sequence[Action] = ()
) -> None:
    """Store what each service lent up to this cycle, and how the actions that it `applied` leave things.

    `snapshot` is the cycle's stored one.
    """
    settings, journal, engine = installation.settings, installation.journal, installation.engine
    found, name = GpuHolders.of(settings, snapshot, mode), f"{installation.origin} occupancy"
    left = found.after(applied, snapshot)
    loans = {service: asdict(loan) for service, loan in loans_of(settings, left, snapshot).items()}
    journal.put(LOANS, {"time": found.time, "mode": mode, "loans": loans})
    earlier = _HOLDERS.validate_python(stored) if (stored := journal.get(name)) else None
    if earlier and found.time < earlier.time:
        return
    # This comes first, so that a writer which dies here leaves time without credit, and none with too much.
    journal.put(name, _HOLDERS.dump_python(left, mode="json"))
    lent = _lent_since(installation, earlier, found) if earlier else {}
    seen = {INSTALLATION: Loan(mode == "apply"), **loans_of(settings, found, snapshot)}
    note_control(engine, settings, installation.origin, found.time, seen, lent)


def _lent_since(installation: Installation, left: GpuHolders, found: GpuHolders) -> dict[str, float]:
    if not (left.peaks and found.peaks):
        return {}
    gone = [job.submitted for job_id, job in left.jobs.items() if not found.runs_on(left, job_id)]
    ran = (
        read_runs(installation.engine, installation.origin, min(gone) - SAME_TIME, left.time) if gone else []
    )
    return lent_between(left, found, ran)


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
    # Lending is known only up to the last cycle, and a later end would make the figures pass for fresh.
    data = replace(data, end=min(data.end, max(cycle[1].time, data.start + 1)))
    # The measured figures are stored first, so that they are there even if the replay fails.
    journal.put("savings", (savings := measure_savings(data, waits)).model_dump())
    if replays:
        journal.put("savings", savings.model_copy(update={"waits": compare_waits(data)}).model_dump())
