"""The usage report's rules, kinds of waste, patterns and tables.

Columns are known only once a table is made, so this makes a report of a small synthetic history.
"""

from dataclasses import fields, replace

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.controller.budgets import with_budget_priorities
from gpuplan.model.units import DAY, HOUR
from gpuplan.reports.usage import allocations, baseline_waits, coverage, loans, savings, usage_table
from gpuplan.reports.usage.attempts import teams_of
from gpuplan.reports.usage.budgets import standings
from gpuplan.reports.usage.inputs import ReportData
from gpuplan.reports.usage.output import write_tables
from gpuplan.reports.usage.report import build_report
from gpuplan.reports.usage.sections import Finding, chargeback, triage, waste
from gpuplan.reports.usage.sections.waste_by_placement import PROFILES
from gpuplan.simulation.synthetic import usage as synthetic
from gpuplan.simulation.synthetic.demand import synthetic_demand, synthetic_holdings
from gpuplan.simulation.synthetic.jobs import synthetic_jobs
from gpuplan.storage.control import INSTALLATION, SPAN_COLUMNS
from tools.reference.markdown import blocks, details, docstring, quoted, table

START, END = 20_515 * DAY, 20_525 * DAY  # These days include a synthetic launch, with surplus replicas.
SETTINGS = {
    "nodes": [{"name": "node", "count": 4, "gpus": 8}],
    "pools": [{"gpu_type": "A100", "price": 2}],
    "services": [{"name": "chat", "max_gpus": 8, "swap_cap": 2, "warmup_minutes": 5}],
    "teams": [{"name": "research", "budget": {"gpu_hours": 1000}}],
}


def example() -> ReportData:
    """A period that has every table: gpuplan applied in it, and its bill was closed twice and has changed."""
    settings = Settings.model_validate(SETTINGS)
    jobs = pd.concat([synthetic_jobs(settings, START, END, load=0.5), synthetic.habitual_jobs(START, END)])
    jobs, demand = synthetic.placed(jobs, settings, END), synthetic_demand(settings, START, END)
    samples = synthetic.job_samples(jobs, seed=0, worse_from=END - 3 * DAY)
    spans = [(name, END - DAY, END, True, 8, 4, 4, 4, HOUR) for name in (INSTALLATION, "chat")]
    held, control = synthetic_holdings(settings, demand), pd.DataFrame(spans, columns=SPAN_COLUMNS)
    data = ReportData(settings, START - DAY, END, "UTC", jobs, demand, held, samples, True, control=control)
    lines = chargeback.bill_of(settings, usage_table.usage_table(data))
    bill = {"version": chargeback.BILL_VERSION, "closed": "", "currency": settings.currency, "rules": []}
    closed = {"lines": lines[1:], "prices": chargeback.prices(data), "replaces": bill | {"lines": lines}}
    return replace(data, closed_bill=bill | closed)


def page() -> str:
    usage = usage_table.usage_table(data := example())
    kinds = waste.kinds_of_waste(data, usage, [], None)
    tables = [
        (name, quoted(each.rows.columns)) for name, each in sorted(build_report(data, usage).tables.items())
    ]
    tables.insert(0, ("findings", quoted(field.name for field in fields(Finding))))
    return blocks(
        "# The usage report",
        "[Report on usage and cost](../guides/report.md) shows how to run `gpuplan report` and read it.",
        "## Hours",
        *map(details, (usage_table, allocations)),
        "## Time with no data",
        docstring(coverage),
        "## The bill",
        docstring(teams_of),
        details(chargeback),
        "## Budgets",
        *map(docstring, (standings, with_budget_priorities)),
        "## Savings",
        *map(details, (loans, savings, baseline_waits)),
        "## Kinds of waste",
        table(
            ("Kind", "What counts", "Overlaps"),
            ((k.name, docstring(k.measure.func), k.overlaps) for k in kinds),
        ),
        table(
            ("GPU", "MIG slices that are considered, and how many fit in one GPU"),
            (
                (f"{model.upper()}, {gb} GB", ", ".join(f"`{s.name}` ({s.per_gpu})" for s in slices))
                for (model, gb), slices in PROFILES.items()
            ),
        ),
        "## Triage",
        details(triage),
        table(
            ("Pattern", "A job shows it if", "Likely cause", "Try first"),
            ((each.name, docstring(each.fits), each.cause, each.remedy) for each in triage.VERDICTS),
        ),
        docstring(triage.worsened),
        "## Tables",
        details(write_tables),
        table(("File", "Columns"), ((f"`{name}.csv`", columns) for name, columns in tables)),
    )
