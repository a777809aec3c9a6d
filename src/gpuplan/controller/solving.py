"""Solving the MILP ahead of a step. It takes no lock, and stores only a proposal for the writer."""

from dataclasses import replace

from gpuplan.config.settings import Settings
from gpuplan.controller.writer import cycle_inputs
from gpuplan.installation import Installation
from gpuplan.model.units import Instant
from gpuplan.scheduler import cycle
from gpuplan.scheduler.state import Proposal
from gpuplan.storage.state_folder import operating_modes
from gpuplan.training.champions import Models

# A schedule may have been made for another time limit than the one in force, and so for another lead.
MOST_LEADS_AHEAD = 2


def step_ahead(settings: Settings, now: Instant) -> Instant | None:
    """The start of the next step, if that is near enough to solve for it and wait."""
    start = settings.step_start(now) + settings.step_seconds
    near = min(MOST_LEADS_AHEAD * settings.solve_lead_seconds, settings.step_seconds / 2)
    return start if start - now <= near else None


def announce(installation: Installation, step_start: Instant) -> None:
    """Store that an answer is due, so that if the step begins without one, its cycles warn of that."""
    late = Proposal.unanswered(installation.clock(), step_start, "is late")
    installation.journal.put_proposal(operating_modes(installation.settings)[0], late)


def propose(installation: Installation, models: Models, step_start: Instant | None = None) -> Proposal:
    """Solve for a step that is about to begin, or else for now, and store the answer.

    It solves for the first operating mode alone. A failure gives a proposal with nothing but a warning.
    """
    settings, journal, began = installation.settings, installation.journal, installation.clock()
    mode = operating_modes(settings)[0]
    try:
        observed = installation.observe()
        forecasts = models.forecast(installation, observed)
        inputs = cycle_inputs(mode, settings, observed, forecasts, journal.state(mode))
        proposal = cycle.propose(*inputs, step_start, settings.planning.time_limit_seconds)
    except Exception as error:  # Whatever went wrong, the heuristic's plan is still to be committed.
        proposal = Proposal.unanswered(began, step_start or settings.step_start(began), f"failed ({error!r})")
    if step_start and not proposal.warning and (late := installation.clock() - step_start) > 0:
        warning = (
            f"The MILP answered {late:.0f} s late, so the step began with the heuristic's plan. "
            "The answer is followed as far as it is still legal."
        )
        proposal = replace(proposal, warning=warning)
    journal.put_proposal(mode, proposal)
    return proposal
