"""What the writer keeps between cycles: the latest proposal and state, and its intents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pydantic import TypeAdapter
from sqlalchemy import Connection, Engine, select

from gpuplan.domain.plan import Proposal
from gpuplan.domain.units import Instant
from gpuplan.storage.audit import Entry, add_entries
from gpuplan.storage.database import writing
from gpuplan.storage.schema import audit, holdings, latest
from gpuplan.storage.state import Mode, State
from gpuplan.storage.upserts import upsert


@dataclass(frozen=True, slots=True)
class Solve:
    """A full solve's proposal, and how far from the optimum it can be."""

    time: Instant
    proposal: Proposal
    gap: float | None = None


_SOLVE = TypeAdapter(Solve)


@dataclass(frozen=True, slots=True)
class Journal:
    engine: Engine

    def put_solve(self, solve: Solve) -> None:
        self.put("solve", _SOLVE.dump_python(solve, mode="json"))

    def last_solve(self) -> Solve | None:
        stored = self.get("solve")
        return _SOLVE.validate_python(stored) if stored else None

    def state(self, mode: Mode) -> State | None:
        stored = self.get(mode)
        return State.load(stored) if stored else None

    def add_intent(self, mode: Mode, state: State, entries: Sequence[Entry]) -> list[int]:
        """Store a state together with the actions that have yet to be applied, and return their ids."""
        document = state.dump()  # This explains the plan, which must not hold up other writers.
        with writing(self.engine) as connection:
            _put(connection, mode, document)
            _note_holdings(connection, state)
            return add_entries(connection, entries)

    def settle(self, errors: Mapping[int, str | None], time: Instant) -> None:
        """Record how each of an intent's actions went."""
        with writing(self.engine) as connection:
            for number, error in errors.items():
                outcome = {"applied": None if error else time, "error": error}
                connection.execute(audit.update().filter_by(id=number).values(outcome))

    def holdings(self, since: Instant = 0) -> pd.DataFrame:
        """`time`, `service`, `gpus` and `floor`, in time order. `time` is a step's start, in seconds."""
        query = select(holdings).where(holdings.c.time >= since).order_by(*holdings.primary_key)
        with self.engine.connect() as connection:
            return pd.DataFrame(connection.execute(query).all(), columns=holdings.c.keys())

    def put(self, name: str, content: Any) -> None:
        with writing(self.engine) as connection:
            _put(connection, name, content)

    def get(self, name: str) -> Any:
        with self.engine.connect() as connection:
            return connection.scalar(select(latest.c.content).filter_by(name=name))


def _put(connection: Connection, name: str, content: Any) -> None:
    connection.execute(upsert(connection, latest), {"name": name, "content": content})


def _note_holdings(connection: Connection, state: State) -> None:
    """A step's last observation stands for it."""
    basis = state.basis
    for service, band in basis.bands.items():
        gpus = sum(basis.snapshot.holdings.get(service, {}).values())
        row = {"time": basis.step_start, "service": service, "gpus": gpus, "floor": band.floor[0]}
        connection.execute(upsert(connection, holdings), row)
