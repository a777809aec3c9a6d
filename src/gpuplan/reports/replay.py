"""The report of a replay: run each policy on one case, and write the page, the summary and the CSVs."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gpuplan.model.errors import InputError
from gpuplan.model.services import Holding
from gpuplan.model.units import Floats, Instant, iso
from gpuplan.reports import replay_findings
from gpuplan.reports.pages import DOWN, HEADROOM, JOBS, SERVING, UNMET, styled, write_csv, write_page
from gpuplan.simulation.case import Case
from gpuplan.simulation.forecasters import LearnedRunTimesAndPresentDemand, NoForecasts
from gpuplan.simulation.metrics import ReplayMetrics, Trace, replay_metrics
from gpuplan.simulation.replay import BASELINES, POLICIES, choose, simulate

SUMMARY_VERSION = 1
FILES = ("allocations.csv", "forecasts.csv", "summary.json", "report.html")

MOST_POINTS = 2000


@dataclass(frozen=True, slots=True)
class ReplayComparison:
    """What a replay found, in sentences, and the figures of each policy by the policy's title."""

    findings: Sequence[str]
    figures: Mapping[str, ReplayMetrics]


def run_replay(
    case: Case,
    out: Path,
    policies: Sequence[str] = (),
    on_progress: Callable[[str, float], None] = lambda _title, _share: None,
) -> ReplayComparison:
    """Replay the case under each policy, and write `FILES` to `out`.

    The allocations and forecasts written are those of the first policy.
    """
    names = choose(policies, is_slurm="slurm" in case.settings.managers)
    case.require_jobs()
    make_folder(out, FILES)
    traces = {name: _replay(case, name, name == names[0], on_progress) for name in names}
    metrics = {name: replay_metrics(trace) for name, trace in traces.items()}
    contended = replay_findings.contention(case, metrics["fifo"])
    findings = [replay_findings.describe_contention(contended, metrics["fifo"])]
    if closeness := replay_findings.fidelity(case, {name: metrics[name] for name in BASELINES}):
        gain = metrics[closeness.baseline].mean_wait_hours - metrics[names[0]].mean_wait_hours
        title = POLICIES[closeness.baseline].title
        findings.append(replay_findings.describe_fidelity(closeness, title, gain))
    if "priority" in metrics:
        findings.append(replay_findings.describe_priority_mode(metrics["priority"], metrics["backfill"]))
    findings += case.notes
    summary = {
        "version": SUMMARY_VERSION,
        "start": iso(case.start),
        "end": iso(case.end),
        "policy": names[0],
        "findings": findings,
        "contention": asdict(contended),
        "fidelity": closeness and asdict(closeness),
        "policies": {name: asdict(found) for name, found in metrics.items()},
    }
    titled = {POLICIES[name].title: found for name, found in metrics.items()}
    allocations, forecasts, summary_file, report = (out / name for name in FILES)
    with _writing(out):
        write_allocations(traces[names[0]], allocations)
        write_forecasts(traces[names[0]], forecasts)
        summary_file.write_text(json.dumps(summary, indent=2), encoding="utf-8")
        _write_replay_page(dict(zip(titled, traces.values(), strict=True)), titled, findings, report)
    return ReplayComparison(findings, titled)


def make_folder(out: Path, files: Sequence[str] = ()) -> None:
    """Create `out` and check that `files` can be written, so that a bad path does not waste the work."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: {out} cannot be a folder ({error.strerror}). Name another.") from None
    with _writing(out):
        TemporaryFile(dir=out).close()
        for name in files:
            if (out / name).exists():
                (out / name).open("a").close()


def write_allocations(trace: Trace, path: Path) -> None:
    stretches = [
        (attempt.job.id, node, gpus, attempt.started, attempt.ended or trace.end)
        for attempt in trace.attempts
        for node, gpus in attempt.nodes.items()
    ]
    for service, holdings in trace.holdings.items():
        stretches += [(service, *stretch) for stretch in _constant_stretches(holdings, trace.end)]
    stretches.sort(key=lambda stretch: stretch[3])
    rows = ((name, node, gpus, iso(start), iso(end)) for name, node, gpus, start, end in stretches)
    write_csv(path, ("workload", "node", "gpus", "start", "end"), rows)


def write_forecasts(trace: Trace, path: Path) -> None:
    rows = ((job_id, round(p50, 1), round(p90, 1)) for job_id, (p50, p90) in trace.forecasts.items())
    write_csv(path, ("id", "p50_seconds", "p90_seconds"), rows)


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = error.filename if error.filename and Path(error.filename).exists() else out
        raise InputError(
            f"--out: {path} cannot be written ({error.strerror or error}). Fix that, or name another folder."
        ) from None


def _replay(case: Case, name: str, needs_forecasts: bool, on_progress: Callable[[str, float], None]) -> Trace:
    entry = POLICIES[name]
    forecaster = entry.forecaster(case)
    if needs_forecasts and isinstance(forecaster, NoForecasts):
        forecaster = LearnedRunTimesAndPresentDemand(case)
    return simulate(case, entry.policy(case), forecaster, partial(on_progress, entry.title))


def _write_replay_page(
    traces: Mapping[str, Trace], figures: Mapping[str, ReplayMetrics], findings: Sequence[str], path: Path
) -> None:
    """Both mappings are by the policy's title, and the first is the one that the page is about."""
    title, trace = next(iter(traces.items()))
    charts = {f"GPUs in use under {title}": _usage_chart(trace), "The queue": _queue_chart(traces)}
    write_page(
        "replay.html",
        path,
        charts,
        trace=trace,
        period=f"{iso(trace.start)} to {iso(trace.end)}",
        findings=findings,
        headline=replay_findings.headline(figures),
        details=replay_findings.details(figures),
    )


def _constant_stretches(
    holdings: Sequence[Holding], end: Instant
) -> Iterator[tuple[str, int, Instant, Instant]]:
    current: dict[str, tuple[int, Instant]] = {}
    for holding in (*holdings, Holding(end, {})):
        for node, (gpus, since) in list(current.items()):
            if holding.nodes.get(node) != gpus:
                yield node, gpus, since, holding.since
                del current[node]
        for node, gpus in holding.nodes.items():
            current.setdefault(node, (gpus, holding.since))


def _usage_chart(trace: Trace) -> Any:
    times = _times(trace)
    jobs = _total(times, [(a.started, a.ended or trace.end, a.gpus) for a in trace.attempts])
    served, spare, unmet = np.zeros((3, len(times)))
    for service in trace.settings.services:
        covered = trace.coverage(service)
        at = np.searchsorted(covered.edges, times, side="right") - 1
        met = (covered.wanted - covered.unmet)[at]
        served, spare, unmet = served + met, spare + covered.held[at] - met, unmet + covered.unmet[at]
    layers = [("Jobs", jobs, JOBS)]
    if trace.outages:
        layers.insert(0, ("Down", _gpus_down(trace, times), DOWN))
    if trace.settings.services:
        layers += [
            ("Serving", served, SERVING),
            ("Held, not needed", spare, HEADROOM),
            ("Unmet", unmet, UNMET),
        ]
    figure = go.Figure()
    for name, gpus, colour in layers:
        look = {"fillcolor": colour, "line": {"width": 0, "color": colour}}
        figure.add_scatter(x=_dates(times), y=gpus, name=name, stackgroup="gpus", **look)
    figure.add_hline(trace.gpus, line={"dash": "dot", "width": 1}, annotation_text=f"{trace.gpus} GPUs")
    return styled(figure, "GPUs")


def _queue_chart(traces: Mapping[str, Trace]) -> Any:
    figure = go.Figure()
    for title, trace in traces.items():
        starts = {a.job.id: a.started for a in trace.attempts if a.outcome != "preempted"}
        times, judged = _times(trace), {job.id for job in trace.jobs}
        spans = [(job.submitted, starts.get(job.id, trace.end), 1) for job in trace.jobs]
        stopped = (a for a in trace.attempts if a.outcome == "preempted" and a.job.id in judged)
        waiting = _total(times, [*spans, *((a.started, a.ended or trace.end, -1) for a in stopped)])
        figure.add_scatter(x=_dates(times), y=waiting, name=title, line={"width": 1.5})
    return styled(figure, "Jobs waiting")


def _gpus_down(trace: Trace, times: Floats) -> Floats:
    down = np.zeros(len(times))
    for node in trace.settings.cluster_nodes():
        if spans := [(o.start, o.end, 1) for o in trace.outages if o.node == node.name]:
            down += node.gpus * (_total(times, spans) > 0)
    return down


def _times(trace: Trace) -> Floats:
    spacing = max(trace.settings.step_seconds / 2, (trace.end - trace.start) / MOST_POINTS)
    return np.arange(trace.start, trace.end, spacing)


def _dates(times: Floats) -> Any:
    return pd.to_datetime(times.round(), unit="s")


def _total(times: Floats, spans: Sequence[tuple[Instant, Instant, int]]) -> Floats:
    """The sum, at each time, of the amounts whose span covers it."""
    begins, ends, amounts = np.array(spans).reshape(-1, 3).T
    change = np.zeros(len(times) + 1)
    np.add.at(change, np.searchsorted(times, begins), amounts)
    np.add.at(change, np.searchsorted(times, ends), -amounts)
    return np.cumsum(change)[:-1]
