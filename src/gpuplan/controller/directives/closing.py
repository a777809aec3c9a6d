"""Closing drained nodes in their cluster manager, and opening them again."""

from dataclasses import asdict
from typing import Any

from gpuplan.config.settings import Settings
from gpuplan.controller.directives.effects import drain_windows
from gpuplan.installation import Installation
from gpuplan.integrations.interface import Closable
from gpuplan.model.cluster import Maintenance
from gpuplan.model.directives import Directives
from gpuplan.model.gpu_units import machine_of
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import MINUTE, Instant
from gpuplan.storage.journal import Journal

TOLD = "closed nodes"


def closures(settings: Settings, given: Directives, now: Instant) -> list[Maintenance]:
    """The windows in which the cluster managers are to keep nodes closed."""
    return [window for window, drain in drain_windows(settings, given, now) if drain.close]


def told(journal: Journal) -> list[dict[str, Any]]:
    """The windows that the managers were last told of, and whether each had begun by then."""
    return list(journal.get(TOLD) or ())


def withdrawn_closures(journal: Journal, wanted: list[Maintenance]) -> list[Maintenance]:
    """The windows that the managers were told of, and that are now over or undone."""
    known = (Maintenance(**each["window"]) for each in told(journal))
    return [window for window in known if all(window.name != kept.name for kept in wanted)]


def is_due(installation: Installation, given: Directives, snapshot: Snapshot) -> bool:
    """Whether a closing drain has changed, begun or ended since the managers heard, or its nodes are open."""
    wanted = closures(installation.settings, given, snapshot.time)
    is_news = _record(wanted, snapshot.time) != told(installation.journal)
    return is_news or any(_is_open(window, snapshot) for window in wanted)


def _is_open(window: Maintenance, snapshot: Snapshot) -> bool:
    """Whether someone has lifted its cordon or deleted its reservation, with a minute of it still to go."""
    is_reserved = any(other.name == window.name for other in snapshot.maintenance)
    if is_reserved or not window.start <= snapshot.time < window.end - MINUTE:
        return False
    return any(node.state == "up" and machine_of(node.name) in window.nodes for node in snapshot.nodes)


def tell_managers(installation: Installation, given: Directives, now: Instant) -> None:
    """Close and open nodes as the drains now want. After a `GpuplanError`, it is still due."""
    journal, wanted = installation.journal, closures(installation.settings, given, now)
    withdrawn = withdrawn_closures(journal, wanted)
    # Intent first: a window that was only partly carried out must still be opened later.
    journal.put(TOLD, [{**each, "has_begun": None} for each in _record([*wanted, *withdrawn], now)])
    if isinstance(installation.cluster, Closable):
        installation.cluster.close_nodes(wanted, withdrawn, now)
    journal.put(TOLD, _record(wanted, now))


def _record(windows: list[Maintenance], now: Instant) -> list[dict[str, Any]]:
    return [{"window": asdict(w) | {"nodes": list(w.nodes)}, "has_begun": w.start <= now} for w in windows]
