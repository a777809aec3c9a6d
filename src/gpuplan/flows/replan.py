"""The `replan` flow: solve ahead, commit one step, and start a retrain if the forecasts have drifted.

It plans from the wall clock, never from the time that it was scheduled for.
"""

import time
from dataclasses import replace
from pathlib import Path

from prefect import flow, get_client, get_run_logger
from prefect.runtime import deployment

from gpuplan.config.names import Names
from gpuplan.controller.audit_spool import share_spooled
from gpuplan.controller.budgets import refresh_budgets
from gpuplan.controller.configuration import Configuration
from gpuplan.controller.handover import hand_back
from gpuplan.controller.replan_outcome import Replan, log_replan
from gpuplan.controller.sampling import keep_samples
from gpuplan.controller.savings import refresh_savings
from gpuplan.controller.solving import note_answer_due, propose, step_ahead
from gpuplan.controller.status.dashboard import store_accuracy
from gpuplan.controller.supervision.deployments import check_former_schedules, deployments_of, tag_this_run
from gpuplan.controller.supervision.supervisor import cluster_name
from gpuplan.controller.writer import Committed, commit
from gpuplan.flows import as_task
from gpuplan.flows.retrain import retrain
from gpuplan.installation import Installation, open_installation
from gpuplan.model.units import HOUR
from gpuplan.scheduler.state import Proposal
from gpuplan.storage.audit import audit_record, read_audit
from gpuplan.storage.state_folder import position
from gpuplan.training.champions import Models, load_models
from gpuplan.training.drift import COOL_DOWN, check_drift, cooling_down, note_retrain


@flow(name="replan", persist_result=False)
def replan(config: str) -> Replan:
    """Forecast, solve the MILP, commit a step, check for drift, and log to MLflow.

    A scheduled run shortly before a step solves for that step, and waits for it. Any other solves for now.
    If the solve fails or is late, the heuristic's plan is committed. Once the step is committed, a failure is
    only a warning.
    """
    configuration, logger = Configuration(Path(config)), get_run_logger()
    settings = configuration.load()
    with open_installation(settings, read_only=True) as installation:
        step_start = step_ahead(settings, installation.clock()) if deployment.id else None
        if step_start:
            note_answer_due(installation, step_start)
        models = as_task("load models", load_models, installation)
        proposal = as_task("solve", propose, installation, models, step_start)
        while step_start and (left := step_start - installation.clock()) > 0:
            time.sleep(left)
        committed = as_task("commit", _commit, configuration, models)
        done = _outcome(installation, models, proposal, committed)
        done = done.warned(*filter(None, [configuration.warning]))
        try:
            done = done.warned(*_check_name(installation, Path(config)))
        except Exception as error:
            done = done.warned(f"The plan is committed, but Prefect's deployments were not checked: {error}")
        done = _handle_drift(config, installation, done)
        try:
            as_task("keep samples", keep_samples, installation)
        except Exception as error:
            done = done.warned(f"Utilization samples will be read later. {error}")
        try:
            refresh_budgets(installation)
            refresh_savings(installation)
        except Exception as error:
            done = done.warned(f"The month's budgets and savings will be refreshed later. {error}")
    try:
        as_task("log to MLflow", log_replan, settings, done)
    except Exception as error:
        done = done.warned(f"The plan is committed, but not logged to MLflow: {error}")
    for warning in done.warnings:
        logger.warning("%s", warning)
    logger.info("%s", done.summary())
    return done


def _commit(configuration: Configuration, models: Models) -> Committed:
    """Read the configuration again and commit: applying may have been switched off during the solve."""
    with open_installation(configuration.load()) as installation:
        try:
            return commit(installation, models.without_cache())
        finally:
            # New jobs still arrive held, and there may be no event loop to let them go.
            if installation.settings.managers and position(installation.settings.state_dir) == "released":
                hand_back(installation.settings, "released")
                share_spooled(installation.settings)


def _outcome(installation: Installation, models: Models, proposal: Proposal, committed: Committed) -> Replan:
    """What the step committed. In shadow mode nothing is done, so the last cycle repeats all of it."""
    settings = installation.settings
    if committed.mode == "shadow":
        actions = [audit_record(action, committed.time, "shadow", "replan") for action in committed.actions]
    else:
        logged = read_audit(installation.engine, max(proposal.time, settings.step_start(committed.time)))
        actions = [r for r in logged if r.decided_by and r.applied and r.time <= committed.time]
    warnings = [*models.warnings, *filter(None, [proposal.warning]), *committed.warnings]
    if proposal.plan and proposal.step_start != settings.step_start(committed.time):
        warnings.append("The MILP answered after its step had ended, so its plan is not used.")
    place = f"on {cluster_name(settings)}"
    return Replan(models, proposal, committed, tuple(actions), tuple(dict.fromkeys(warnings)), place=place)


def _handle_drift(config: str, installation: Installation, done: Replan) -> Replan:
    """Check for drift, and retrain if need be. The step is committed, so a failure is only a warning."""
    try:
        done = replace(done, drift=tuple(as_task("check drift", check_drift, installation, done.models)))
        store_accuracy(installation.journal, done.drift, installation.clock())
    except Exception as error:
        return done.warned(f"The plan is committed, but drift was not checked: {error}")
    if not (found := [drift for drift in done.drift if drift.found]):
        return done
    done = done.warned(*(drift.warning() for drift in found))
    if not any(drift.has_new_history for drift in found):
        return done.warned("No retrain was started: the last one saw all of this history.")
    try:
        if cooling_down(installation):
            return done.warned(f"No retrain was started: the last began under {COOL_DOWN / HOUR:g} h ago.")
        note_retrain(installation)
        return done.warned(_start_retrain(installation.settings.names, config))
    except Exception as error:
        return done.warned(f"The plan is committed, but the retrain for the drift failed: {error}")


def _start_retrain(names: Names, config: str) -> str:
    # A scheduled replan must not wait for a retrain: while it runs, the next ones are cancelled.
    if deployment.id and (found := deployments_of(retrain.name, names, Path(config))):
        # One that an earlier `up` left behind has nothing to run it.
        served = max(found, key=lambda each: (any(s.active for s in each.schedules), each.status == "READY"))
        with get_client(sync_client=True) as client:
            client.create_flow_run_from_deployment(served.id, tags=["drift"])
        return "A retrain was started because of the drift."
    return " ".join(["Retrained because of the drift.", *(result.verdict() for result in retrain(config))])


def _check_name(installation: Installation, config: Path) -> list[str]:
    """Tag this run as the installation's, and warn of what a change of name has left behind."""
    warnings = tag_this_run(installation.settings.names)
    if renaming := installation.renaming():
        left = check_former_schedules(renaming.former, config)
        warnings += [str(renaming), *(f"{each.what} {each.fix}" for each in left)]
    return warnings
