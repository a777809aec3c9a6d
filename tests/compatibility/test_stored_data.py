"""What users stored with release 0.1 opens whole: files, database, state folder and registered models."""

import json
import sqlite3
from contextlib import closing
from dataclasses import asdict

import pandas as pd
import pytest
import yaml
from sqlalchemy import select

import gpuplan
from gpuplan.config.settings import Settings
from gpuplan.controller.audit_spool import store_spooled
from gpuplan.controller.sampling import keep_samples
from gpuplan.controller.status.dashboard import read_accuracy
from gpuplan.ingest.jobs import job_specs
from gpuplan.installation import open_installation
from gpuplan.scheduler.state import PlannedStart, Proposal, StandingPlan
from gpuplan.simulation.case import load_case
from gpuplan.simulation.persistent_cluster import PersistentCluster
from gpuplan.storage.audit import read_audit
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from gpuplan.storage.journal import Journal, StoredSolve
from gpuplan.storage.schema import utilization
from gpuplan.storage.state_folder import as_ever_applied
from gpuplan.storage.utilization import Utilization
from gpuplan.training.champions import load_models
from gpuplan.training.drift import check_drift, cooling_down
from gpuplan.training.tracking import open_mlflow
from tests.compatibility import probes
from tests.compatibility.probes import MODELS, NOW, RELEASE, output
from tests.compatibility.recorded import RECORDED, assert_holds, stored_document

HOUR = 3600
MIGRATED = {"version": 2}


def settings_of(installation):
    return Settings.load(installation / "gpuplan.yaml")


def stored_rows(installation, table, order, *leave_out):
    """A table's rows, read without gpuplan."""
    found = probes.rows(installation / "state" / "gpuplan.db", f"SELECT * FROM {table} ORDER BY {order}")
    assert found
    return [{key: value for key, value in row.items() if key not in leave_out} for row in found]


def records(table):
    """A table's rows, with times and missing values as the database has them."""

    def plain(value):
        return None if pd.isna(value) else value.timestamp() if isinstance(value, pd.Timestamp) else value

    return [{key: plain(value) for key, value in row.items()} for row in table.to_dict("records")]


@pytest.fixture
def engine(connected):
    with open_database(settings_of(connected)) as engine:
        yield engine


def test_a_configuration_keeps_every_key():
    settings = Settings.load(RELEASE / "every-key.yaml")
    paths = {"state_dir": str(settings.state_dir)}  # It is resolved, and /var may be a link.
    recorded = RECORDED["every key"] | paths | MIGRATED
    recorded["kubernetes"] = recorded["kubernetes"] | {"kubeconfig": f"{settings.state_dir}/kubeconfig"}
    assert settings.state_dir.match("var/lib/gpuplan")
    assert_holds(settings.model_dump(mode="json", by_alias=True), recorded)


@pytest.mark.parametrize("version", ["", "version: 1\n"])
def test_an_older_configuration_reads_as_version_2_and_is_not_rewritten(tmp_path, version):
    path, keys = tmp_path / "gpuplan.yaml", (RELEASE / "every-key.yaml").read_text().split("version: 1\n")[1]
    path.write_text("version: 2\n" + keys)
    current = Settings.load(path)
    path.write_text(version + keys)
    assert Settings.load(path) == current
    assert path.read_text() == version + keys


def test_a_problem_file_keeps_every_key():
    written = yaml.safe_load((RELEASE / "problem.yaml").read_text())
    del written["version"]
    for window in written["maintenance"]:
        window.update(start=window.pop("start_step"), end=window.pop("end_step"))
    assert_holds(asdict(gpuplan.load_problem(RELEASE / "problem.yaml")), written)


def test_a_case_keeps_its_period_its_tables_and_the_defaults_that_it_relies_on():
    case = load_case(RELEASE / "case")
    assert_holds(case.settings.model_dump(mode="json", by_alias=True), RECORDED["case"] | MIGRATED)
    assert (case.start, case.end) == (NOW - 60 - 12 * HOUR, NOW - 60 - 9 * HOUR)
    assert (list(case.jobs["run_seconds"]), list(case.demand["gpus"])) == ([3600, 1800], [1.5, 2.5])


@pytest.mark.parametrize(("name", "origin"), [("connected", "real"), ("simulated", "synthetic")])
def test_the_history_keeps_every_value(installations, untouched, name, origin):
    jobs = stored_rows(untouched / name, "jobs", "submitted, id, attempt", "origin")
    for job in jobs:
        description = job.pop("description")
        job |= json.loads(description)["data"] if description else {}
    with open_database(settings_of(installations / name)) as engine:
        history = History(engine, origin)
        assert_holds(records(history.jobs()), jobs)
        demand = stored_rows(untouched / name, "demand", "time, service", "origin")
        assert_holds(records(history.demand_as_stored()), demand)
        holdings = stored_rows(untouched / name, "holdings", "time, service")
        assert_holds(records(Journal(engine).holdings()), holdings)


@pytest.mark.parametrize(
    ("said", "seconds", "kept"), [(90, 90, None), (-1, None, -1), ("soon", None, "soon"), (True, None, True)]
)
def test_a_restart_time_that_only_described_a_job_moves_to_its_column(connected, said, seconds, kept):
    description = json.dumps({"version": 1, "data": {"restart_seconds": said, "user": "restart_seconds"}})
    with closing(sqlite3.connect(connected / "state" / "gpuplan.db")) as database, database:
        database.execute("UPDATE jobs SET description = ? WHERE id = 'ended'", [description])
    with open_database(settings_of(connected)) as engine:
        jobs = {job.id: job for job in job_specs(History(engine, "real").jobs())}
    ended = jobs.pop("ended")
    assert (ended.restart_seconds, ended.description.get("described_restart_seconds")) == (seconds, kept)
    assert ended.description["user"] == "restart_seconds"
    assert {(job.checkpoint_interval_seconds, job.restart_seconds) for job in jobs.values()} == {(None, None)}


def test_a_description_keeps_a_value_whose_key_has_become_a_column(connected):
    description = json.dumps({"version": 1, "data": {"suspended_seconds": "few", "user": "held_spans"}})
    with closing(sqlite3.connect(connected / "state" / "gpuplan.db")) as database, database:
        database.execute("UPDATE jobs SET description = ? WHERE id = 'ended'", [description])
    with open_database(settings_of(connected)) as engine:
        jobs = {job.id: job for job in job_specs(History(engine, "real").jobs())}
    assert jobs["ended"].description == {"described_suspended_seconds": "few", "user": "held_spans"}


def test_utilization_keeps_every_value(engine, untouched):
    stored = pd.DataFrame(stored_rows(untouched / "connected", "utilization", "time", "origin"))
    assert_holds(
        records(Utilization(engine, "real").read()), records(stored.drop(columns=["samples", "grain"]))
    )
    with engine.connect() as connection:
        folded = connection.execute(select(utilization.c.samples, utilization.c.grain).order_by("time"))
        assert folded.all() == [(2, 300), (1, 0)]


def test_the_audit_log_keeps_every_entry_and_takes_in_those_that_awaited_it(engine, connected, untouched):
    stored = stored_rows(untouched / "connected", "audit", "time, id", "id")
    stored = [entry | {"nodes": json.loads(entry["nodes"])["data"]} for entry in stored]
    spooled = (connected / "state" / "audit.jsonl").read_text().strip().splitlines()
    assert len(spooled) == 3
    store_spooled(engine, connected / "state")
    expected = stored + [json.loads(line)["entry"] for line in spooled]
    assert_holds([asdict(entry) for entry in read_audit(engine)], expected)


@pytest.mark.parametrize(
    ("name", "mode"), [("connected", "apply"), ("connected", "shadow"), ("simulated", "apply")]
)
def test_the_scheduler_state_and_its_plan_keep_every_key(installations, untouched, name, mode):
    # In `connected` no field has its default, so one that is ignored on reading cannot be written back.
    stored = stored_document(untouched / name, mode)
    for converted in ("standing", "bookings", "routes"):
        del stored["basis"]["memory"][converted]
    with open_database(settings_of(installations / name)) as engine:
        assert_holds(Journal(engine).last_cycle(mode).dump(), stored)


@pytest.mark.parametrize("mode", ["apply", "shadow"])
def test_the_order_and_the_bookings_become_the_standing_plan(engine, mode):
    state = Journal(engine).last_cycle(mode).context.scheduler_state
    starts = {"imaging/later": PlannedStart(0, NOW - 60 + 2 * HOUR, "a100", 2), "unplaced": PlannedStart(1)}
    assert (state.plan, state.followed, state.progress) == (StandingPlan("heuristic", starts), None, {})


def test_the_standing_plan_has_each_job_that_the_stored_plan_left_waiting(simulated):
    with open_database(settings_of(simulated)) as engine:
        stored = Journal(engine).last_cycle("apply")
    later = sorted((job for job in stored.plan.jobs if job.start), key=lambda job: job.start)
    assert later
    starts = {
        job.id: PlannedStart(place, NOW - 60 + job.start * HOUR, "default", len(job.gpus))
        for place, job in enumerate(later)
    }
    plan = stored.context.scheduler_state.plan
    assert {job_id: start for job_id, start in plan.starts.items() if start.time} == starts
    assert plan.starts.keys() - starts.keys() == {job.id for job in stored.plan.waiting}


def test_the_last_solve_keeps_its_time_order_sizes_and_gap(engine):
    plan = StandingPlan("milp", {"imaging/later": PlannedStart(0, gpus=2), "unplaced": PlannedStart(1)})
    assert Journal(engine).last_solve() == StoredSolve(Proposal(NOW - 20, NOW - 20, plan), gap=0.04)


def test_the_accuracy_keeps_every_key(engine, untouched):
    accuracy = [each.model_dump(by_alias=True) for each in read_accuracy(Journal(engine))]
    assert_holds(accuracy, stored_document(untouched / "connected", "accuracy"))


def test_the_switch_leaves_the_database_alone_and_status_backs_it_up_to_migrate_it(connected, untouched):
    config, state = connected / "gpuplan.yaml", connected / "state"
    output("resume", "-c", config)
    output("pause", "-c", config)
    assert (state / "gpuplan.db").read_bytes() == (untouched / "connected/state/gpuplan.db").read_bytes()
    first, last = (json.loads(line) for line in (state / "audit.jsonl").read_text().strip().splitlines()[::4])
    assert last["entry"].keys() <= first["entry"].keys()  # The release's own loop could still read it.
    output("status", "-c", config)
    for table in ("latest", "audit", "alembic_version"):
        assert probes.rows(
            state / "gpuplan.schema-0001.db", f"SELECT * FROM {table} ORDER BY 1"
        ) == stored_rows(untouched / "connected", table, "1")


def test_status_shows_the_stored_switch_heartbeats_and_cycle(installations):
    status, recorded = probes.json_output("status", installations), RECORDED["commands"]["status"]
    kept = ("mode", "synthetic", "cycle", "solve", "gap", "gpus", "services", "jobs")
    assert_holds(status, {key: recorded[key] for key in kept})
    assert status["mode"] == "paused"
    assert status["planner"]["last_beat"] == status["watchdog"]["last_beat"] == "2025-03-03T12:01:00Z"
    assert "A synthetic warning of the cycle." in status["warnings"]


def test_a_switch_that_was_released_stays_released(connected):
    # A switch that cannot be read counts as paused, so the stored position alone would prove nothing.
    switch = connected / "state" / "switch.json"
    switch.write_text(switch.read_text().replace("paused", "released"))
    assert json.loads(output("status", "--json", "-c", connected / "gpuplan.yaml"))["mode"] == "released"


def test_what_was_applied_is_remembered_after_it_is_switched_off(connected):
    config = connected / "gpuplan.yaml"
    config.write_text(config.read_text().replace("apply: true", "apply: false"))
    settings = as_ever_applied(settings_of(connected))
    assert [each.name for each in (*settings.queues, *settings.services) if each.apply] == ["batch", "chat"]


def test_the_simulated_cluster_keeps_every_key(simulated):
    path = simulated / "state" / "simulated-cluster.json"
    stored, cluster = json.loads(path.read_text()), PersistentCluster(settings_of(simulated))
    cluster.observe(NOW)
    path.unlink()
    cluster.apply([])
    assert_holds(json.loads(path.read_text()), stored | MIGRATED)


def test_sampling_and_the_cool_down_go_on_from_their_marks(simulated):
    before = stored_document(simulated, "sampled synthetic")
    with open_installation(settings_of(simulated), lambda: NOW + HOUR) as installation:
        installation.observe()
        keep_samples(installation)
        assert cooling_down(installation)
    assert stored_document(simulated, "sampled synthetic") == before | {"until": NOW + HOUR}


def test_plain_mlflow_loads_both_champions_and_predicts_as_the_release_did(simulated):
    with open_mlflow(settings_of(simulated)):  # The folder has moved, so gpuplan must have opened it once.
        pass
    forecasts = probes.plain_mlflow_forecasts(simulated / "state")
    for name, recorded in RECORDED["plain mlflow"].items():
        assert forecasts[name] == [pytest.approx(row) for row in recorded]


def test_gpuplan_forecasts_with_both_champions_as_the_release_did(simulated):
    with open_installation(settings_of(simulated), lambda: NOW) as installation:
        models, snapshot = load_models(installation), installation.observe()
        forecasts = models.forecast(installation, snapshot)
        drifts = check_drift(installation, models)
    assert [models.run_time.label, models.demand.label] == [f"{name}/1" for name in MODELS.values()]
    medians = {job.id: forecasts.run_times[job.id].quantile(0.5) for job in snapshot.waiting}
    assert medians == pytest.approx(RECORDED["forecasts"]["run times"])
    assert forecasts.demand["chat"].quantile(0.9)[:4] == pytest.approx(RECORDED["forecasts"]["demand"])
    # Each version's tags hold what its trial measured.
    assert [drift.promised.evidence > 0 for drift in drifts] == [True, True]


def test_a_stored_champion_can_be_rolled_back_and_restored(simulated, monkeypatch):
    def in_use():
        return probes.json_output("estimate", simulated.parent)["history"]["model"]

    monkeypatch.chdir(simulated)
    output("rollback", "run-time")
    assert in_use() is None
    output("rollback", "run-time", "--to", "1")
    assert in_use() == f"{MODELS['run-time']}/1"


def test_models_of_a_real_history_are_looked_for_under_the_same_names(simulated):
    names = settings_of(simulated).names
    assert [names.model(forecaster, "real") for forecaster in MODELS] == [
        "gpuplan-run-time",
        "gpuplan-demand",
    ]
