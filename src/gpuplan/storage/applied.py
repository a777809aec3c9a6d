"""The queues and services that gpuplan has acted on. It is a file, so that `release` needs no database."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from gpuplan.config.settings import Settings
from gpuplan.config.sharing import QueueSettings

APPLIED = "applied.json"


class _Applied(BaseModel):
    version: Literal[1] = 1
    queues: set[str] = set()
    services: set[str] = set()


def note_applied(settings: Settings) -> None:
    """Remember it, so that `release` still frees a queue or service that has since been switched off."""
    known = _applied(settings.state_dir)
    queues = known.queues | {queue.name for queue in settings.queues if queue.apply}
    services = known.services | {service.name for service in settings.services if service.apply}
    if (queues, services) != (known.queues, known.services):
        draft = settings.state_dir / "applied.draft"
        draft.write_text(_Applied(queues=queues, services=services).model_dump_json())
        draft.replace(settings.state_dir / APPLIED)


def forget_applied(state_dir: Path) -> None:
    (state_dir / APPLIED).unlink(missing_ok=True)


def as_ever_applied(settings: Settings) -> Settings:
    known = _applied(settings.state_dir)
    names = known.queues | {queue.name for queue in settings.queues if queue.apply}
    services = (
        s.model_copy(update={"apply": s.apply or s.name in known.services}) for s in settings.services
    )
    queues = (QueueSettings(name=name, apply=True) for name in sorted(names))
    return settings.model_copy(update={"queues": tuple(queues), "services": tuple(services)})


def _applied(state_dir: Path) -> _Applied:
    try:
        return _Applied.model_validate_json((state_dir / APPLIED).read_bytes())
    except (OSError, ValueError):
        return _Applied()
