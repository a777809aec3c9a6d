import math
from dataclasses import replace

import pytest
from sqlalchemy import text

from gpuplan.model.cluster import Node
from gpuplan.model.errors import GpuplanError
from gpuplan.model.jobs import JobSpec
from gpuplan.model.plan import PlacedJob, Plan, ServiceHolding
from gpuplan.model.snapshot import Reason, ScaleService, Snapshot, StartJob, StopJob
from gpuplan.model.units import DAY
from gpuplan.optimizer.planner import plan
from gpuplan.scheduler.state import PlannedStart, Proposal, SchedulerState, StandingPlan, StartEstimate
from gpuplan.storage.audit import AuditRecord, audit_record, prune_audit, read_audit
from gpuplan.storage.cycles import CycleContext, ForecastBand, StoredCycle
from gpuplan.storage.journal import Journal, StoredSolve
from tests.optimizer.builders import job, one_node

PLAN = Plan("fast", 1.5, (PlacedJob("a", 0, ("n/0",)),), (), (ServiceHolding("chat", (("n/1",), ())),))


def state_at(time, chat=1):
    waiting = [JobSpec("a", submitted=1, gpus=1)]
    snapshot = Snapshot(
        time, [Node("n", 8)], waiting, [], {"chat": {"n": chat}}, maintenance=[], warnings=[], limits=[]
    )
    state = SchedulerState(
        step_start=0, swaps_spent={"chat": 1}, start_estimates={"c": StartEstimate(10, 20)}
    )
    bands = {"chat": ForecastBand((0.5,), (1.0,), (1.5,), (2,))}
    return StoredCycle(CycleContext(snapshot, state, time - time % 1800, 1800, {"a": 2}, bands), PLAN)


def test_each_mode_keeps_only_its_latest_state(engine):
    journal = Journal(engine)
    journal.add_intent("apply", state_at(5), ())
    journal.add_intent("apply", state_at(6), ())
    assert journal.last_cycle("apply") == state_at(6)
    assert journal.last_cycle("shadow") is None


def test_an_action_is_an_intent_until_its_outcome_is_recorded(engine):
    actions = (
        StartJob("a", {"n": 1}),
        StopJob("b'; --", Reason("milp", "Why.")),
        ScaleService("chat", {"n": 1}),
    )
    start, stop, scale = entries = [audit_record(action, 5, "apply", "replan") for action in actions]
    started, stopped, _ = Journal(engine).add_intent("apply", state_at(5), entries)
    assert read_audit(engine) == entries
    Journal(engine).record_outcomes({started: None, stopped: "refused"}, 6)
    assert read_audit(engine) == [replace(start, applied=6), replace(stop, error="refused"), scale]
    assert [entry.action for entry in read_audit(engine, subject="b'; --")] == ["stop"]
    assert read_audit(engine, most=1) == [scale]
    assert (stop.decided_by, stop.reason) == ("milp", "Why.")


def test_a_steps_last_observation_gives_its_holdings(engine):
    for time, gpus in ((5, 1), (900, 3), (1805, 2)):
        Journal(engine).add_intent("apply", state_at(time, gpus), ())
    assert Journal(engine).holdings().to_numpy().tolist() == [[0, "chat", 3, 2], [1800, "chat", 2, 2]]


def test_pruning_drops_old_audit_entries_and_keeps_holdings(engine, settings):
    old, recent = (AuditRecord(day * DAY, "apply", "replan", "stop", "a") for day in (1, 3))
    Journal(engine).add_intent("apply", state_at(5), [old, recent])
    assert prune_audit(settings, now=402 * DAY) == 1
    assert read_audit(engine) == [recent]
    assert len(Journal(engine).holdings()) == 1


def test_a_stored_plan_keeps_its_expected_starts_and_reasons(engine):
    made = plan(
        one_node(job("now", 8, 2), job("later", 8, 9), job("beyond", 8, 1), job("never", 9, 1)), "fifo"
    )
    Journal(engine).add_intent("shadow", replace(state_at(5), plan=made), ())
    stored = Journal(engine).last_cycle("shadow").plan
    assert [wait.expected_start for wait in stored.waits] == [2, 11, None]
    assert stored.to_dict() == made.to_dict()
    assert "never fit" in stored.waiting[1].reason


def test_a_proposal_is_kept_for_its_own_mode_and_step(engine):
    journal, starts = Journal(engine), {"a": PlannedStart(0, 1800, "default", 4)}
    answer = Proposal(
        1, 0, StandingPlan("milp", starts, ("b",)), starts, ("c",), {"c": 2}, {"chat": 2}, ("More.",), 9, 8, 6
    )
    late = Proposal.unanswered(1700, 1800, "is late")
    for proposal in (Proposal.unanswered(0, 0, "is late"), answer, late):
        journal.put_proposal("apply", proposal)
    assert [journal.proposal("apply", step) for step in (0, 1800, 3600)] == [answer, late, None]
    assert journal.proposal("shadow", 0) is None
    journal.put_proposal("apply", Proposal.unanswered(3500, 3600, "failed"))
    assert journal.proposal("apply", 0) is None
    assert journal.last_solve() == StoredSolve(answer, gap=0.25)


def test_a_record_keeps_infinity_and_odd_text(engine):
    record = {"until": math.inf, "since": -math.inf, 'say "Infinity"': "NaN \\ \0 é"}
    Journal(engine).put("odd", record)
    assert Journal(engine).get("odd") == record


def test_a_record_in_a_newer_format_is_refused(engine):
    Journal(engine).put_proposal("apply", Proposal(1, 0, cost=1))
    with engine.begin() as connection:
        connection.execute(text("""UPDATE latest SET content = '{"version": 2, "data": []}'"""))
    with pytest.raises(GpuplanError, match="newer gpuplan"):
        Journal(engine).last_solve()
