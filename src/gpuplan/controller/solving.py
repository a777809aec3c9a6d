"""Solving the MILP ahead of a step. It takes no lock, and stores only a proposal for the writer."""

from dataclasses import replace
from functools import partial

from gpuplan.config.settings import Settings
from gpuplan.controller import set_aside
from gpuplan.controller.planning import live_inputs
from gpuplan.installation import Installation
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import Instant
from gpuplan.model.wording import counted
from gpuplan.scheduler import cycle
from gpuplan.scheduler.state import Proposal
from gpuplan.storage.directives import read_directives
from gpuplan.storage.state_folder import OperatingMode, operating_modes
from gpuplan.training.champions import Models

# A schedule may have been made for another time limit than the one in force, and so for another lead.
MOST_LEADS_AHEAD = 2
# A solve that only looks for the job at fault need not find a good plan.
TRIAL_SECONDS = 0.1


def step_ahead(settings: Settings, now: Instant) -> Instant | None:
    """The start of the next step, if that is near enough to solve for it and wait."""
    start = settings.step_start(now) + settings.step_seconds
    near = min(MOST_LEADS_AHEAD * settings.solve_lead_seconds, settings.step_seconds / 2)
    return start if start - now <= near else None


def note_answer_due(installation: Installation, step_start: Instant) -> None:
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
        proposal = _solve(installation, models, mode, step_start)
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


def _solve(
    installation: Installation, models: Models, mode: OperatingMode, step_start: Instant | None
) -> Proposal:
    """Solve without the jobs that are set aside, and without any that only the MILP fails on."""
    settings, journal = installation.settings, installation.journal
    observed = installation.record(installation.cluster.observe(installation.clock()))
    last, limit = journal.last_cycle(mode), settings.planning.time_limit_seconds
    given = read_directives(installation.engine)

    def solve(seen: Snapshot, seconds: float = limit) -> Proposal:
        inputs = live_inputs(mode, installation, models, seen, last, given)
        return cycle.propose(*inputs, step_start, seconds)

    known = set_aside.load(journal, mode)
    proposal, aside = set_aside.despite_jobs(solve, observed, known, partial(solve, seconds=TRIAL_SECONDS))
    if new := [job_id for job_id in aside if job_id not in known]:
        warning = f"The MILP left out {counted(len(new), 'job')} that it fails on, such as {new[0]}"
        return replace(proposal, warning=proposal.warning or f"{warning} ({aside[new[0]].error}).")
    return proposal
