"""The part of a replan that looks for drift, and starts a retrain when there is some."""

from dataclasses import replace

from prefect import get_client
from prefect.client.schemas.filters import FlowFilter, FlowFilterName
from prefect.runtime import deployment

from gpuplan.domain.units import HOUR
from gpuplan.flows.retrain import retrain
from gpuplan.flows.tasks import as_task
from gpuplan.runtime.drift import COOL_DOWN, check_drift, cooling_down, note_retrain
from gpuplan.runtime.installation import Installation
from gpuplan.runtime.plan_log import Replan
from gpuplan.runtime.status.accuracy import store_accuracy


def answer_drift(config: str, installation: Installation, done: Replan) -> Replan:
    """Add what was found and done to a replan. Its step is committed, so a failure is only a warning."""
    try:
        done = replace(done, drift=tuple(as_task("check drift", check_drift, installation, done.models)))
        store_accuracy(installation.journal, done.drift, installation.clock())
    except Exception as error:
        return done.warned(f"The plan is committed, but drift was not checked: {error}")
    if not (found := [drift for drift in done.drift if drift.found]):
        return done
    done = done.warned(*(drift.warning() for drift in found))
    state_dir, now = installation.settings.state_dir, installation.clock()
    if not any(drift.unlearned for drift in found):
        return done.warned("No retrain was started: the last one saw all of this history.")
    try:
        if cooling_down(state_dir, now):
            return done.warned(f"No retrain was started: the last began under {COOL_DOWN / HOUR:g} h ago.")
        note_retrain(state_dir, now)
        return done.warned(_start_retrain(config))
    except Exception as error:
        return done.warned(f"The plan is committed, but the retrain for the drift failed: {error}")


def _start_retrain(config: str) -> str:
    # A scheduled replan must not wait for a retrain: while it runs, the next ones are cancelled.
    if deployment.id and _hand_over(config):
        return "A retrain was started because of the drift."
    return " ".join(["Retrained because of the drift.", *(result.verdict() for result in retrain(config))])


def _hand_over(config: str) -> bool:
    """Start a run of this installation's retrain deployment, if it has one."""
    with get_client(sync_client=True) as client:
        for found in client.read_deployments(
            flow_filter=FlowFilter(name=FlowFilterName(any_=[retrain.name]))
        ):
            if found.parameters.get("config") == config:
                client.create_flow_run_from_deployment(found.id, tags=["drift"])
                return True
    return False
