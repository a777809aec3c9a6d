"""The report of a replay: run each policy on one case, and write the page, the summary and the CSVs."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from gpuplan.model.services import Holding
from gpuplan.model.units import Instant, iso
from gpuplan.reports import replay_findings
from gpuplan.reports.formatting import TextTable
from gpuplan.reports.pages import (
    make_folder,
    write_csv,
    write_page,
    writing_to,
)
from gpuplan.reports.replay_charts import queue_chart, usage_chart
from gpuplan.reports.replay_conclusion import Conclusion, Entrant, conclude
from gpuplan.reports.replay_fidelity import (
    DIFFERENCES_FILE,
    comparison_tables,
    describe_differences,
    describe_fidelity,
    summarize_differences,
    write_differences,
)
from gpuplan.reports.replay_suggestion import (
    SUGGESTION_FILES,
    ShownSuggestion,
    show_suggestion,
    summarize_suggestion,
)
from gpuplan.simulation.case import Case
from gpuplan.simulation.differences import Differences, differences
from gpuplan.simulation.fidelity import fidelity
from gpuplan.simulation.forecasters import LearnedRunTimesAndPresentDemand, NoForecasts
from gpuplan.simulation.metrics import ReplayMetrics, Trace, replay_metrics
from gpuplan.simulation.policies import POLICIES, policies_for
from gpuplan.simulation.replay import simulate
from gpuplan.simulation.suggestion import suggest

SUMMARY_VERSION = 1
FILES = ("allocations.csv", "forecasts.csv", "summary.json", "report.html")
# Written only if there is something to put in them.
OCCASIONAL_FILES = (DIFFERENCES_FILE, *SUGGESTION_FILES)


@dataclass(frozen=True, slots=True)
class ReplayComparison:
    """What a replay found, in sentences, and the figures of each policy by the policy's title.

    `real_waits` are the tables that set the simulated waits beside the real ones, if those are known.
    `trace` is that of the first policy.
    """

    conclusion: Conclusion
    findings: Sequence[str]
    figures: Mapping[str, ReplayMetrics]
    real_waits: Sequence[TextTable]
    suggestion: ShownSuggestion | None
    trace: Trace


def run_replay(
    case: Case,
    out: Path,
    policies: Sequence[str] = (),
    on_progress: Callable[[str, float], None] = lambda _title, _share: None,
) -> ReplayComparison:
    """Replay the case under each policy, and write the results to `out`.

    `report.html` is a self-contained page. `summary.json` has the `conclusion`, the `findings`, the
    `contention`, the comparison with the real waits (`fidelity`), any `suggestion` of limits, and the figures
    of all the `policies`. The allocations and forecasts are those of the first policy.
    """
    names = policies_for(case, policies)
    case.require_jobs()
    make_folder(out, (*FILES, *OCCASIONAL_FILES))
    traces = {name: _replay(case, name, name == names[0], on_progress) for name in names}
    metrics = {name: replay_metrics(trace) for name, trace in traces.items()}
    contended = replay_findings.contention(case, metrics["fifo"])
    closeness, suggestion = fidelity(case, traces), suggest(case, traces)
    apart = differences(case, traces[closeness.baseline]) if closeness else None
    shown = show_suggestion(case, suggestion) if suggestion else None
    findings = [replay_findings.describe_contention(contended, metrics["fifo"], bool(case.settings.replay))]
    real_waits = []
    if closeness and apart:
        said = (
            describe_fidelity(closeness),
            describe_differences(apart),
            shown.finding if shown else None,
        )
        findings += filter(None, said)
        real_waits = comparison_tables(apart, closeness.baseline)
    if "priority" in metrics:
        findings.append(replay_findings.describe_priority_mode(metrics["priority"], metrics["backfill"]))
    found = ReplayComparison(
        conclude(
            case, [Entrant(name, POLICIES[name], metrics[name]) for name in names], closeness, bool(shown)
        ),
        [*findings, *case.notes],
        {POLICIES[name].title: metrics[name] for name in names},
        real_waits,
        shown,
        traces[names[0]],
    )
    summary = {
        "version": SUMMARY_VERSION,
        "conclusion": asdict(found.conclusion),
        "synthetic": case.synthetic,
        "start": iso(case.start),
        "end": iso(case.end),
        "policy": names[0],
        "findings": found.findings,
        "contention": asdict(contended),
        "fidelity": closeness and apart and asdict(closeness) | summarize_differences(apart),
        "suggestion": suggestion and summarize_suggestion(suggestion),
        "policies": {name: asdict(each) for name, each in metrics.items()},
    }
    allocations, forecasts, summary_file, report = (out / name for name in FILES)
    with writing_to(out):
        write_allocations(traces[names[0]], allocations)
        write_forecasts(traces[names[0]], forecasts)
        summary_file.write_text(json.dumps(summary, indent=2), encoding="utf-8")
        _write_occasional_files(apart, shown, out)
        _write_replay_page(dict(zip(found.figures, traces.values(), strict=True)), found, report)
    return found


def write_allocations(trace: Trace, path: Path) -> None:
    """`allocations.csv` has the columns `workload`, `node`, `gpus`, `start` and `end`.

    Each attempt of a job has a row for each node, with its true start and end, even outside the period. A
    service has one for each node and each stretch of time in which it held the same GPUs.
    """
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
    """`forecasts.csv` has each job's `id`, and the `p50_seconds` and `p90_seconds` first forecast for it."""
    rows = ((job_id, round(p50, 1), round(p90, 1)) for job_id, (p50, p90) in trace.forecasts.items())
    write_csv(path, ("id", "p50_seconds", "p90_seconds"), rows)


def _replay(case: Case, name: str, needs_forecasts: bool, on_progress: Callable[[str, float], None]) -> Trace:
    entry = POLICIES[name]
    forecaster = entry.forecaster(case)
    if needs_forecasts and isinstance(forecaster, NoForecasts):
        forecaster = LearnedRunTimesAndPresentDemand(case)
    return simulate(case, entry.policy(case), forecaster, partial(on_progress, entry.title))


def _write_occasional_files(apart: Differences | None, suggestion: ShownSuggestion | None, out: Path) -> None:
    """Those of an earlier replay go, or they would be taken for this one's."""
    for name in OCCASIONAL_FILES:
        (out / name).unlink(missing_ok=True)
    if apart and len(apart.explaining):
        write_differences(apart, out / DIFFERENCES_FILE)
    if suggestion:
        (out / suggestion.file).write_text(suggestion.document, encoding="utf-8")


def _write_replay_page(traces: Mapping[str, Trace], found: ReplayComparison, path: Path) -> None:
    """`traces` are by the policy's title, and the first is the one that the page is about."""
    title, trace = next(iter(traces.items()))
    charts = {f"GPUs in use under {title}": usage_chart(trace), "The queue": queue_chart(traces)}
    write_page(
        "replay.html",
        path,
        charts,
        trace=trace,
        period=f"{iso(trace.start)} to {iso(trace.end)}",
        found=found,
        headline=replay_findings.headline(found.figures),
        descriptions={each.title: each.description for each in POLICIES.values() if each.title in traces},
        details=replay_findings.details(found.figures),
        files=[
            name
            for name in (*FILES, *OCCASIONAL_FILES)
            if name != path.name and path.with_name(name).exists()
        ],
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
