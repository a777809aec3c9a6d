"""The overview's health tiles. What should have happened and has not is red, even if it never has."""

from typing import Literal, NamedTuple

from gpuplan.config.settings import Settings
from gpuplan.controller.status.dashboard import DashboardData
from gpuplan.controller.status.views import MODES, Accuracy, Status
from gpuplan.model.units import Instant
from gpuplan.model.wording import listed
from gpuplan.reports.formatting import ago, span

# A replan or a sample is overdue after this many of its intervals.
MISSED_ROUNDS = 2


class Tile(NamedTuple):
    """One of the boxes of the overview that say whether the plan can be trusted."""

    name: str
    value: str
    note: str
    tone: Literal["good", "bad", "plain"] = "plain"


def health_tiles(settings: Settings, status: Status, data: DashboardData | None) -> list[Tile]:
    """`data` is None while the database is down."""
    basic = [_mode(status), _planner(status), _watchdog(status)]
    if status.configuration_error:
        basic.insert(0, Tile("Configuration", "Broken", "The last good one is in force.", "bad"))
    if data is None:
        return basic
    if data.layout is None:
        return [*basic, _replan(settings, status)]
    accuracy = [_accuracy(measured, status.time) for measured in data.accuracy]
    unmeasured = Tile("Forecast accuracy", "Not measured", "Each replan checks it, after a first retrain.")
    planning = [_replan(settings, status), _gap(status), _freshness(settings, status, data)]
    return basic + planning + (accuracy or [unmeasured])


def _mode(status: Status) -> Tile:
    applied = [f"{queue.name} is {queue.handling}" for queue in status.queues if queue.mode == "apply"]
    note = f"Queue {listed(applied)}." if applied else MODES[status.mode]
    return Tile("Mode", status.mode.capitalize(), note)


def _planner(status: Status) -> Tile:
    heartbeat = status.planner
    if failing := status.failing:
        note = f"{failing.count:,} cycles in a row, the first {ago(failing.since, status.time)}."
        return Tile("Planner", "Failing", note, "bad")
    if heartbeat.last_beat is None:
        return Tile("Planner", "Not started", "It has never run.", "bad")
    note = f"Last heard {ago(heartbeat.last_beat, status.time)}."
    if heartbeat.alive:
        return Tile("Planner", "Running", note, "good")
    return Tile("Planner", "Silent", note, "bad")


def _watchdog(status: Status) -> Tile:
    heartbeat = status.watchdog
    if heartbeat.alive:
        return Tile("Watchdog", "Watching", f"Last heard {ago(heartbeat.last_beat, status.time)}.", "good")
    if not status.lacks_watchdog:
        return Tile("Watchdog", "Not needed", "gpuplan holds no real jobs.")
    return Tile("Watchdog", "Silent", "Nothing would release held jobs. Run `gpuplan watchdog`.", "bad")


def _replan(settings: Settings, status: Status) -> Tile:
    every = f"every {span(settings.replan_seconds)}"
    if status.solve is None:
        return Tile("Last replan", "None yet", f"No full solve has answered. One is due {every}.", "bad")
    when = ago(status.solve, status.time)
    if status.time - status.solve > MISSED_ROUNDS * settings.replan_seconds:
        return Tile("Last replan", when, f"Overdue: it should run {every}.", "bad")
    return Tile("Last replan", when, f"A full solve runs {every}.", "good")


def _gap(status: Status) -> Tile:
    if status.gap is None:
        return Tile("Solver gap", "Unknown", "No full solve has given a bound.")
    note = "From a bound that no plan can beat."
    return Tile("Solver gap", f"at most {status.gap:.1%}", note)


def _freshness(settings: Settings, status: Status, data: DashboardData) -> Tile:
    now, timeout = status.time, MISSED_ROUNDS * max(settings.step_seconds, settings.replan_seconds)
    seen = f"The cluster was seen {ago(status.cycle, now)}."
    if status.cycle is None or now - status.cycle > timeout:
        return Tile("Data", "Stale", seen, "bad")
    for service in status.services:
        newest = data.last_demand.get(service.name)
        if newest is None:
            return Tile("Data", "Stale", f"{service.name} has no demand samples.", "bad")
        if not service.demand_known or now - newest > timeout:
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
