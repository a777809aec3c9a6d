"""A replay's allocations and forecasts, as CSV."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gpuplan.domain.serving import Holding
from gpuplan.domain.units import Instant, iso
from gpuplan.reporting.trace import Trace

_FORMULA = re.compile(r"[=+\-@\t\r](?![\d.]*$)")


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


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([_as_text(cell) for cell in row] for row in rows)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as `=cmd()`; after an apostrophe it shows it."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
