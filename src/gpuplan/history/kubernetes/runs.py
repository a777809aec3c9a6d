"""The runs that gpuplan started, which it notes on the Job because deleted pods leave no record."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from gpuplan.history.kubernetes.objects import Object, annotations

RUNS = "gpuplan/runs"
RUNS_KEPT = 5

_Time = Annotated[float, Field(ge=0, le=7e9)]


class Run(BaseModel, frozen=True):
    """It has `begun` once all its pods have run together. `ended` is set only if it was suspended again."""

    number: int = Field(ge=0, le=1_000_000)
    started: _Time
    nodes: dict[str, Annotated[PositiveInt, Field(le=1024)]]
    begun: bool = False
    pinned: bool = True
    ended: _Time | None = None


class _Note(BaseModel):
    version: Literal[1] = 1
    uid: str
    runs: Sequence[Run]


def runs_of(job: Object) -> Sequence[Run]:
    """A note that is damaged, or was copied from another Job, counts as none."""
    if RUNS not in annotations(job):
        return ()
    try:
        note = _Note.model_validate_json(annotations(job)[RUNS])
    except ValidationError:
        return ()
    return note.runs if note.uid == job["metadata"].get("uid") else ()


def open_run(job: Object) -> Run | None:
    runs = runs_of(job)
    return runs[-1] if runs and runs[-1].ended is None else None


def next_number(job: Object) -> int:
    return max((run.number + 1 for run in runs_of(job) if run.ended is not None), default=0)


def noting(job: Object, run: Run | None) -> dict[str, str | None]:
    """The change of annotations that puts `run` in the place of the open one."""
    runs = [*(earlier for earlier in runs_of(job) if earlier.ended is not None), *([run] if run else [])]
    note = _Note(uid=job["metadata"]["uid"], runs=runs[-RUNS_KEPT:])
    return {RUNS: note.model_dump_json() if runs else None}
