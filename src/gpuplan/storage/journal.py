"""The journal: what the writer keeps in the database between cycles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pydantic import TypeAdapter
from sqlalchemy import Connection, Engine, select

from gpuplan.model.units import Instant
from gpuplan.scheduler.state import Proposal
from gpuplan.storage.audit import AuditRecord, add_audit_records
from gpuplan.storage.bulk import read_frame
from gpuplan.storage.cycles import CycleDigest, StoredCycle
from gpuplan.storage.database import writing
from gpuplan.storage.schema import audit, holdings, latest, put_document, upsert
from gpuplan.storage.state_folder import OperatingMode


@dataclass(frozen=True, slots=True)
class StoredSolve:
    """The last solve that answered. `gap` is apart, since a solve of release 0.1 has no costs to give it."""

    proposal: Proposal
    gap: float | None = None


_PROPOSAL = TypeAdapter(Proposal)
_SOLVE = TypeAdapter(StoredSolve)


@dataclass(frozen=True, slots=True)
class Journal:
    """The latest cycle and proposals of each operating mode, and other small documents, by name."""

    engine: Engine

    def put_proposal(self, mode: OperatingMode, proposal: Proposal) -> None:
        """Store it in place of any other for its step. Two steps are kept: the current one and the next."""
        name, new = f"{mode} proposals", _PROPOSAL.dump_python(proposal, mode="json")
        with writing(self.engine) as connection:
            by_step = {stored["step_start"]: stored for stored in [*(_get(connection, name) or ()), new]}
            put_document(connection, name, [by_step[step] for step in sorted(by_step)[-2:]])
            if proposal.cost is not None:
                solve = StoredSolve(proposal, proposal.gap)
                put_document(connection, "last solve", _SOLVE.dump_python(solve, mode="json"))

    def proposal(self, mode: OperatingMode, step_start: Instant) -> Proposal | None:
        """What was solved for this mode and step, if anything."""
        found = [each for each in self.get(f"{mode} proposals") or () if each["step_start"] == step_start]
        return _PROPOSAL.validate_python(found[0]) if found else None

    def last_solve(self) -> StoredSolve | None:
        stored = self.get("last solve")
        return _SOLVE.validate_python(stored) if stored else None

    def last_cycle(self, mode: OperatingMode) -> StoredCycle | None:
        """The latest cycle in this mode, if there has been one."""
        stored = self.get(mode)
        return StoredCycle.load(stored) if stored else None

    def digest(self, mode: OperatingMode) -> CycleDigest | None:
        """The digest of `last_cycle(mode)`. Release 0.1 stored none, so for its last cycle one is made."""
        if stored := self.get(f"{mode} digest"):
            return CycleDigest.load(stored)
        cycle = self.last_cycle(mode)
        return CycleDigest.of(cycle) if cycle else None

    def add_intent(
        self, mode: OperatingMode, cycle: StoredCycle, records: Sequence[AuditRecord]
    ) -> list[int]:
        """Store a cycle together with the actions that have yet to be applied, and return their ids."""
        document = cycle.dump()  # This explains the plan, which must not hold up other writers.
        digest = CycleDigest.of(cycle).dump()
        with writing(self.engine) as connection:
            put_document(connection, mode, document)
            put_document(connection, f"{mode} digest", digest)
            _note_holdings(connection, cycle)
            return add_audit_records(connection, records)

    def record_outcomes(self, errors: Mapping[int, str | None], time: Instant) -> None:
        """Record how each of an intent's actions went."""
        with writing(self.engine) as connection:
            for record_id, error in errors.items():
                outcome = {"applied": None if error else time, "error": error}
                connection.execute(audit.update().filter_by(id=record_id).values(outcome))

    def holdings(self, since: Instant = 0) -> pd.DataFrame:
        """The GPUs that each service held in each step, in time order.

        The columns are `time`, `service`, `gpus` and `floor`. `time` is a step's start, in seconds.
        """
        query = select(holdings).where(holdings.c.time >= since).order_by(*holdings.primary_key)
        with self.engine.connect() as connection:
            return read_frame(connection, query)

    def put(self, name: str, content: Any) -> None:
        """Store a JSON document, in place of the last one of that name."""
        with writing(self.engine) as connection:
            put_document(connection, name, content)

    def update(self, name: str, entries: Mapping[str, Any]) -> None:
        """Change these entries of a document, and keep those that others have stored meanwhile."""
        with writing(self.engine) as connection:
            put_document(connection, name, {**(_get(connection, name) or {}), **entries})

    def get(self, name: str) -> Any:
        with self.engine.connect() as connection:
            return _get(connection, name)


def _get(connection: Connection, name: str) -> Any:
    return connection.scalar(select(latest.c.content).filter_by(name=name))


def _note_holdings(connection: Connection, cycle: StoredCycle) -> None:
    """Store each service's GPU count for this step. A later observation in the same step replaces it."""
    context = cycle.context
    for service, band in context.bands.items():
        gpus = sum(context.snapshot.holdings.get(service, {}).values())
        row = {"time": context.step_start, "service": service, "gpus": gpus, "floor": band.floor[0]}
        connection.execute(upsert(connection, holdings), row)
