"""The event loop, on the simulated cluster, and its pace on Slurm."""

import math
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

from gpuplan.controller.handover import switch_to
from gpuplan.controller.loop import EventLoop
from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.model.snapshot import Refusal, ScaleService, StartJob
from gpuplan.model.units import MINUTE
from gpuplan.simulation.persistent_cluster import PersistentCluster
from gpuplan.storage.audit import read_audit
from gpuplan.storage.state_folder import last_beat
from gpuplan.training.champions import Models


def audit(loop):
    with open_installation(loop.settings) as installation:
        return read_audit(installation.engine)


def test_it_commits_only_when_something_has_happened(loop, clock):
    assert loop.tick().actions
    assert loop.tick().state.boosts  # It sees its own starts, and that its loans left the service short.
    assert not loop.tick().actions
    assert loop.tick() is None
    assert last_beat(loop.settings.state_dir, "planner")
    for _ in range(30):
        clock.now += 7 * MINUTE
        loop.tick()
    assert {"start", "ending"} <= {entry.cause for entry in audit(loop)}


def test_the_swap_cap_holds_across_the_loop_and_the_replans(loop, clock):
    with open_installation(loop.settings, clock) as installation:
        installation.observe()
        installation.cluster.apply([ScaleService("chat", {"node-2": 1})])
        for _ in range(2):
            loop.tick()
            clock.now += MINUTE
            commit(installation, Models())
        assert sum(installation.observe().holdings["chat"].values()) == 1 + 2


def test_a_pause_survives_a_restart_and_is_logged(config, loop, clock):
    switch_to(loop.settings.state_dir, "paused")
    restarted = EventLoop(config, clock)
    assert restarted.tick().mode == "shadow"
    restarted.close()
    assert [entry.action for entry in audit(loop) if entry.mode == "apply"] == ["pause"]
    switch_to(loop.settings.state_dir, "running")
    assert loop.tick().mode == "apply"
    assert [entry.action for entry in audit(loop) if entry.cause == "operator"] == ["pause", "resume"]


def test_shadow_mode_logs_what_it_would_do_once(loop, clock):
    switch_to(loop.settings.state_dir, "paused")
    for _ in range(3):
        assert loop.tick().actions
        clock.now += MINUTE
    starts = Counter(entry.subject for entry in audit(loop) if entry.action == "start")
    assert set(starts.values()) == {1}


def test_a_job_that_is_refused_is_backed_off_and_reported(loop, clock, monkeypatch):
    apply, tries = PersistentCluster.apply, []

    def refuse_the_first(cluster, actions):
        starts = [action for action in actions if isinstance(action, StartJob)]
        refused = [start for start in starts if start.job_id == (tries[0][0] if tries else starts[0].job_id)]
        tries.extend((start.job_id, clock.now) for start in refused)
        apply(cluster, [action for action in actions if action not in refused])
        return [Refusal(start, "It has a bad constraint.") for start in refused]

    monkeypatch.setattr(PersistentCluster, "apply", refuse_the_first)
    assert "It has a bad constraint." in loop.tick().warnings
    clock.now += 30
    assert any(f"Job {tries[0][0]} did not start" in warning for warning in loop.tick().warnings)
    assert len(tries) == 1
    assert [entry.error for entry in audit(loop) if entry.subject == tries[0][0]] == [
        "It has a bad constraint."
    ]


def test_a_half_edited_configuration_leaves_the_last_good_one_in_use(config, loop, clock):
    config.write_text("nodes: [")
    assert loop.tick().actions


def test_a_job_that_vanishes_from_a_live_node_enters_the_history(loop, clock, monkeypatch):
    loop.tick()
    clock.now += MINUTE
    with open_installation(loop.settings, clock) as installation:
        gone = commit(installation, Models()).plan.jobs[0].id
        observe = PersistentCluster.observe

        def without_it(cluster, now):
            seen = observe(cluster, now)
            return replace(seen, running=[attempt for attempt in seen.running if attempt.job.id != gone])

        monkeypatch.setattr(PersistentCluster, "observe", without_it)
        monkeypatch.setattr(PersistentCluster, "apply", lambda cluster, actions: ())
        loop.tick()
        assert installation.history.jobs().set_index("id").loc[gone, "outcome"] == "cancelled"


def test_a_refused_scaling_costs_no_swaps(loop, clock, monkeypatch):
    with open_installation(loop.settings, clock) as installation:
        installation.observe()
        installation.cluster.apply([ScaleService("chat", {"node-2": 1})])
    monkeypatch.setattr(PersistentCluster, "apply", lambda _, actions: [Refusal(a, "No.") for a in actions])
    for _ in range(2):
        assert any(isinstance(action, ScaleService) for action in loop.tick().actions)
        clock.now += MINUTE


def test_polls_of_slurm_are_few_when_idle_and_quick_after_an_action(tmp_path, monkeypatch):
    config, now = tmp_path / "gpuplan.yaml", [1e9]
    config.write_text("nodes: [{name: n, gpus: 8}]\nslurm:\n")
    start = SimpleNamespace(mode="apply", actions=(StartJob("1", {"n-0": 1}),), time=now[0], wake=math.inf)
    monkeypatch.setattr("gpuplan.controller.loop.react", lambda *_: start)
    with closing(EventLoop(config, lambda: now[0])) as loop:
        assert loop.pause_seconds() == 6
        loop.tick()
        assert loop.pause_seconds() == 0.3
        now[0] += 31
        assert loop.pause_seconds() == 6
