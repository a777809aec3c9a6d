"""Small clusters, with forecasts written by hand."""

from dataclasses import replace

import numpy as np

from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import DemandForecast, Forecasts, SurvivalCurve
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import ScaleService, Snapshot, StartJob, StopJob, UsageLimit
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.scheduler.cycle import cycle, propose
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS
from gpuplan.scheduler.state import SchedulerState

NOW = 1_772_409_600.0  # Monday 2 March 2026, midnight UTC
STEPS_IN_A_WEEK = 336


def chat(**changes):
    return {"name": "chat", "min_gpus": 1, "max_gpus": 8, "swap_cap": 8, **changes}


def cluster(*services, nodes=1, **more):
    groups = nodes if isinstance(nodes, list) else [{"name": "node", "count": nodes, "gpus": 8}]
    return Settings.model_validate({"nodes": groups, "services": services, **more})


class Scene:
    """One instant: who runs, who waits, and what is forecast."""

    def __init__(self, settings, parameters=DEFAULT_PARAMETERS):
        self.settings, self.parameters = settings, parameters
        self.waiting, self.running, self.holdings, self.curves, self.demand = [], [], {}, {}, {}
        self.drained, self.arrivals, self.limits = set(), (), []

    def waits(self, job_id, gpus, hours, spread=0.1, waited=0.0, **more):
        self.waiting.append(JobSpec(job_id, gpus, submitted=NOW - waited * HOUR, **more))
        self.curves[job_id] = SurvivalCurve.log_normal(hours * HOUR, spread)
        return self

    def runs(self, job_id, nodes, hours, spread=0.1, age=0.0, **more):
        started = NOW - age * HOUR
        self.running.append(
            Attempt(JobSpec(job_id, sum(nodes.values()), submitted=started, **more), started, nodes)
        )
        self.curves[job_id] = SurvivalCurve.log_normal(hours * HOUR, spread)
        return self

    def serves(self, name, nodes, demand):
        """The last of `demand`, which is by step, holds for the rest of the week."""
        self.holdings[name] = nodes
        week = np.pad(np.array(demand, dtype=float), (0, STEPS_IN_A_WEEK - len(demand)), mode="edge")
        self.demand[name] = DemandForecast.certain(NOW, self.settings.step_seconds, week)
        return self

    def limit(self, name, most, job_ids, amount=1):
        self.limits.append(UsageLimit(name, most, dict.fromkeys(job_ids, amount)))
        return self

    def inputs(self, time=NOW):
        nodes = [
            replace(n, state="drained") if n.name in self.drained else n
            for n in self.settings.cluster_nodes()
        ]
        snapshot = Snapshot(
            time, nodes, self.waiting, self.running, self.holdings, {}, self.settings.windows()
        )
        snapshot = replace(snapshot, limits=self.limits)
        return self.settings, snapshot, Forecasts(self.curves, self.demand, arrivals=self.arrivals)

    def decide(self, policy=cycle, state=None, time=NOW):
        return policy(*self.inputs(time), state or SchedulerState(), parameters=self.parameters)

    def publish(self, state=None, time=NOW, proposal=None):
        return cycle(*self.inputs(time), state or SchedulerState(), proposal, True, self.parameters)

    def propose(self, state=None, time=NOW):
        """The MILP's answer for that time, solved a minute ahead."""
        return propose(
            *self.inputs(time - MINUTE), state or SchedulerState(), time, parameters=self.parameters
        )

    def decide_in_full(self, state=None, time=NOW):
        return self.publish(state, time, self.propose(state, time))


def started(decision):
    return {action.job_id: action.nodes for action in decision.actions if isinstance(action, StartJob)}


def stopped(decision):
    return [action.job_id for action in decision.actions if isinstance(action, StopJob)]


def scaled(decision):
    return {action.service: action.nodes for action in decision.actions if isinstance(action, ScaleService)}
