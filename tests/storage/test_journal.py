import pytest
from sqlalchemy import text

from gpuplan.control.memory import Memory, Promise
from gpuplan.domain.errors import GpuplanError
from gpuplan.domain.plan import PlacedJob, Plan, Proposal, ServiceHolding
from gpuplan.domain.snapshot import ScaleService, StartJob, StopJob
from gpuplan.planning.api import plan
from gpuplan.storage.journal import Commitment, Journal
from tests.planning.builders import job, one_node

PLAN = Plan("fast", 1.5, (PlacedJob("a", 0, ("n/0",)),), (), (ServiceHolding("chat", (("n/1",), ())),))


def test_a_commitment_is_an_intent_until_it_is_marked_applied(engine):
    journal = Journal(engine)
    actions = (StartJob("a", {"n": 1}), StopJob("b"), ScaleService("chat", {"n": 1}))
    memory = Memory(step_start=0, swaps_spent={"chat": 1}, promises={"c": Promise(10, 20)})
    number = journal.add_intent(5, actions, memory, PLAN)
    assert journal.last_commitment() == Commitment(number, 5, actions, memory, applied=None)
    assert journal.last_plan() == PLAN
    journal.mark_applied(number, 6)
    assert journal.last_commitment().applied == 6


def test_a_stored_plan_keeps_its_expected_starts_and_reasons(engine):
    made = plan(
        one_node(job("now", 8, 2), job("later", 8, 9), job("beyond", 8, 1), job("never", 9, 1)), "fifo"
    )
    Journal(engine).add_intent(5, (), Memory(), made)
    stored = Journal(engine).last_plan()
    assert [wait.expected_start for wait in stored.waits] == [2, 11, None]
    assert stored.to_dict() == made.to_dict()
    assert "never fit" in stored.waiting[1].reason


def test_the_latest_proposal_stands(engine):
    journal = Journal(engine)
    assert journal.last_proposal() == Proposal()
    journal.add_proposal(1, Proposal(("a", "b")))
    journal.add_proposal(2, Proposal(("b", "a"), {"b": 4}))
    assert journal.last_proposal() == Proposal(("b", "a"), {"b": 4})


def test_a_record_in_a_newer_format_is_refused(engine):
    Journal(engine).add_proposal(1, Proposal())
    with engine.begin() as connection:
        connection.execute(text("""UPDATE proposals SET proposal = '{"version": 2, "data": []}'"""))
    with pytest.raises(GpuplanError, match="newer gpuplan"):
        Journal(engine).last_proposal()
