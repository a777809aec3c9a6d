"""Policies side by side, as tables of text that the terminal and the report both show."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from gpuplan.reporting.figures import Figures, Waits

MOST_GROUPS_SHOWN = 12


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def headline(policies: Mapping[str, Figures]) -> Table:
    header = ("Policy", "Unmet demand", "Mean wait", "P99 wait", "Longest wait", "GPUs busy", "Job GPU-h")
    rows = [
        (
            title,
            f"{f.unmet_demand:.2%}" if f.services else "-",
            hours(f.mean_wait_hours),
            hours(f.p99_wait_hours),
            hours(f.max_wait_hours),
            f"{f.utilization:.1%}",
            f"{f.batch_gpu_hours:,.0f}",
        )
        for title, f in policies.items()
    ]
    return Table("Policies", header, rows)


def details(policies: Mapping[str, Figures]) -> list[Table]:
    """The tables behind the headline, less those that would have one group or none."""
    first = next(iter(policies.values()))
    groupings: dict[str, Callable[[Figures], Mapping[str, Waits]]] = {
        "job size, in GPUs": _size_bands,
        "team": lambda f: f.waits_by_team,
        "priority": lambda f: f.waits_by_priority,
    }
    return [
        *(_service(policies, name) for name in first.services),
        *(_waits(policies, name, groups) for name, groups in groupings.items() if len(groups(first)) > 1),
        _work(policies),
    ]


def hours(value: float) -> str:
    return f"{value:.2f} h" if value < 1 else f"{value:.1f} h"


def _service(policies: Mapping[str, Figures], name: str) -> Table:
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
    return Table(f"Service {name}", header, rows, note)


def _size_bands(figures: Figures) -> dict[str, Waits]:
    """Sizes up to each power of two share a band, so that the few large jobs are never crowded out."""
    bands = {}
    for _, band in groupby(figures.waits_by_gpus, lambda size: (int(size) - 1).bit_length()):
        sizes = list(band)
        waits = [figures.waits_by_gpus[size] for size in sizes]
        jobs = sum(w.jobs for w in waits)
        mean = sum(w.jobs * w.mean_hours for w in waits) / jobs
        name = sizes[0] if len(sizes) == 1 else f"{sizes[0]}-{sizes[-1]}"
        bands[name] = Waits(jobs, mean, max(w.max_hours for w in waits))
    return bands


def _waits(
    policies: Mapping[str, Figures], name: str, groups: Callable[[Figures], Mapping[str, Waits]]
) -> Table:
    every = groups(next(iter(policies.values())))
    largest = sorted(every, key=lambda group: -every[group].jobs)[:MOST_GROUPS_SHOWN]
    shown = [group for group in every if group in largest]
    rows = [
        (title, *(hours(groups(f)[group].mean_hours) for group in shown)) for title, f in policies.items()
    ]
    note = (
        f"The {len(shown)} with most jobs; summary.json has all {len(every)}." if shown != list(every) else ""
    )
    return Table(f"Mean wait by {name}", ("Policy", *(group or "(none)" for group in shown)), rows, note)


def _work(policies: Mapping[str, Figures]) -> Table:
    header = ("Policy", "GPU-h × priority", "Lost GPU-h", "GPU-weighted wait", "Not started", "Promises kept")
    rows = [
        (
            title,
            f"{f.priority_weighted_gpu_hours:,.0f}",
            f"{f.lost_gpu_hours:,.0f}",
            hours(f.gpu_weighted_wait_hours),
            f"{f.never_started:,}",
            "-" if f.promises_kept is None else f"{f.promises_kept:.0%}",
        )
        for title, f in policies.items()
    ]
    return Table(
        "Work", header, rows, "Promises kept: jobs that started within the first range they were given."
    )
