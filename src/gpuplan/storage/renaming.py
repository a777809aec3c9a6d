"""Noticing that an installation's name has changed, which leaves its models and schedules behind."""

from dataclasses import dataclass

from gpuplan.config.names import Names
from gpuplan.model.units import WEEK, Instant
from gpuplan.storage.journal import Journal

DOCUMENT = "name"
REPORTED_FOR = WEEK


@dataclass(frozen=True, slots=True)
class Renaming:
    """A recent change of name."""

    former: Names
    current: Names

    def __str__(self) -> str:
        was = f"was named {self.former.installation}" if self.former.installation else "had no name"
        return (
            f"This installation {was} until lately. Its champions and rollbacks stay in MLflow under "
            f"{self.former.deployment}-*, where they are neither used nor pruned. A retrain makes new ones "
            f"under {self.current.deployment}-*. To use the old ones again, change the name back."
        )


def note_name(journal: Journal, names: Names, now: Instant) -> None:
    """Record the name in use. It must be called before the first cycle is stored."""
    stored = journal.get(DOCUMENT)
    if not stored or stored["name"] != names.installation:
        former = _last_used(journal, names).installation
        journal.put(DOCUMENT, {"name": names.installation, "former": former, "since": now})


def recent_renaming(journal: Journal, names: Names, now: Instant) -> Renaming | None:
    """The change of name that this configuration makes, or that was made within the last week."""
    former, stored = _last_used(journal, names), journal.get(DOCUMENT)
    if former == names and stored and now - stored["since"] < REPORTED_FOR:
        former = Names(stored["former"])
    return None if former == names else Renaming(former, names)


def _last_used(journal: Journal, names: Names) -> Names:
    if stored := journal.get(DOCUMENT):
        return Names(stored["name"])
    # Release 0.1 had no name, and stored none.
    return Names() if journal.get("apply") or journal.get("shadow") else names
