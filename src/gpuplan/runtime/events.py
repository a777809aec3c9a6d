"""Telling from two observations whether anything happened that the cycle should answer."""

from gpuplan.config.settings import Settings
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.units import MINUTE

# Some things change by the clock alone, such as the end of a back-off or of a warm-up.
LONGEST_QUIET = MINUTE


def cause_between(settings: Settings, before: Snapshot | None, now: Snapshot) -> str | None:
    """The gravest cause, or None. `before` is what the last cycle saw."""
    if before is None:
        return "start"
    running, were_running = ({attempt.job.id for attempt in seen.running} for seen in (now, before))
    waiting, were_waiting = ({(job.id, job.managed) for job in seen.waiting} for seen in (now, before))
    causes = {
        "surge": now.saturated - before.saturated,
        "node": list(now.nodes) != list(before.nodes),
        "stuck": now.stuck,
        "step": settings.step_start(now.time) != settings.step_start(before.time),
        "ending": were_running - running,
        "arrival": waiting - were_waiting,
        "change": (running, waiting, now.holdings, now.blind)
        != (were_running, were_waiting, before.holdings, before.blind),
        "clock": now.time - before.time >= LONGEST_QUIET,
    }
    return next((cause for cause, happened in causes.items() if happened), None)
