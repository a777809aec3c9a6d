"""What was proposed, planned and committed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import TypeAdapter
from sqlalchemy import Connection, Engine, Row, Table, select

from gpuplan.control.memory import Memory
from gpuplan.domain.plan import PlacedJob, Plan, Proposal, ServiceHolding, StoredExplanation, WaitingJob
from gpuplan.domain.snapshot import Action
from gpuplan.domain.units import Instant
from gpuplan.storage.database import writing
from gpuplan.storage.schema import commitments, plans, proposals

# An action is stored under its type's name: by its fields alone, a start could be read as a stop.
_ACTIONS: dict[str, TypeAdapter[Action]] = {kind.__name__: TypeAdapter(kind) for kind in get_args(Action)}
_MEMORY = TypeAdapter(Memory)
_PROPOSAL = TypeAdapter(Proposal)


@dataclass(frozen=True, slots=True)
class Commitment:
    """The actions decided on the cluster as it was at `time`, and the memory that they left."""

    id: int
    time: Instant
    actions: tuple[Action, ...]
    memory: Memory
    applied: Instant | None


@dataclass(frozen=True, slots=True)
class Journal:
    engine: Engine

    def add_proposal(self, time: Instant, proposal: Proposal) -> None:
        with writing(self.engine) as connection:
            _insert(connection, proposals, time=time, proposal=_PROPOSAL.dump_python(proposal, mode="json"))

    def add_intent(self, time: Instant, actions: Sequence[Action], memory: Memory, plan: Plan) -> int:
        """Store a commitment that has yet to be applied, with its plan, and return its id."""
        document = plan.to_dict()  # This explains the plan, which must not hold up other writers.
        with writing(self.engine) as connection:
            return _insert(
                connection,
                commitments,
                time=time,
                plan_id=_insert(connection, plans, time=time, plan=document),
                actions=[_dump_action(action) for action in actions],
                memory=_MEMORY.dump_python(memory, mode="json"),
            )

    def mark_applied(self, commitment_id: int, time: Instant) -> None:
        with writing(self.engine) as connection:
            connection.execute(commitments.update().filter_by(id=commitment_id).values(applied=time))

    def last_proposal(self) -> Proposal:
        row = self._last(proposals)
        return _PROPOSAL.validate_python(row.proposal) if row else Proposal()

    def last_plan(self) -> Plan | None:
        row = self._last(plans)
        return _load_plan(row.plan) if row else None

    def last_commitment(self) -> Commitment | None:
        if not (row := self._last(commitments)):
            return None
        actions = tuple(_ACTIONS[stored["type"]].validate_python(stored) for stored in row.actions)
        return Commitment(row.id, row.time, actions, _MEMORY.validate_python(row.memory), row.applied)

    def _last(self, table: Table) -> Row[Any] | None:
        with self.engine.connect() as connection:
            return connection.execute(select(table).order_by(table.c.id.desc()).limit(1)).first()


def _load_plan(stored: dict[str, Any]) -> Plan:
    told = [job for job in stored["jobs"] + stored["waiting"] if "reason" in job]
    explanation = StoredExplanation(
        {job["id"]: job["expected_start"] for job in told}, {job["id"]: job["reason"] for job in told}
    )
    return Plan(
        stored["mode"],
        stored["objective"],
        tuple(PlacedJob(job["id"], job["start"], tuple(job["gpus"]), job["stop"]) for job in stored["jobs"]),
        tuple(WaitingJob(job["id"], explanation) for job in stored["waiting"]),
        tuple(ServiceHolding(held["name"], tuple(map(tuple, held["gpus"]))) for held in stored["services"]),
        stored["bound"],
        tuple(stored["warnings"]),
        explanation,
    )


def _dump_action(action: Action) -> dict[str, Any]:
    kind = type(action).__name__
    return {"type": kind, **_ACTIONS[kind].dump_python(action, mode="json")}


def _insert(connection: Connection, table: Table, **values: object) -> int:
    return int(connection.execute(table.insert().values(values).returning(table.c.id)).scalar_one())
