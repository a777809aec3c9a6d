"""The annotation in which gpuplan keeps a workload's attempts, since deleted pods leave no record."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from gpuplan.integrations.kubernetes.objects import Object, annotations, set_annotation, uid_of
from gpuplan.model.units import Instant

RUNS = "gpuplan/runs"
"""An annotation in which gpuplan records a job's latest attempts."""
RUNS_KEPT = 5
LATEST_NOTED: Instant = 7e9
_Time = Annotated[float, Field(ge=0, le=LATEST_NOTED)]


class RecordedAttempt(BaseModel, frozen=True):
    """An attempt that gpuplan started, as it is noted on the workload.

    It has `begun` once all its pods have run together. `ended` is set only if it was suspended again.
    `free_by` is when the grace periods end of the pods that were terminating on its nodes as it started.
    """

    number: int = Field(ge=0, le=1_000_000)
    started: _Time
    nodes: dict[str, Annotated[PositiveInt, Field(le=1024)]]
    begun: bool = False
    pinned: bool = True
    ended: _Time | None = None
    free_by: _Time = 0


class _Note(BaseModel):
    version: Literal[1] = 1
    uid: str
    runs: Sequence[RecordedAttempt]


def recorded_attempts(obj: Object) -> Sequence[RecordedAttempt]:
    """The noted attempts. A note that is damaged, or was copied from another object, counts as none."""
    if RUNS not in annotations(obj):
        return ()
    try:
        note = _Note.model_validate_json(annotations(obj)[RUNS])
    except ValidationError:
        return ()
    return note.runs if note.uid == uid_of(obj) else ()


def open_attempt(obj: Object) -> RecordedAttempt | None:
    runs = recorded_attempts(obj)
    return runs[-1] if runs and runs[-1].ended is None else None


def next_number(obj: Object) -> int:
    return max((run.number + 1 for run in recorded_attempts(obj) if run.ended is not None), default=0)


def write_attempt(obj: Object, run: RecordedAttempt | None) -> None:
    """Put `run` in the place of the open attempt."""
    earlier = [other for other in recorded_attempts(obj) if other.ended is not None]
    runs = [*earlier, run] if run else earlier
    set_annotation(
        obj, RUNS, _Note(uid=uid_of(obj), runs=runs[-RUNS_KEPT:]).model_dump_json() if runs else None
    )


def update_attempt(obj: Object, **fields: object) -> None:
    """Change the open attempt, if there is one."""
    if run := open_attempt(obj):
        write_attempt(obj, run.model_copy(update=fields))


def close_attempt(obj: Object, ended: Instant | None) -> None:
    """End the open attempt. With no `ended`, it is forgotten."""
    if ended is None:
        write_attempt(obj, None)
    else:
        update_attempt(obj, ended=ended)
