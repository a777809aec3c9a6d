"""The policies that a replay can run, by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuplan.config.settings import Settings
from gpuplan.control.cycle import cycle, propose
from gpuplan.control.memory import Memory
from gpuplan.control.policy import Decision, Policy
from gpuplan.control.rivals.night_window import NightWindow, best_window
from gpuplan.control.rivals.reactive import reactive
from gpuplan.control.rivals.reserved import backfill, fifo, first_fit, shortest_first
from gpuplan.domain.errors import InputError
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.plan import proposal_of
from gpuplan.domain.snapshot import Snapshot
from gpuplan.history.jobs import to_instants
from gpuplan.replay.case import Case
from gpuplan.replay.foresight import Blind, Foresight, Learned, LearnedRunTimes
from gpuplan.replay.hindsight import Perfect, Point


@dataclass(frozen=True, slots=True)
class Contender:
    title: str
    policy: Callable[[Case], Policy]
    foresight: Callable[[Case], Foresight]


def _solve_each_step(
    settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory
) -> Decision:
    """The cycle as it runs live, with a full solve at the start of each step."""
    due = snapshot.waiting and memory.step_start != settings.step_start(snapshot.time)
    proposal = proposal_of(propose(settings, snapshot, forecasts, memory)) if due else None
    return cycle(settings, snapshot, forecasts, memory, proposal)


def _night_window(case: Case) -> Policy:
    earlier = case.demand[to_instants(case.demand["time"]) <= case.start - case.settings.step_seconds]
    return NightWindow({service.name: best_window(service, earlier) for service in case.settings.services})


CONTENDERS = {
    "fast": Contender("gpuplan", lambda _: cycle, Learned),
    "full": Contender("gpuplan, with the MILP", lambda _: _solve_each_step, Learned),
    "point": Contender("gpuplan, point forecasts", lambda _: cycle, Point),
    "perfect": Contender("gpuplan, perfect knowledge", lambda _: cycle, Perfect),
    "fifo": Contender("FIFO", lambda _: fifo, lambda _: Blind()),
    "first-fit": Contender("First fit", lambda _: first_fit, lambda _: Blind()),
    "backfill": Contender("Backfill", lambda _: backfill, LearnedRunTimes),
    "shortest-first": Contender("Shortest first", lambda _: shortest_first, LearnedRunTimes),
    "night-window": Contender("Night window", _night_window, LearnedRunTimes),
    "reactive": Contender("Reactive autoscaling", lambda _: reactive, Perfect),
}
BASELINES = ("fifo", "first-fit")


def choose(names: Sequence[str]) -> list[str]:
    """The named policies, then the baselines. `all` is every one but `full`, which takes hours."""
    chosen: list[str] = []
    for name in names or ["fast"]:
        if name != "all" and name not in CONTENDERS:
            raise InputError(f"--policy: there is no '{name}'. Choose from {', '.join(CONTENDERS)} or all.")
        chosen += [other for other in CONTENDERS if other != "full"] if name == "all" else [name]
    return list(dict.fromkeys([*chosen, *BASELINES]))
