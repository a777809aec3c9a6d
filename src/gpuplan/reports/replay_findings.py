"""What a replay shows, as sentences and tables of text for both the terminal and the page."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpuplan.ingest.jobs import to_instants
from gpuplan.reports.formatting import TextTable, hours
from gpuplan.simulation.case import Case
from gpuplan.simulation.metrics import ReplayMetrics, Waits, size_bands

GOOD_ENOUGH_MEAN_HOURS = 0.25
GOOD_ENOUGH_P99_HOURS = 2.0
MATERIAL_SHARE = 0.05

MOST_GROUPS_SHOWN = 12


@dataclass(frozen=True, slots=True)
class Crowding:
    """How crowded the cluster is, and so whether planning can help.

    `offered_load` is the work submitted, over what the GPUs outside the services' peaks could do.
    """

    offered_load: float | None
    fifo_is_good_enough: bool
    left_to_lending: float


def contention(case: Case, fifo: ReplayMetrics) -> Crowding:
    """FIFO is good enough if its mean wait is at most 15 minutes, and its 99th percentile at most 2 hours.

    It is not if 5% or more of the GPU-hours submitted were left out because only lending could run them.
    """
    settings, jobs = case.settings, case.judged
    gpus = sum(node.gpus for node in settings.cluster_nodes()) - sum(s.max_gpus for s in settings.services)
    offered = jobs["gpus"] @ jobs["run_seconds"].clip(upper=case.end - to_instants(jobs["submitted"]))
    waits_are_short = (
        fifo.mean_wait_hours <= GOOD_ENOUGH_MEAN_HOURS and fifo.p99_wait_hours <= GOOD_ENOUGH_P99_HOURS
    )
    return Crowding(
        float(offered) / gpus / (case.end - case.start) if gpus > 0 else None,
        waits_are_short and case.left_to_lending < MATERIAL_SHARE,
        case.left_to_lending,
    )


def describe_contention(found: Crowding, fifo: ReplayMetrics, has_rules: bool) -> str:
    """Under limits or chains, long waits are no proof that the cluster is crowded."""
    open_to_jobs = "the GPU time that no service reserves" if fifo.services else "the cluster's GPU time"
    load = (
        "The services' peaks reserve every GPU"
        if found.offered_load is None
        else f"Jobs ask for {found.offered_load:.0%} of {open_to_jobs}"
    )
    if found.left_to_lending >= MATERIAL_SHARE:
        verdict = (
            f"That leaves out {found.left_to_lending:.0%} of the GPU-hours submitted: jobs with no room "
            "beside the services' peaks, which only lending could run. No policy's figures include them."
        )
    elif found.fifo_is_good_enough:
        verdict = "FIFO is good enough here: planning has little to gain, unless the cluster shrinks."
    elif has_rules:
        verdict = "That includes any time behind the configured limits and chains, even beside idle GPUs."
    else:
        what = "order and lending matter" if fifo.services else "the order of jobs matters"
        verdict = f"The cluster is contended, so {what}."
    return f"{load}, and under FIFO jobs wait {hours(fifo.mean_wait_hours)} on average. {verdict}"


def describe_priority_mode(ranked: ReplayMetrics, backfill: ReplayMetrics) -> str:
    return (
        "If gpuplan only sets priorities, and Slurm's backfill starts the jobs, the mean wait goes from "
        f"{hours(backfill.mean_wait_hours)} to {hours(ranked.mean_wait_hours)}, the GPU-weighted wait from "
        f"{hours(backfill.gpu_weighted_wait_hours)} to {hours(ranked.gpu_weighted_wait_hours)}, and the "
        f"longest from {hours(backfill.max_wait_hours)} to {hours(ranked.max_wait_hours)}."
    )


def headline(policies: Mapping[str, ReplayMetrics]) -> TextTable:
    """The main figures of each policy. A cluster with no service has no column for unmet demand."""
    columns: dict[str, Callable[[ReplayMetrics], str]] = {
        "Unmet demand": lambda f: f"{f.unmet_demand:.2%}",
        "Mean wait": lambda f: hours(f.mean_wait_hours),
        "P99 wait": lambda f: hours(f.p99_wait_hours),
        "Longest wait": lambda f: hours(f.max_wait_hours),
        "GPUs busy": lambda f: f"{f.utilization:.1%}",
        "Job GPU-h": lambda f: f"{f.batch_gpu_hours:,.0f}",
    }
    if not any(f.services for f in policies.values()):
        del columns["Unmet demand"]
    rows = [(title, *(cell(f) for cell in columns.values())) for title, f in policies.items()]
    return TextTable("Policies", ("Policy", *columns), rows)


def details(policies: Mapping[str, ReplayMetrics]) -> list[TextTable]:
    """The tables behind the headline, less those that would have one group or none."""
    first = next(iter(policies.values()))
    groupings: dict[str, Callable[[ReplayMetrics], Mapping[str, Waits]]] = {
        "job size, in GPUs": waits_by_size,
        "team": lambda f: f.waits_by_team,
        "priority": lambda f: f.waits_by_priority,
    }
    return [
        *(_service(policies, name) for name in first.services),
        *(_waits(policies, name, groups) for name, groups in groupings.items() if len(groups(first)) > 1),
        _work(policies),
        _stops(policies),
    ]


def _service(policies: Mapping[str, ReplayMetrics], name: str) -> TextTable:
    header = ("Policy", "Unmet demand", "Worst 5 minutes", "Longest shortfall", "Warm-up GPU-h")
    services = {title: figures.services[name] for title, figures in policies.items()}
    rows = [
        (
            title,
            f"{service.unmet_demand:.2%}",
            f"{service.worst_five_minutes:.0%}",
            f"{service.longest_shortfall_minutes:.0f} min",
            f"{service.warmup_gpu_hours:,.0f}",
        )
        for title, service in services.items()
    ]
    note = "Worst 5 minutes: the GPUs missing then, as a share of the service's peak."
    return TextTable(f"Service {name}", header, rows, note)


def waits_by_size(figures: ReplayMetrics) -> dict[str, Waits]:
    """The waits in each band of sizes. With bands, a table has room for the few large jobs."""
    bands = {}
    for name, sizes in size_bands(map(int, figures.waits_by_gpus)).items():
        waits = [figures.waits_by_gpus[str(size)] for size in sizes]
        jobs = sum(w.jobs for w in waits)
        mean = sum(w.jobs * w.mean_hours for w in waits) / jobs
        bands[name] = Waits(jobs, mean, max(w.max_hours for w in waits))
    return bands


def _waits(
    policies: Mapping[str, ReplayMetrics], name: str, groups: Callable[[ReplayMetrics], Mapping[str, Waits]]
) -> TextTable:
    every = groups(next(iter(policies.values())))
    largest = sorted(every, key=lambda group: -every[group].jobs)[:MOST_GROUPS_SHOWN]
    shown = [group for group in every if group in largest]
    rows = [
        (title, *(hours(groups(f)[group].mean_hours) for group in shown)) for title, f in policies.items()
    ]
    is_cut = len(shown) < len(every)
    note = f"The {len(shown)} with most jobs; summary.json has all {len(every)}." if is_cut else ""
    return TextTable(f"Mean wait by {name}", ("Policy", *(group or "(none)" for group in shown)), rows, note)


def _work(policies: Mapping[str, ReplayMetrics]) -> TextTable:
    header = ("Policy", "GPU-h × priority", "GPU-weighted wait", "Not started", "Promises kept")
    rows = [
        (
            title,
            f"{f.priority_weighted_gpu_hours:,.0f}",
            hours(f.gpu_weighted_wait_hours),
            f"{f.never_started:,}",
            "-" if f.promises_kept is None else f"{f.promises_kept:.0%}",
        )
        for title, f in policies.items()
    ]
    note = "Promises kept: jobs that started within the first range they were given."
    return TextTable("Work", header, rows, note)


def _stops(policies: Mapping[str, ReplayMetrics]) -> TextTable:
    header = ("Policy", "Stops", "Most of one job", "Lost GPU-h", "Share of job GPU-h")
    rows = [
        (
            title,
            f"{f.stops:,}",
            f"{f.most_stops_of_a_job:,}",
            f"{f.lost_gpu_hours:,.0f}",
            f"{f.lost_gpu_hours / f.batch_gpu_hours:.1%}" if f.batch_gpu_hours else "-",
        )
        for title, f in policies.items()
    ]
    note = "Stops: attempts that the policy or a node's failure cut short."
    return TextTable("Stops and work lost", header, rows, note)
