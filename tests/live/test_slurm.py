import re
import time
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.connections import SlurmSettings
from gpuplan.config.settings import Settings
from gpuplan.controller.loop import EventLoop
from gpuplan.ingest.jobs import JOB_COLUMNS, job_table
from gpuplan.installation import open_installation
from gpuplan.integrations.interface import ReleaseResult
from gpuplan.integrations.slurm.manager import Slurm, discover_slurm
from gpuplan.model.errors import OutageError
from gpuplan.model.snapshot import StartJob, StopJob, WithdrawJob
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from gpuplan.storage.state_folder import note_applied
from gpuplan.training.learners import read_learners
from gpuplan.training.retraining import retrain_model
from tests.live.slurm_rig import slurm, slurm_rig, until  # noqa: F401

# ruff: noqa: F811

EXPORTS = Path(__file__).parents[2] / "docs/guides/import.md"


@pytest.fixture
def manager(slurm, tmp_path):
    return Slurm(Settings.load(slurm.config(tmp_path)))


def waiting(manager):
    return {job.id: job for job in manager.observe(time.time()).waiting}


def reserve(slurm, name, nodes, *options):
    window = ("StartTime=now+6hours", "Duration=60", "Users=alice")
    slurm.run("scontrol", "create", "reservation", f"Reservation={name}", f"Nodes={nodes}", *window, *options)


def test_discovery_and_checks_describe_the_cluster(slurm, manager, tmp_path):
    found = discover_slurm(SlurmSettings(prefix=slurm.prefix()))
    assert [(node.name, node.gpus, node.gpu_type) for node in found.nodes if not node.resource][1:3] == [
        ("n2", 8, "a100"),
        ("n3", 8, "h100"),
    ]
    assert (found.queues, found.owners) == (["gpu", "planned"], ["nlp", "vision"])

    slurm.submit()
    findings = {finding.what: finding.level for finding in manager.check()}
    assert "error" not in findings.values()
    assert findings["planned holds its jobs for gpuplan."] == "ok"
    assert findings["Slurm itself starts jobs of gpu on the same nodes."] == "warning"

    shadow = Slurm(Settings.load(slurm.config(tmp_path, apply=False)))
    assert any("nothing will start its 1 held job." in finding.what for finding in shadow.check())
    alice = Slurm(Settings.load(slurm.config(tmp_path, slurm={"prefix": slurm.prefix("alice")})))
    assert [f.what for f in alice.check() if f.level == "error"] == ["alice lacks operator rights in Slurm."]


def test_shadow_mode_changes_nothing(slurm, tmp_path):
    job = slurm.submit(gpus=4)
    config = slurm.config(tmp_path, apply=False)
    with closing(EventLoop(config)) as loop:
        committed = loop.tick()
    assert (committed.mode, [action.job_id for action in committed.actions]) == ("shadow", [job])

    shadow = Slurm(Settings.load(config))
    assert len(shadow.apply(committed.actions)) == 1
    assert not shadow.release().done
    assert (slurm.states()[job], slurm.field("%n%k")[job]) == ("HELD", "(null)")


def test_jobs_start_in_the_planned_order_on_the_planned_nodes_around_an_outsider(slurm, tmp_path):
    outsider = slurm.submit("--nodelist=n1", gpus=8, partition="gpu")
    held_outsider = slurm.submit("--hold", partition="gpu")
    slurm.wait_for("RUNNING", outsider)
    routine, urgent = slurm.submit(gpus="a100:8"), slurm.submit(gpus="a100:8", priority=9)
    wide = slurm.submit("--nodes=2", gpus=4)
    teams = [{"name": "vision", "max_priority": 10}]
    with closing(EventLoop(slurm.config(tmp_path, teams=teams))) as loop:
        planned = {action.job_id: action.nodes for action in loop.tick().actions}
        assert planned == {urgent: {"n2": 8}, wide: {"n3": 4, "n4": 4}}
        slurm.wait_for("RUNNING", urgent, wide)
        assert (slurm.nodes(urgent), slurm.nodes(wide), slurm.states()[routine]) == (
            ["n2"],
            ["n3", "n4"],
            "HELD",
        )

        slurm.cancel(urgent)
        assert list(loop.tick().actions) == [StartJob(routine, {"n2": 8})]
        slurm.wait_for("RUNNING", routine)
    assert (slurm.states()[outsider], slurm.states()[held_outsider]) == ("RUNNING", "HELD")
    assert {slurm.field("%k")[job] for job in (outsider, held_outsider)} == {"(null)"}


def test_a_job_that_will_not_start_is_backed_off_and_blocks_nothing(slurm, tmp_path):
    """No node has the disk that it asks for, which a plan knows nothing of."""
    blocked = slurm.submit("--nodelist=n1", gpus=8)
    slurm.run("scontrol", "update", f"JobId={blocked}", "MinTmpDiskNode=999999")
    with closing(EventLoop(slurm.config(tmp_path))) as loop:
        assert list(loop.tick().actions) == [StartJob(blocked, {"n1": 8})]
        behind = slurm.submit("--nodelist=n1", gpus=8)
        withdrawn = until(
            lambda: (committed := loop.tick()) and WithdrawJob(blocked) in committed.actions and committed
        )
        assert any(blocked in warning and "BadConstraints" in warning for warning in withdrawn.warnings)
        loop.tick()
        slurm.wait_for("RUNNING", behind)

        slurm.cancel(behind)
        assert loop.tick().actions == ()
    assert slurm.field("%r %n")[blocked] == "JobHeldUser n1"
    assert slurm.shown(blocked)[1].endswith("Slurm did not start it on n1 (BadConstraints)")


def test_a_stopped_job_returns_as_submitted_and_each_attempt_is_recorded_once(slurm, manager):
    name, began = "a|b; $(touch x) 'c'", time.time()
    job = slurm.submit(f"--job-name={name}", "--exclude=n4", gpus=2, model='x|y"z', checkpointable=True)
    submitted, comment = waiting(manager)[job], slurm.field("%k")[job]
    assert not manager.apply([StartJob(job, {"n2": 2})] * 2)
    slurm.wait_for("RUNNING", job)
    time.sleep(1)  # So that the requeue's submit time differs.
    assert not manager.apply([StopJob(job)])
    until(lambda: waiting(manager)[job].earliest is None)
    assert slurm.field("%n/%x/%k")[job] == f"/n4/{comment} #gpuplan:waits:1"
    assert waiting(manager)[job] == waiting(Slurm(manager._settings))[job] == submitted

    assert not manager.apply([StartJob(job, {"n3": 2})])
    slurm.wait_for("RUNNING", job)
    slurm.cancel(job)

    def both():
        found = [attempt for attempt in manager.ended_since(began - 1) if attempt.job.id == job]
        return len(found) == 2 and found

    ended = until(both)
    assert [(a.number, a.outcome, a.nodes) for a in ended] == [
        (0, "preempted", {"n2": 2}),
        (1, "cancelled", {"n3": 2}),
    ]
    assert {attempt.job.submitted for attempt in ended} == {submitted.submitted}
    assert ended[1].job.description == {"user": "alice", "account": "vision", "name": name, "model": 'x|y"z'}


def test_a_pin_left_by_a_crash_holds_its_gpus_and_is_undone(slurm, manager):
    job, other = (slurm.submit("--nodes=2", "--nodelist=n2", "--comment=mine", gpus=4) for _ in range(2))
    assert waiting(manager)[job].pools == ("a100",)
    for pinned in (job, other):
        note = f"Comment=mine #gpuplan:1:{int(time.time())}:0:n2"
        slurm.run("scontrol", "update", f"JobId={pinned}", "ReqNodeList=n1,n2", note, user="planner")
    seen = manager.observe(time.time())
    assert (seen.free_gpus(), seen.stuck) == ({"n1": 0, "n2": 0, "n3": 8, "n4": 8}, {})
    assert set(manager.observe(time.time() + 61).stuck) == {job, other}

    assert not manager.apply([WithdrawJob(job)])
    assert (slurm.states()[job], slurm.field("%n %k")[job]) == ("HELD", "n2 mine")
    assert len(manager.release().done) == 2
    assert slurm.field("%n %k")[other] == "n2 mine"


def test_arrays_dependencies_and_constraints_reach_the_plan(slurm, manager):
    array = slurm.submit("--array=1-3%2")
    after = slurm.submit(f"--dependency=afterok:{array}")
    cpu_only = slurm.submit("--nodelist=n4", "--cpus-per-task=10", gpus=0)
    after_unseen = slurm.submit(f"--dependency=afterany:{cpu_only}")
    narrow = slurm.submit("--constraint=h100", "--exclude=n3")
    later = slurm.submit("--begin=now+2hours")
    slurm.wait_for("RUNNING", cpu_only)
    jobs = waiting(manager)
    assert (jobs[f"{array}_2"].after, jobs[f"{array}_3"].after) == ((), (f"{array}_1",))
    assert jobs[after].after == (f"{array}_1", f"{array}_2", f"{array}_3")
    assert not jobs[after_unseen].managed
    assert (jobs[narrow].pools, jobs[narrow].nodes) == (("h100",), ("n4",))
    assert jobs[later].earliest == pytest.approx(time.time() + 7200, abs=60)
    assert [node.cpus for node in manager.observe(time.time()).nodes] == [64, 64, 64, 54]

    assert not manager.apply([StartJob(f"{array}_2", {"n3": 1}), StartJob(f"{array}_1", {"n2": 1})])
    slurm.wait_for("RUNNING", f"{array}_1", f"{array}_2")
    assert (slurm.nodes(f"{array}_2"), slurm.states()[f"{array}_3"]) == (["n3"], "HELD")
    assert slurm.field("%n%k")[f"{array}_3"] == "(null)"


def test_slurm_itself_starts_a_heterogeneous_job(slurm, manager):
    job = slurm.submit("--nodelist=n1", ":", "--partition=planned", "--gres=gpu:2", "--nodelist=n3")
    slurm.wait_for("RUNNING", f"{job}+0", f"{job}+1")
    running = {a.job.id: (a.nodes, a.job.managed) for a in manager.observe(time.time()).running}
    assert running == {f"{job}+0": ({"n1": 1}, False), f"{job}+1": ({"n3": 2}, False)}


def test_a_time_limit_keeps_a_job_from_a_reservation(slurm, manager):
    reserve(slurm, "firmware", "n[1-3]", "Flags=MAINT")
    short, long = slurm.submit("--time=120", gpus="a100:1"), slurm.submit("--time=600", gpus="a100:1")
    anywhere = slurm.submit("--time=600")
    reserve(slurm, "demo", "n4")
    seen = manager.observe(time.time())
    assert [window.name for window in seen.maintenance] == ["firmware", "demo"]
    jobs = {job.id: job for job in seen.waiting}
    assert (jobs[short].earliest, jobs[long].earliest) == (None, seen.maintenance[0].end)
    assert f"Job {long} waits for the reservation firmware" in " ".join(seen.warnings)

    own = slurm.submit("--reservation=demo")
    seen = manager.observe(time.time())
    assert [window.name for window in seen.maintenance] == ["firmware"]
    assert waiting(manager)[own].nodes == ("n4",)
    assert waiting(manager)[anywhere].earliest


def test_a_job_on_a_lost_node_returns_unpinned(slurm, manager):
    job = slurm.submit(gpus=8)
    manager.apply([StartJob(job, {"n4": 8})])
    slurm.wait_for("RUNNING", job)
    slurm.node_down("n4")
    until(lambda: job in manager.observe(time.time()).stuck)
    assert [node.name for node in manager.observe(time.time()).nodes] == ["n1", "n2", "n3"]
    assert not manager.apply([WithdrawJob(job)])
    assert not manager.apply([StartJob(job, {"n1": 8})])
    slurm.wait_for("RUNNING", job)


def test_a_stopped_controller_is_an_outage_and_not_an_empty_queue(slurm, manager):
    job = slurm.submit()
    slurm.stop_controller()
    try:
        with pytest.raises(OutageError):
            manager.release()
    finally:
        slurm.start_controller()
    assert job in waiting(manager)


def test_ended_jobs_enter_the_history_and_a_retrain_uses_them(slurm, tmp_path):
    jobs = [slurm.submit(gpus=gpus, seconds=1, kind="training") for gpus in (1, 2, 4)]
    with closing(EventLoop(slurm.config(tmp_path))) as loop:
        loop.tick()
    slurm.wait_for("COMPLETED", *jobs)

    with open_installation(loop.settings) as installation:

        def recorded():
            installation.observe()
            rows = installation.history.jobs().query("id in @ids", local_dict={"ids": jobs})
            return len(rows) == 3 and rows[["gpus", "outcome", "kind", "team"]].to_numpy().tolist()

        assert until(recorded) == [[gpus, "completed", "training", "vision"] for gpus in (1, 2, 4)]
        [learner] = read_learners(installation)
    assert set(jobs) <= set(learner.table["id"])
    retrained = retrain_model(loop.settings, learner)
    assert (retrained.name, retrained.version) == ("gpuplan-run-time", "1")


def test_the_documented_export_gives_the_rows_that_a_connected_cluster_records(slurm, manager, tmp_path):
    name, began = "a|b", time.time()
    done = slurm.submit(
        f"--job-name={name}", "--nodes=2", gpus=2, seconds=1, partition="gpu", kind="training"
    )
    slurm.wait_for("COMPLETED", done)
    running = slurm.submit("--nodelist=n1", gpus=8, partition="gpu")
    slurm.wait_for("RUNNING", running)
    array = slurm.submit("--nodelist=n1", "--array=1-2", partition="gpu")
    [command] = re.findall(r"^(SLURM_TIME_FORMAT=.*?) > sacct.txt", EXPORTS.read_text(), re.M | re.S)
    outcomes = {done: "completed", running: "running", f"{array}_1": "waiting", f"{array}_2": "waiting"}

    def imported():
        (tmp_path / "sacct.txt").write_text(slurm.run("bash", "-c", command, user="planner"))
        arguments = ["import", "--strict", f"--config={tmp_path}/gpuplan.yaml", f"{tmp_path}/sacct.txt"]
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
        with open_database(manager._settings) as engine:
            jobs = History(engine, "real").jobs().set_index("id", drop=False)
        ours = jobs[jobs["id"].isin(outcomes)]  # Earlier tests' jobs are in the export too.
        return ours["outcome"].to_dict() == outcomes and [ours.loc[[done]]]

    [job] = until(imported)
    assert job[["name", "gpus", "team", "kind"]].to_numpy().tolist() == [[name, 4, "vision", "training"]]
    recorded = job_table([a for a in manager.ended_since(began - 1) if a.job.id == done], (), 0)
    pd.testing.assert_frame_equal(job[list(JOB_COLUMNS)].reset_index(drop=True), recorded[list(JOB_COLUMNS)])


def test_release_frees_everything_with_the_database_unreadable(slurm, manager, tmp_path):
    plain, array = slurm.submit(), slurm.submit("--array=1-3")
    outsider, by_an_administrator = slurm.submit("--hold", partition="gpu"), slurm.submit()
    slurm.run("scontrol", "hold", by_an_administrator)
    config = slurm.config(tmp_path)
    with open_installation(Settings.load(config)) as installation:
        database = Path(installation.engine.url.database)
    database.write_bytes(b"not a database" * 100)
    (database.parent / "planner.heartbeat").touch()  # This is the machine of a planner that has died.
    note_applied(Settings.load(config))

    result = CliRunner().invoke(app, ["release", "--config", str(config)])
    assert result.exit_code == 0, result.output
    slurm.wait_for("RUNNING", plain, f"{array}_1", f"{array}_2", f"{array}_3")
    assert (slurm.states()[outsider], slurm.states()[by_an_administrator]) == ("HELD", "HELD")
    assert manager.release() == ReleaseResult([], [])


def test_the_plugin_keeps_users_from_starting_their_own_jobs(slurm):
    job = slurm.submit()
    slurm.run("scontrol", "release", job, user="alice", check=False)
    slurm.run("scontrol", "update", f"JobId={job}", "Comment=#gpuplan:1:1:0:", user="alice", check=False)
    slurm.run("scontrol", "update", f"JobId={job}", "JobName=renamed", user="alice")
    assert (slurm.states()[job], slurm.field("%j%k")[job]) == ("HELD", "renamed #gpuplan:waits:0")
