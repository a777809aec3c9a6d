"""Steps in which the MILP overrules the heuristic, carried out on a real Slurm and a real Kubernetes.

The forecasts are synthetic. Neither manager has jobs whose size gpuplan may choose.
"""

# ruff: noqa: F811

import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from gpuplan.controller.loop import EventLoop
from gpuplan.controller.planning import cycle_inputs
from gpuplan.controller.solving import note_answer_due, propose
from gpuplan.installation import open_installation
from gpuplan.model.forecasts import DemandForecast, Forecasts, SurvivalCurve
from gpuplan.model.snapshot import ScaleService, StartJob, StopJob
from gpuplan.model.units import HOUR, WEEK
from gpuplan.scheduler.cycle import cycle
from gpuplan.scheduler.problem import Step
from gpuplan.storage.audit import read_audit
from gpuplan.training.champions import Models
from tests.installations import Clock
from tests.live.kubernetes_rig import cluster, control_plane, until  # noqa: F401
from tests.live.prometheus_rig import prometheus, vllm  # noqa: F401
from tests.live.slurm_rig import slurm, slurm_rig  # noqa: F401


def contenders():
    """Each job's GPUs, hours and description. The 8-GPU ones are more urgent, but make the others late."""
    deadline = datetime.now(UTC) + timedelta(hours=36)
    urgent, due = (8, 20, {}), (4, 18, {"priority": 0.5, "deadline": deadline.isoformat()})
    return {"eight": urgent, "later-eight": urgent, "four": due, "another-four": due}


@pytest.fixture(autouse=True)
def _known_forecasts(monkeypatch):
    """A job runs to its time limit. "chat" wants one GPU, and "code" usually four but sometimes eight."""

    def forecast(_, installation, snapshot):
        settings, jobs = installation.settings, [*snapshot.waiting, *(a.job for a in snapshot.running)]
        start, step = settings.step_start(snapshot.time), settings.step_seconds
        demand = {
            name: DemandForecast.certain(start, step, np.full(int(WEEK // step), gpus))
            for name, gpus in (("chat", 1.0), ("code", 4.0))
        }
        demand["code"].quantiles[:, 5:] = 8
        curves = {job.id: SurvivalCurve.log_normal(job.limit_seconds, 0.1) for job in jobs}
        return Forecasts(curves, {service.name: demand[service.name] for service in settings.services})

    monkeypatch.setattr(Models, "forecast", forecast)


def step_after(config, hours):
    """Solve ahead of a step that many hours from now, and let the event loop begin it.

    Gives what the heuristic alone would have done, and what was done.
    """
    clock = Clock()
    with closing(EventLoop(config, clock)) as loop:
        settings, step = loop.settings, loop.settings.step_start(time.time() + hours * HOUR)
        clock.now = step - settings.solve_lead_seconds
        with open_installation(settings, clock, read_only=True) as installation:
            note_answer_due(installation, step)
            proposal = propose(installation, Models(), step)
            clock.now = step
            snapshot, last = installation.observe(), installation.journal.last_cycle("apply")
            alone = cycle(
                *cycle_inputs("apply", settings, snapshot, Models().forecast(installation, snapshot), last)
            )
            committed = loop.tick()
            logged = read_audit(installation.engine, step)
    assert {(entry.decided_by, entry.error) for entry in logged} == {("milp", None)}, (
        proposal,
        committed.warnings,
    )
    return set(map(what, alone.actions)), set(map(what, committed.actions))


def what(action):
    if isinstance(action, ScaleService):
        return action.service, sum(action.nodes.values())
    return type(action), action.job_id.removeprefix("default/")


@pytest.mark.usefixtures("reluctant_heuristic")
def test_slurm_carries_out_the_milps_starts_and_its_stop(slurm, tmp_path):
    nodes, pools = [{"name": "a100", "names": ["n1"], "gpus": 8}], [{"manager": "slurm"}]
    config = slurm.config(tmp_path, nodes=nodes, pools=pools)
    eight, later, four, another = (
        slurm.submit(f"--time={hours}:00:00", gpus=gpus, **says)
        for gpus, hours, says in contenders().values()
    )
    assert step_after(config, 1) == ({(StartJob, eight)}, {(StartJob, four), (StartJob, another)})
    slurm.wait_for("RUNNING", four, another)
    assert slurm.states()[eight] == "HELD"
    slurm.cancel(eight, later, four, another)

    long = slurm.submit("--time=100:00:00", gpus=8, checkpointable=True)
    with closing(EventLoop(config)) as loop:
        loop.tick()
    slurm.wait_for("RUNNING", long)
    short = slurm.submit(gpus=8)
    assert step_after(config, 5) == (set(), {(StopJob, long), (StartJob, short)})
    slurm.wait_for("RUNNING", short)
    assert slurm.states()[long] == "HELD"


@pytest.fixture
def one_node(cluster, tmp_path):
    cluster.reset(["n1"])
    return lambda **more: cluster.configure(
        tmp_path, nodes=[{"name": "gpu", "names": ["n1"], "gpus": 8}], **more
    )


def run_until(config, condition):
    with closing(EventLoop(config)) as loop:
        until(lambda: (loop.tick(), condition())[1])


@pytest.mark.usefixtures("reluctant_heuristic")
def test_kubernetes_carries_out_the_milps_starts_and_its_stop(cluster, one_node):
    config = one_node()
    for name, (gpus, hours, says) in contenders().items():
        cluster.submit(name, gpus, says=says, job={"activeDeadlineSeconds": hours * 3600})
    assert step_after(config, 1) == ({(StartJob, "eight")}, {(StartJob, "four"), (StartJob, "another-four")})
    run_until(config, lambda: cluster.gpus_of("four") == cluster.gpus_of("another-four") == {"n1": 4})
    assert cluster.job("eight")["spec"]["suspend"]
    cluster.reset(["n1"])

    cluster.submit("long", 8, says={"checkpointable": True}, job={"activeDeadlineSeconds": 100 * 3600})
    run_until(config, lambda: cluster.gpus_of("long"))
    cluster.submit("short", 8, job={"activeDeadlineSeconds": 3600})
    assert step_after(config, 5) == (set(), {(StopJob, "long"), (StartJob, "short")})
    run_until(config, lambda: cluster.gpus_of("short") == {"n1": 8})
    assert cluster.job("long")["spec"]["suspend"] and not cluster.pods("long")


def test_kubernetes_carries_out_the_milps_replica_counts(cluster, one_node, prometheus, monkeypatch):
    # On eight GPUs, no change of replicas alone is a clear gain.
    monkeypatch.setattr(Step, "least_gain", 0.1)
    span, services = (time.time() - HOUR, time.time() + 2 * HOUR), []
    prometheus.serve(vllm("chat", lambda _: 0.5, *span), vllm("code", lambda _: 3, *span))
    for name, served in (("chat", "99.92%"), ("code", "99.2%")):
        cluster.deploy(name, 4, gpus=1)
        band = {"min_gpus": 1, "max_gpus": 8, "swap_cap": 8, "served": served}
        reading = {"model": name, "replica_concurrency": 32}
        services.append(
            {"name": name, "deployment": f"default/{name}", "apply": True, "metrics": reading, **band}
        )
    config = one_node(services=services, prometheus={"url": prometheus.url})
    assert step_after(config, 1) == (set(), {("chat", 1), ("code", 7)})
    until(lambda: (cluster.gpus_of("chat"), cluster.gpus_of("code")) == ({"n1": 1}, {"n1": 7}))
