"""The policies that a replay can run by name, and which of them it runs by default."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuplan.ingest.jobs import to_instants
from gpuplan.model.errors import InputError
from gpuplan.scheduler import baselines
from gpuplan.scheduler.cycle import cycle
from gpuplan.scheduler.state import Policy
from gpuplan.simulation import forecasters
from gpuplan.simulation.case import Case
from gpuplan.simulation.fidelity import has_real_waits
from gpuplan.simulation.forecasters import ReplayForecaster
from gpuplan.simulation.metrics import Trace
from gpuplan.simulation.priority_mode import PriorityMode
from gpuplan.simulation.replay import WithMilp, simulate

BASELINES = ("fifo", "first-fit")
GPUPLAN_POLICIES = ("fast", "full", "point", "perfect", "priority")


@dataclass(frozen=True, slots=True)
class NamedPolicy:
    """A policy that `--policy` can name, and its forecasts' source. A replay's page shows the description."""

    title: str
    policy: Callable[[Case], Policy]
    forecaster: Callable[[Case], ReplayForecaster]
    description: str = ""

    @property
    def is_gpuplan(self) -> bool:
        return any(self is POLICIES[name] for name in GPUPLAN_POLICIES)

    @property
    def foresees(self) -> bool:
        return self.forecaster is forecasters.Oracle

    @property
    def name_in_text(self) -> str:
        """Its title, as it is written within a sentence. That of a user's own policy stays as it is."""
        if self not in POLICIES.values():
            return self.title
        name, _, variant = self.title.partition(", ")
        return (name if name.isupper() else name.lower()) + (f" ({variant})" if variant else "")

    def replay(self, case: Case) -> Trace:
        return simulate(case, self.policy(case), self.forecaster(case))


def _best_night_window(case: Case) -> Policy:
    earlier = case.demand[to_instants(case.demand["time"]) <= case.start - case.settings.step_seconds]
    windows = {s.name: baselines.best_window(s, earlier, case.parameters) for s in case.settings.services}
    return baselines.night_window(windows)


POLICIES = {
    "fast": NamedPolicy(
        "gpuplan",
        lambda _: cycle,
        forecasters.LearnedForecasts,
        "gpuplan's scheduling cycle, with the heuristic alone.",
    ),
    "full": NamedPolicy(
        "gpuplan, with the MILP",
        lambda _: WithMilp(),
        forecasters.LearnedForecasts,
        "gpuplan as it runs live: the MILP is solved ahead of each step, starting from the heuristic's plan.",
    ),
    "point": NamedPolicy(
        "gpuplan, point forecasts",
        lambda _: cycle,
        forecasters.PointForecasts,
        "gpuplan, taking each median forecast as certain. It shows what ignoring uncertainty costs.",
    ),
    "perfect": NamedPolicy(
        "gpuplan, perfect knowledge",
        lambda _: cycle,
        forecasters.Oracle,
        "gpuplan, knowing every run time and all demand. It shows what uncertainty costs.",
    ),
    "priority": NamedPolicy(
        "gpuplan, priority only",
        lambda _: PriorityMode(),
        forecasters.LearnedForecasts,
        "gpuplan only puts the jobs in order, as with `control: priority`, and backfill starts them. Nothing "
        "is lent, stopped or grown.",
    ),
    "fifo": NamedPolicy(
        "FIFO",
        lambda _: baselines.fifo,
        lambda _: forecasters.NoForecasts(),
        "Jobs start strictly in order of submission, so a blocked job holds up every pool that it may use. "
        "Services keep their peaks.",
    ),
    "first-fit": NamedPolicy(
        "First fit",
        lambda _: baselines.first_fit,
        lambda _: forecasters.NoForecasts(),
        "Jobs start in order of submission, and one that does not fit is skipped. Services keep their peaks.",
    ),
    "backfill": NamedPolicy(
        "Backfill",
        lambda _: baselines.backfill,
        forecasters.LearnedRunTimes,
        "As in Slurm, each pool's first blocked job, by priority and then submission, books nodes. Others "
        "pass it if their time limits cannot delay it, and a job with no limit gets gpuplan's P90 forecast "
        "as one. Services keep their peaks.",
    ),
    "shortest-first": NamedPolicy(
        "Shortest first",
        lambda _: baselines.shortest_first,
        forecasters.LearnedRunTimes,
        "First fit, in order of the GPU time that gpuplan forecasts, divided by priority. Services keep "
        "their peaks.",
    ),
    "night-window": NamedPolicy(
        "Night window",
        _best_night_window,
        forecasters.LearnedRunTimes,
        "First fit. Services shrink for the same hours of every day, and lend to jobs whose P90 forecast "
        "ends in time. The hours are those that would have lent most while covering each hour's P95 demand.",
    ),
    "reactive": NamedPolicy(
        "Reactive autoscaling",
        lambda _: baselines.reactive,
        forecasters.PresentDemand,
        "First fit. Services hold their present demand at 70% utilization, and see it with no delay. They "
        "get GPUs back by killing the youngest jobs, even those that save no checkpoints, which gpuplan "
        "never does.",
    ),
    "reactive-shortest-first": NamedPolicy(
        "Reactive, shortest first",
        lambda _: baselines.reactive_shortest_first,
        forecasters.LearnedRunTimesAndPresentDemand,
        "Reactive autoscaling, with jobs in order of the GPU time that gpuplan forecasts to be left, divided "
        "by priority.",
    ),
    "least-attained-service": NamedPolicy(
        "Least attained service",
        lambda _: baselines.least_attained_service,
        forecasters.PresentDemand,
        "Jobs that have had the least GPU time for their priority go first, in three levels (under 32 "
        "GPU-hours, under 256, and more). They stop checkpointable jobs on later levels that have run for "
        "four hours. Services scale reactively, and lend only to checkpointable jobs.",
    ),
}


def choose(names: Sequence[str], is_slurm: bool = False, with_backfill: bool = False) -> list[str]:
    """The named policies, then the baselines. `all` is every one but `full`, which must be asked for.

    A Slurm site also sees `priority` by default, and that always comes with the backfill that it steers.
    """
    chosen: list[str] = []
    for name in names or (["fast", "priority"] if is_slurm else ["fast"]):
        if name != "all" and name not in POLICIES:
            raise InputError(f"--policy: there is no '{name}'. Choose from {', '.join(POLICIES)} or all.")
        chosen += [other for other in POLICIES if other != "full"] if name == "all" else [name]
    chosen += ["backfill"] if with_backfill or "priority" in chosen else []
    return list(dict.fromkeys([*chosen, *BASELINES]))


def policies_for(case: Case, names: Sequence[str] = ()) -> list[str]:
    """What a replay of the case runs. Under limits or chains, backfill may be nearest to the real waits."""
    return choose(
        names, "slurm" in case.settings.managers, bool(case.settings.replay) and has_real_waits(case)
    )
