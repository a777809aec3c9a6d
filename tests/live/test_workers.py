"""Two Prefect workers with separate folders, on a real Slurm, PostgreSQL, Prefect and MLflow."""

# ruff: noqa: F811

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml
from sqlalchemy import text

from gpuplan.config.settings import Settings
from gpuplan.installation import open_installation
from gpuplan.model.units import WEEK
from gpuplan.simulation.synthetic.jobs import synthetic_jobs
from gpuplan.storage.audit import read_audit
from gpuplan.storage.postgres import Lock
from gpuplan.training.registry import Registry
from gpuplan.training.tracking import experiment_runs, open_mlflow
from tests.compatibility.probes import run
from tests.docs.pages import blocks
from tests.harness import call, environment, eventually, forked
from tests.live.postgres_rig import database_url, postgres  # noqa: F401
from tests.live.servers_rig import own  # noqa: F401
from tests.live.slurm_rig import slurm, slurm_rig  # noqa: F401

WORKERS = ("east", "west")
GUIDE = "docs/guides/prefect.md"
POOL = "gpu-planning"
# It goes before Slurm's commands. One that starts a job is noted, and waits until the gate is open.
GATE = """
case " $* " in *" scontrol update "* | *" scontrol release "*)
  touch "$GATE.$WORKER"
  while [ ! -e "$GATE" ]; do sleep 0.1; done
esac
exec "$@"
"""


def shown(words):
    """The guide's one `prefect` command that has these words."""
    [line] = [line for line in "".join(blocks(GUIDE, "sh")).splitlines() if words in line]
    return [sys.executable, "-m", *shlex.split(line)]


@contextmanager
def worker(folder, variables):
    command = [*shown("worker start"), "--work-queue", folder.name]
    if folder.name == "east":
        command += ["--work-queue", "default"]
    own = {"HOME": str(folder), "PREFECT_HOME": str(folder / "prefect"), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    with subprocess.Popen(command, cwd=folder, env=variables | own, process_group=0) as process:
        try:
            yield
        finally:  # A worker that is only asked to stop may never do so.
            os.killpg(process.pid, signal.SIGKILL)


class Company:
    """The installation `staging`, deployed as docs/guides/prefect.md shows. Each machine has a folder."""

    def __init__(self, folder, own):
        self.folder, self.gate, self._port = folder, folder / "gate", own.port
        self.variables = environment(PREFECT_API_URL=f"{own.url}/api", DO_NOT_TRACK="true")

    def config(self, machine):
        return self.folder / machine / "gpuplan.yaml"

    def prefect(self, command):
        own = {"PREFECT_HOME": str(self.folder / "prefect"), "GPUPLAN_CONFIG": str(self.config("east"))}
        subprocess.run(command, cwd=self.folder, env=self.variables | own, check=True)

    def deploy(self):
        [example] = [block for block in blocks(GUIDE, "yaml") if "deployments:" in block]
        document = yaml.safe_load(example.replace("installation:gpuplan", "installation:gpuplan-staging"))
        for deployment in document["deployments"]:  # Prefect must not be what keeps the workers apart.
            del deployment["concurrency_limit"]
        (self.folder / "prefect.yaml").write_text(yaml.safe_dump(document))
        self.prefect(shown("work-pool create"))
        for name in WORKERS:
            call(self._port, f"/api/work_pools/{POOL}/queues", {"name": name})
        self.prefect(shown("deploy --all"))

    def queue_first_retrain(self):
        """Queue it as the guide does. It gets the deployment's own configuration, which is east's."""
        self.prefect([*shown("deployment run"), "--tag", "first"])
        wanted = {"flow_runs": {"tags": {"all_": ["first"]}}}
        [first] = call(self._port, "/api/flow_runs/filter", wanted).json()
        return first["id"]

    def start(self, flow, machine):
        deployment = call(self._port, f"/api/deployments/name/{flow}/pool-{flow}").json()
        given = {"work_queue_name": machine, "parameters": {"config": str(self.config(machine))}}
        return call(self._port, f"/api/deployments/{deployment['id']}/create_flow_run", given).json()["id"]

    def ended(self, runs):
        states = (call(self._port, f"/api/flow_runs/{each}").json()["state_type"] for each in runs)
        return [state for state in states if state not in ("SCHEDULED", "PENDING", "RUNNING")]

    def complete(self, runs):
        eventually(lambda: len(self.ended(runs)) == len(runs))
        assert set(self.ended(runs)) == {"COMPLETED"}

    def wait_for_log(self, words):
        eventually(lambda: words in call(self._port, "/api/logs/filter", {"sort": "TIMESTAMP_ASC"}).text)

    def acting(self):
        return [name for name in WORKERS if Path(f"{self.gate}.{name}").exists()]


@pytest.fixture
def company(slurm, own, database_url, tmp_path):
    company = Company(tmp_path, own)
    for name in (*WORKERS, "laptop"):
        (tmp_path / name).mkdir()
        gate = ["env", f"GATE={company.gate}", f"WORKER={name}", "sh", "-c", GATE, "sh"]
        slurm.config(
            tmp_path / name,
            name="staging",
            step_minutes=240,  # A deployed replan waits for a step that is about to begin.
            planning={"time_limit_seconds": 1},
            slurm={"prefix": [*gate, *slurm.prefix()], "timeout_seconds": 600},
            database={"url": database_url},
            prefect={"url": own.url, "schedules": False},
            mlflow=own.sections["mlflow"],
        )
    company.deploy()
    with ExitStack() as running:
        for name in WORKERS:
            running.enter_context(worker(tmp_path / name, company.variables))
        running.callback(company.gate.touch)
        yield company


def waiting_for(engine, lock):
    query = text("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = :key AND NOT granted")
    with engine.connect() as connection:
        return connection.scalar(query, {"key": lock.value})


def test_two_workers_run_both_flows_and_only_one_commits_at_a_time(company, slurm):
    laptop = company.config("laptop")
    settings, now = Settings.load(laptop), time.time()
    with open_installation(settings, read_only=True) as installation, open_mlflow(settings) as mlflow:
        engine = installation.engine
        installation.history.add_jobs(synthetic_jobs(settings, now - 3 * WEEK, now - 2 * WEEK))

        company.complete([company.queue_first_retrain(), company.start("retrain", "west")])
        registry = Registry(mlflow, "gpuplan-staging-run-time")
        assert (registry.versions(), registry.current()) == (["2", "1"], "1")
        retrains = list(experiment_runs(mlflow, "gpuplan-staging-retrain"))
        assert [each.status for each in retrains] == ["FINISHED"] * 2
        for each in retrains:
            company.wait_for_log(f"/#/experiments/{each.experiment_id}/runs/{each.run_id}")

        jobs = [slurm.submit(gpus=8) for _ in range(3)]
        replans = [company.start("replan", name) for name in WORKERS]
        # One worker is held up in the middle of its commit. The other must then be waiting for the lock.
        eventually(lambda: company.acting() or company.ended(replans))
        eventually(lambda: waiting_for(engine, Lock.WRITER) or company.acting()[1:] or company.ended(replans))
        assert (len(company.acting()), waiting_for(engine, Lock.WRITER), company.ended(replans)) == (1, 1, [])
        company.gate.touch()
        company.complete(replans)
        slurm.wait_for("RUNNING", *jobs)
        assert sorted(each.subject for each in read_audit(engine) if each.action == "start") == sorted(jobs)
        logged = [mlflow.get_run(each.run_id) for each in experiment_runs(mlflow, "gpuplan-staging-replan")]
        assert [each.data.params["run_time_model"] for each in logged] == ["gpuplan-staging-run-time/1"] * 2
    assert json.loads(run("status", "--json", "-c", laptop).out)["planner"]["alive"]
    assert not [path for name in WORKERS for path in (company.folder / name).rglob("*.db")]

    # No event loop runs, and the next worker begins with an empty folder.
    assert run("pause", "-c", laptop).status == 0
    shutil.rmtree(Settings.load(company.config("east")).state_dir)
    job = slurm.submit()
    company.complete([company.start("replan", "east")])
    assert slurm.states()[job] == "HELD"

    said = forked(laptop.parent, "doctor").stdout
    assert all(
        part in said for part in ("replan/pool-replan has a schedule", "need no shared disk", "is paused")
    )
