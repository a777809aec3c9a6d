"""The `replan` flow: solve ahead, commit one step, and start a retrain if the forecasts have drifted.

It plans from the wall clock, never from the time that it was scheduled for.
"""

import json
import time
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from prefect import flow, get_client, get_run_logger
from prefect.runtime import deployment

from gpuplan.config.names import Names
from gpuplan.config.settings import Settings
from gpuplan.controller.audit_spool import share_spooled
from gpuplan.controller.budgets import refresh_budgets
from gpuplan.controller.configuration import Configuration
from gpuplan.controller.handover import hand_back
from gpuplan.controller.sampling import keep_samples
from gpuplan.controller.savings import refresh_savings
from gpuplan.controller.solving import note_answer_due, propose, step_ahead
from gpuplan.controller.status.dashboard import store_accuracy, store_experiment
from gpuplan.controller.supervision.deployments import check_former_schedules, deployments_of, tag_this_run
from gpuplan.controller.supervision.supervisor import cluster_name
from gpuplan.controller.writer import Committed, commit
from gpuplan.flows import as_task
from gpuplan.flows.retrain import retrain
from gpuplan.installation import Installation, open_installation
from gpuplan.model.units import HOUR, iso
from gpuplan.model.wording import counted
from gpuplan.reports.plan_chart import save_plan_chart
from gpuplan.scheduler.state import Proposal
from gpuplan.storage.audit import AuditRecord, audit_record, read_audit
from gpuplan.storage.state_folder import position
from gpuplan.training.champions import Models, load_models
from gpuplan.training.drift import COOL_DOWN, Drift, check_drift, cooling_down, note_retrain
from gpuplan.training.registry import end_killed_runs
from gpuplan.training.tracking import open_mlflow, start_run


@dataclass(frozen=True, slots=True)
class Replan:
    """The outcome of a replan. `actions` are those of its step, which the event loop may have begun."""

    models: Models
    proposal: Proposal
    committed: Committed
    actions: tuple[AuditRecord, ...]
    warnings: tuple[str, ...]
    drift: tuple[Drift, ...] = ()
    place: str = "on the simulated cluster"

    def warned(self, *warnings: str) -> "Replan":
        return replace(self, warnings=(*self.warnings, *warnings))

    @property
    def started(self) -> list[AuditRecord]:
        return [record for record in self.actions if record.action == "start"]

    @property
    def changes(self) -> tuple[str, ...]:
        """How the step differs from the heuristic's, if it follows this solve."""
        return self.proposal.changes if self.is_followed else ()

    @property
    def is_followed(self) -> bool:
        return self.committed.state.followed == self.proposal.time

    @property
    def cost(self) -> float | None:
        return self.proposal.cost if self.is_followed else self.proposal.heuristic_cost

    def summary(self) -> str:
        plan, gap = self.committed.plan, self.proposal.gap
        held = ", ".join(f"{service.name} {len(service.gpus[0])}" for service in plan.services)
        running, later = sum(job.start == 0 for job in plan.jobs), sum(job.start > 0 for job in plan.jobs)
        lines = {
            "Jobs": f"{len(self.started)} started, {running} running, {later} planned for later, "
            f"{len(plan.waiting)} not yet placed",
            "Services": f"GPUs held: {held}" if held else "none",
            "Decided": self._who_decided(),
            "Solve": "no answer" if gap is None else f"within {gap:.1%} of the optimum",
            "Models": f"run time {self.models.run_time.label}, demand {self.models.demand.label}",
        }
        did = "Committed a step" if self.committed.mode == "apply" else "Changed nothing, in shadow mode,"
        title = f"{did} {self.place} at {iso(round(self.committed.time))}."
        return "\n".join([title, *(f"  {name:<9} {text}" for name, text in lines.items())])

    def _who_decided(self) -> str:
        if self.is_followed:
            changes, gain = counted(len(self.changes), "change"), self.proposal.gain
            return f"by the MILP: {changes} to the heuristic's plan, which cut its cost by {gain:,.1f}"
        who = (
            "by the MILP, earlier in the step"
            if self.committed.state.plan.by == "milp"
            else "by the heuristic"
        )
        is_unbeaten = self.proposal.cost is not None and not self.proposal.plan
        return f"{who}: this solve found no clearly better plan" if is_unbeaten else who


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


def log_replan(settings: Settings, replan: Replan) -> None:
    """Log a replan as an MLflow run: its figures, its plan, a chart, and what the MILP changed.

    The run is named after its time. It covers the step's actions up to the flow's commit, including the event
    loop's. A figure that needs the MILP's answer is left out when there is none.

    - `decided_by` is `heuristic` or `milp`, and `mode` says the same as `fast` or `full`. `applied` is false
      in shadow mode. `run_time_model` and `demand_model` name the versions that forecast.
    - `heuristic_cost` and `committed_cost` are each plan's cost, and `gain` is the difference.
    - `objective` is the plan's cost with its sign turned, `bound` is the most that any plan could reach, and
      `gap` is the share between the two.
    - `milp_changes` counts the ways in which the MILP's step differs from the heuristic's. `milp_starts`,
      `milp_stops` and `milp_scalings` count the actions that it decided.
    - `drift.*` are the figures of the drift check.
    - `decisions.json` has the changes in words, and the actions as the audit log has them.
    - `plan.json` is the committed plan, and `grid.svg` is its chart. `full-solve.json` is a copy of the plan,
      which is there only if that plan is the solve's answer.
    """
    committed, proposal = replan.committed, replan.proposal
    experiment = settings.names.experiment("replan")
    with open_mlflow(settings) as client, start_run(client, experiment, iso(round(committed.time))) as run:
        parameters = {
            "applied": committed.mode == "apply",
            "mode": committed.plan.mode,
            "decided_by": committed.state.plan.by,
            "time_limit_seconds": settings.planning.time_limit_seconds,
            "run_time_model": replan.models.run_time.label,
            "demand_model": replan.models.demand.label,
        }
        by_milp = Counter(record.action for record in replan.actions if record.decided_by == "milp")
        metrics = {
            "objective": committed.plan.objective,
            "bound": committed.plan.bound,
            "gap": proposal.gap,
            "heuristic_cost": proposal.heuristic_cost,
            "committed_cost": replan.cost,
            "gain": proposal.gain if replan.is_followed else 0,
            "milp_changes": len(replan.changes),
            "milp_starts": by_milp["start"],
            "milp_stops": by_milp["stop"],
            "milp_scalings": by_milp["scale"],
            "jobs_started": len(replan.started),
            "jobs_planned": len(committed.plan.jobs),
            "jobs_unplaced": len(committed.plan.waiting),
            "warnings": len(replan.warnings),
        }
        for drift in replan.drift:
            metrics |= drift.metrics()
        run.log(parameters, metrics)
        plan = replace(committed.plan, warnings=replan.warnings).to_dict()
        decisions = {"changes": replan.changes, "actions": list(map(asdict, replan.actions))}
        documents = {"plan": plan, "decisions": decisions}
        if replan.is_followed or (proposal.cost is not None and not proposal.plan):
            documents["full-solve"] = plan
        for name, document in documents.items():
            (run.folder / f"{name}.json").write_text(json.dumps(document))
        save_chart(settings, committed, run.folder / "grid.svg")
        store_experiment(settings, run.experiment_id)
    end_killed_runs(settings)


def save_chart(settings: Settings, committed: Committed, path: Path) -> None:
    start, applied = settings.step_start(committed.time), committed.mode == "apply"
    save_plan_chart(committed.problem, committed.plan, path, start, applied)
