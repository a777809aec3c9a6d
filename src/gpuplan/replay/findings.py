"""What a replay shows, in plain words: whether planning can help here, and how far to trust the figures."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpuplan.domain.units import HOUR
from gpuplan.history.jobs import to_instants
from gpuplan.replay.case import Case
from gpuplan.reporting.comparison import hours
from gpuplan.reporting.figures import Figures

GOOD_ENOUGH_MEAN_HOURS = 0.25
GOOD_ENOUGH_P99_HOURS = 2.0
MATERIAL_SHARE = 0.05


@dataclass(frozen=True, slots=True)
class Contention:
    """`offered_load` is the work submitted, over what the GPUs outside the services' peaks could do."""

    offered_load: float | None
    fifo_is_good_enough: bool
    left_to_lending: float


@dataclass(frozen=True, slots=True)
class Fidelity:
    """The mean wait that really happened, and how far the nearer simulated baseline is from it."""

    real_mean_wait_hours: float
    baseline: str
    error_hours: float


def contention(case: Case, fifo: Figures) -> Contention:
    settings, jobs = case.settings, case.judged
    gpus = sum(node.gpus for node in settings.cluster_nodes()) - sum(s.max_gpus for s in settings.services)
    offered = jobs["gpus"] @ jobs["run_seconds"].clip(upper=case.end - to_instants(jobs["submitted"]))
    waits_are_short = (
        fifo.mean_wait_hours <= GOOD_ENOUGH_MEAN_HOURS and fifo.p99_wait_hours <= GOOD_ENOUGH_P99_HOURS
    )
    return Contention(
        float(offered) / gpus / (case.end - case.start) if gpus > 0 else None,
        waits_are_short and case.left_to_lending < MATERIAL_SHARE,
        case.left_to_lending,
    )


def fidelity(case: Case, baselines: Mapping[str, Figures]) -> Fidelity | None:
    """None unless nearly every job has its real start, or if nodes fail that really did not."""
    started = to_instants(case.judged["started"])
    if case.outages or started.notna().mean() < 0.9:
        return None
    real = float((started.clip(upper=case.end) - to_instants(case.judged["submitted"])).mean()) / HOUR
    error, baseline = min((abs(f.mean_wait_hours - real), name) for name, f in baselines.items())
    return Fidelity(real, baseline, error)


def describe_contention(found: Contention, fifo: Figures) -> str:
    load = (
        "The services' peaks reserve every GPU"
        if found.offered_load is None
        else f"Jobs ask for {found.offered_load:.0%} of the GPU time that no service reserves"
    )
    if found.left_to_lending >= MATERIAL_SHARE:
        verdict = (
            f"That leaves out {found.left_to_lending:.0%} of the GPU-hours submitted: jobs with no room "
            "beside the services' peaks, which only lending could run. No policy's figures include them."
        )
    elif found.fifo_is_good_enough:
        verdict = "FIFO is good enough here: planning has little to gain, unless the cluster shrinks."
    else:
        verdict = "The cluster is contended, so order and lending matter."
    return f"{load}, and under FIFO jobs wait {hours(fifo.mean_wait_hours)} on average. {verdict}"


def describe_fidelity(found: Fidelity, baseline_title: str, gain_hours: float | None) -> str:
    text = (
        f"Jobs really waited {hours(found.real_mean_wait_hours)} on average. The nearer simulated baseline, "
        f"{baseline_title}, is {hours(found.error_hours)} from that."
    )
    if gain_hours is not None and 0 < gain_hours < found.error_hours:
        text += f" The gain over it, {hours(gain_hours)}, is smaller than this error: do not rely on it."
    return text
