"""The row of tiles that says whether the plan can be trusted."""

from typing import Literal, NamedTuple

from gpuplan.config.settings import Settings
from gpuplan.domain.units import Instant
from gpuplan.reporting.status import Accuracy, Status
from gpuplan.reporting.status_text import MODES
from gpuplan.reporting.status_words import ago, span
from gpuplan.runtime.status.board import Board

MISSED_ROUNDS = 2


class Tile(NamedTuple):
    name: str
    value: str
    note: str
    tone: Literal["good", "bad", "plain"] = "plain"


def tiles(settings: Settings, status: Status, board: Board | None) -> list[Tile]:
    """There is no board while the database is down."""
    vitals = [Tile("Mode", status.mode.capitalize(), MODES[status.mode]), _planner(status), _watchdog(status)]
    if board is None or board.layout is None:
        return vitals
    accuracy = [_accuracy(measured, status.time) for measured in board.accuracy]
    unmeasured = Tile("Forecast accuracy", "Not measured", "Each replan checks it, after a first retrain.")
    return [*vitals, _replan(settings, status), _gap(status), _data(settings, status, board)] + (
        accuracy or [unmeasured]
    )


def _planner(status: Status) -> Tile:
    pulse = status.planner
    if pulse.last_beat is None:
        return Tile("Planner", "Not started", "It has never run.")
    note = f"Last heard {ago(pulse.last_beat, status.time)}."
    return Tile("Planner", "Running", note, "good") if pulse.alive else Tile("Planner", "Silent", note, "bad")


def _watchdog(status: Status) -> Tile:
    pulse = status.watchdog
    if pulse.alive:
        return Tile("Watchdog", "Watching", f"Last heard {ago(pulse.last_beat, status.time)}.", "good")
    if status.synthetic or status.mode not in ("apply", "paused"):
        return Tile("Watchdog", "Not needed", "gpuplan holds no real jobs.")
    return Tile("Watchdog", "Silent", "Nothing would release held jobs. Run `gpuplan watchdog`.", "bad")


def _replan(settings: Settings, status: Status) -> Tile:
    every = f"every {span(settings.replan_seconds)}"
    if status.solve is None:
        return Tile("Last replan", "None yet", f"A full solve is due {every}.")
    when = ago(status.solve, status.time)
    if status.time - status.solve > MISSED_ROUNDS * settings.replan_seconds:
        return Tile("Last replan", when, f"Overdue: it should run {every}.", "bad")
    return Tile("Last replan", when, f"A full solve runs {every}.", "good")


def _gap(status: Status) -> Tile:
    if status.gap is None:
        return Tile("Solver gap", "Unknown", "No full solve has given a bound.")
    return Tile(
        "Solver gap", f"at most {status.gap:.1%}", "From a bound that no plan can beat. It may be loose."
    )


def _data(settings: Settings, status: Status, board: Board) -> Tile:
    now, patience = status.time, MISSED_ROUNDS * max(settings.step_seconds, settings.replan_seconds)
    seen = f"The cluster was seen {ago(status.cycle, now)}."
    if status.cycle is None or now - status.cycle > patience:
        return Tile("Data", "Stale", seen, "bad")
    for service in status.services:
        newest = board.last_demand.get(service.name)
        if newest is None:
            return Tile("Data", "Stale", f"{service.name} has no demand samples.", "bad")
        if not service.demand_known or now - newest > patience:
            return Tile("Data", "Stale", f"{service.name}'s demand was seen {ago(newest, now)}.", "bad")
    return Tile("Data", "Fresh", seen, "good")


def _accuracy(measured: Accuracy, now: Instant) -> Tile:
    name, checked = f"{measured.forecaster.capitalize()} forecasts", f"Checked {ago(measured.time, now)}."
    if measured.miss is None or measured.p90_coverage is None:
        return Tile(name, "Too early to tell", f"No outcomes since their trial. {checked}")
    trial = f" (trial: {measured.trial_miss})" if measured.trial_miss else ""
    note = f"Typical miss: {measured.miss}{trial}. {measured.p90_coverage:.0%} within P90. {checked}"
    if measured.drifted is None:
        return Tile(name, "Too early to tell", note)
    return Tile(name, "Drifted", note, "bad") if measured.drifted else Tile(name, "No drift", note, "good")
