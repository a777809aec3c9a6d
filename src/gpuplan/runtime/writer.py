"""The single writer. A slow solve only proposes; `commit` alone changes the cluster."""

from dataclasses import dataclass

from filelock import FileLock

from gpuplan.control import cycle
from gpuplan.domain.plan import Plan, proposal_of
from gpuplan.domain.problem import Problem
from gpuplan.domain.snapshot import Action
from gpuplan.domain.units import Instant
from gpuplan.runtime.installation import Installation
from gpuplan.runtime.models import Models


@dataclass(frozen=True, slots=True)
class Committed:
    """Step 0 of `plan` is what `actions` did. The rest is a forecast of later commitments."""

    id: int
    time: Instant
    actions: tuple[Action, ...]
    problem: Problem
    plan: Plan
    warnings: tuple[str, ...]


def propose(installation: Installation, models: Models) -> Plan:
    """Solve in full mode, with no lock, and store the order and sizes that it found."""
    snapshot = installation.observe()
    forecasts = models.forecast(installation, snapshot)
    plan = cycle.propose(installation.settings, snapshot, forecasts, installation.memory())
    installation.journal.add_proposal(snapshot.time, proposal_of(plan))
    return plan


def commit(installation: Installation, models: Models) -> Committed:
    """Commit the current step, from the latest proposal and the cluster as it is now.

    An intent that was stored but never applied is not retried: the next commit decides from what it observes.
    """
    settings, journal = installation.settings, installation.journal
    with FileLock(settings.state_dir / "writer.lock"):
        snapshot = installation.observe()
        forecasts = models.forecast(installation, snapshot)
        decision = cycle.cycle(settings, snapshot, forecasts, installation.memory(), journal.last_proposal())
        assert decision.problem and decision.plan, "a cycle that is given a proposal always plans"
        actions = tuple(decision.actions)
        commitment = journal.add_intent(snapshot.time, actions, decision.memory, decision.plan)
        installation.cluster.apply(actions)
        journal.mark_applied(commitment, installation.clock())
    return Committed(commitment, snapshot.time, actions, decision.problem, decision.plan, decision.warnings)
