"""What a job says about itself, as JSON in its Slurm comment or Kubernetes annotation."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from gpuplan.config.cluster import TeamSettings
from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import JOB_COLUMNS, LONGEST_SECONDS
from gpuplan.model.jobs import JobKind, JobSpec

MOST_CHARACTERS = 4096
_EPOCH = datetime.fromtimestamp(0, UTC)


class _Description(BaseModel):
    """The keys that gpuplan knows. Any other key describes the work, for the forecasters."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True)
    __pydantic_extra__: dict[str, Annotated[bool | float | str, Field(union_mode="smart")]]

    kind: JobKind | None = None
    priority: PositiveFloat = 1
    deadline: Annotated[AwareDatetime, Field(ge=_EPOCH, lt=_EPOCH.replace(year=2200))] | None = None
    checkpointable: bool = False
    checkpoint_interval_seconds: float | None = Field(default=None, ge=0, le=LONGEST_SECONDS)
    restart_seconds: float | None = Field(default=None, ge=0, le=LONGEST_SECONDS)
    gpu_memory_gb: float = Field(default=0, ge=0)
    after: tuple[str, ...] = ()


def described(job: JobSpec, owner: str, text: str, settings: Settings) -> tuple[JobSpec, str | None]:
    """The job with its team and what it says of itself, and a warning if that had to be ignored.

    `owner` is its account or namespace, which alone decides the team. Text that is not an object is a remark.
    """
    team = _team_of(owner, job, settings)
    most = team.max_priority if team else 1.0
    job = replace(job, team=team.name if team else owner, priority=min(1.0, most))
    if not isinstance(description := _read(text), _Description):
        return job, warning_about(job.id, text)
    work = {key: value for key, value in (description.model_extra or {}).items() if key not in JOB_COLUMNS}
    return replace(
        job,
        kind=description.kind,
        priority=min(description.priority, most),
        deadline=description.deadline.timestamp() if description.deadline else job.deadline,
        checkpointable=description.checkpointable,
        checkpoint_interval_seconds=description.checkpoint_interval_seconds,
        restart_seconds=description.restart_seconds,
        gpu_memory_gb=description.gpu_memory_gb,
        after=(*job.after, *description.after),
        description={**work, **job.description},
    ), None


def asked_priority(text: str) -> float:
    """The priority that a description asks for, before its team's cap."""
    return description.priority if isinstance(description := _read(text), _Description) else 0


def warning_about(job_id: str, text: str) -> str | None:
    """A warning if the description in `text` cannot be read."""
    fault = _read(text)
    return f"Job {job_id}: its description is ignored: {fault}." if isinstance(fault, str) else None


def summary_of(warnings: Sequence[str]) -> list[str]:
    """One note that stands for all the warnings of an import, which may have thousands."""
    return [f"Descriptions that cannot be read: {len(warnings):,}. {warnings[0]}"] if warnings else []


def _team_of(owner: str, job: JobSpec, settings: Settings) -> TeamSettings | None:
    mapped = (t for t in settings.teams if owner in (t.accounts if job.manager == "slurm" else t.namespaces))
    return next(mapped, None) or next((team for team in settings.teams if team.name == owner), None)


def _read(text: str) -> _Description | str | None:
    """The description, or what is wrong with it, or None if the text is only a remark."""
    if not text.lstrip().startswith("{"):
        return None
    if len(text) > MOST_CHARACTERS:
        return f"it is over {MOST_CHARACTERS:,} characters long"
    try:
        return _Description.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = f"{json.dumps(first['loc'][0])}: " if first["loc"] else ""
        return where + first["msg"]
