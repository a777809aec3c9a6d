"""A sweep as one self-contained HTML page, and as JSON."""

import json
from dataclasses import asdict
from pathlib import Path

from gpuplan.domain.units import iso
from gpuplan.reporting.html_page import write_page
from gpuplan.reporting.size_charts import SHORTEST_WAIT_HOURS, size_charts
from gpuplan.reporting.size_findings import findings, tables
from gpuplan.reporting.size_results import TITLES, Sizing

SIZE_VERSION = 1


def write_size_page(sizing: Sizing, path: Path) -> None:
    charts = size_charts(sizing) if any(trial.measured for trial in sizing.trials) else {}
    write_page(
        "size.html",
        path,
        charts,
        period=f"{iso(sizing.start)} to {iso(sizing.end)}",
        findings=findings(sizing),
        tables=tables(sizing),
        shortest_wait=SHORTEST_WAIT_HOURS,
    )


def write_size_json(sizing: Sizing, path: Path) -> None:
    document = {
        "version": SIZE_VERSION,
        "start": iso(sizing.start),
        "end": iso(sizing.end),
        "cost_unit": sizing.cost_unit,
        "targets": asdict(sizing.targets),
        "findings": findings(sizing),
        "smallest": {policy: (best := sizing.smallest(policy)) and asdict(best) for policy in TITLES},
        "trials": [asdict(trial) for trial in sizing.trials],
    }
    path.write_text(json.dumps(document, indent=2), encoding="utf-8")
