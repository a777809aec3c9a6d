"""The Prometheus metrics, and the example alerts."""

from pathlib import Path

import yaml

from gpuplan.web.metrics import HEALTH_GAUGES, PLAN_GAUGES, PREFIX, Gauge
from tools.reference.markdown import blocks, quoted, table

ALERTS = "deploy/prometheus/alerts.yaml"


def page() -> str:
    groups = yaml.safe_load((Path(__file__).parents[3] / ALERTS).read_text(encoding="utf-8"))["groups"]
    alerts = [
        (rule["alert"], rule["labels"]["severity"], rule.get("for", "-"), _summary(rule["annotations"]))
        for group in groups
        for rule in group["rules"]
    ]
    return blocks(
        "# Metrics and alerts",
        "[Prometheus can scrape](../guides/monitor.md) these gauges from `/metrics`. One whose value is not "
        "known is left out.",
        "## Health",
        "These are served even while the database is down.",
        _gauges(HEALTH_GAUGES),
        "## Jobs, services and budgets",
        _gauges(PLAN_GAUGES),
        "## Example alerts",
        f"These rules are in `{ALERTS}`.",
        table(("Alert", "Severity", "After", "Summary"), alerts),
    )


def _gauges(gauges: dict[str, Gauge]) -> str:
    rows = ((f"`{PREFIX}{name}`", quoted(gauge.labels), gauge.meaning) for name, gauge in gauges.items())
    return table(("Metric", "Labels", "Meaning"), rows)


def _summary(annotations: dict[str, str]) -> str:
    """A label's template is shown as its name, such as *service*."""
    return annotations["summary"].replace("{{ $labels.", "*").replace(" }}", "*")
