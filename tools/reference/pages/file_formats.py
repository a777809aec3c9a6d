"""The files that `gpuplan import` reads, from the readers' own columns, limits and docstrings."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import ModuleType

from gpuplan.ingest.jobs import JobColumns
from gpuplan.ingest.readers import (
    demand,
    demand_columns,
    job_columns,
    job_runs,
    job_sizes,
    jobs,
    request_log,
    series,
    traces,
    utilization,
)
from gpuplan.ingest.sheets import content, times, values
from gpuplan.ingest.utilization import UtilizationColumns
from gpuplan.integrations import exports
from gpuplan.integrations.prometheus import dcgm, pod_metrics, saved_reply
from gpuplan.integrations.slurm import (
    notation,
    sacct_export,
    sacct_jobs,
    sacct_mending,
    sacct_records,
    sacct_text,
)
from tools.reference.markdown import attribute_docstrings, blocks, details, quoted, table


def page() -> str:
    return blocks(
        "# File formats",
        "What `gpuplan import` reads. [Import your history](../guides/import.md) has the steps.",
        "## Any table",
        described(exports, times, values),
        *_jobs(),
        *_sacct(),
        "## Jobs from kube-state-metrics",
        described(pod_metrics),
        "For a short period, a saved reply to this range query does as well as `--prometheus`:",
        f"```text\n{pod_metrics.QUERY}\n```",
        *_demand(),
        *_utilization(),
        "## Limits",
        "A file is refused as soon as it passes a limit, unless its row below says otherwise.",
        table(["At most", "What"], limits(content, sacct_jobs, sacct_export, sacct_text, sacct_mending)),
    )


def _jobs() -> Iterator[str]:
    columns = attribute_docstrings(JobColumns) | attribute_docstrings(job_columns.JobInput)
    yield from ("## Job tables", described(jobs))
    yield table(["Column", "Meaning"], ((f"`{name}`", meaning) for name, meaning in columns.items()))
    yield f"Further columns describe the job. Forecasts and reports use {quoted(job_columns.DESCRIBING)}."
    yield "### Other names for the columns"
    yield "Letter case, spaces and punctuation do not matter, so `Submit time` is `submittime`."
    usual = job_columns.USUAL_NAMES.items()
    yield table(
        ["Column", "Also accepted"], ((f"`{ours}`", quoted(names.split()[1:])) for ours, names in usual)
    )
    yield f"If no other column gives the submission, these do: {quoted(job_columns.ANY_TIME.split())}."
    words = job_columns.OUTCOME_WORDS.items()
    yield table(["Outcome", "Also accepted"], ((f"`{ours}`", quoted(names.split())) for ours, names in words))
    yield from ("### When columns disagree", described(job_runs, job_sizes))
    yield from ("### Public traces", described(traces))


def _sacct() -> Iterator[str]:
    fields, outcomes = attribute_docstrings(sacct_text.SacctField), sacct_records.OUTCOMES
    yield from ("## Slurm's sacct", described(sacct_export))
    yield (
        f"Of an array that waits, the first {notation.MOST_TASKS_OF_AN_ARRAY:,} tasks are read. "
        f"A node list of over {notation.MOST_NODES:,} hosts makes a bad row."
    )
    yield table(["Field", "Gives"], ((f"`{name}`", meaning) for name, meaning in fields.items()))
    rows = (
        (f"`{outcome}`" if outcome else "Not ended", quoted(s for s in outcomes if outcomes[s] == outcome))
        for outcome in dict.fromkeys(outcomes.values())
    )
    yield table(["Outcome", "Slurm's states"], rows)


def _demand() -> Iterator[str]:
    units, words = attribute_docstrings(demand_columns.UnitName), demand_columns.MEASURE_WORDS
    yield from ("## Demand", described(demand))
    yield table(["Measure", "Meaning"], ((f"`{name}`", meaning) for name, meaning in units.items()))
    headings = {"time": times.TIME_HEADINGS, "service": demand_columns.SERVICE_HEADINGS}
    yield table(["Column", "Accepted names"], ((f"`{ours}`", quoted(x)) for ours, x in headings.items()))
    yield (
        f"A measure's heading has one of the words {quoted(sorted(set().union(*words.values())))}, perhaps "
        f"with a period. Or it is one of {quoted(demand_columns.SHORT_FORMS)}."
    )
    yield from ("### Request logs", described(request_log))
    yield from ("### Saved Prometheus replies", described(saved_reply))
    yield f"The service's label is the first of {quoted(saved_reply.SERVICE_LABELS)} that all series have."
    yield from ("### Copies and totals", described(series))


def _utilization() -> Iterator[str]:
    columns = attribute_docstrings(UtilizationColumns)
    yield from ("## Utilization", described(utilization), f"```text\n{utilization.QUERY}\n```")
    yield table(["Column", "Meaning"], ((f"`{name}`", meaning) for name, meaning in columns.items()))
    yield from ("### DCGM", described(dcgm))
    metrics = dcgm.DCGM_METRICS.items()
    yield table(["Metric", "Column"], ((f"`{name}`", f"`{metric.column}`") for name, metric in metrics))


def described(*modules: ModuleType) -> str:
    """Their docstrings without the first line, which is for maintainers."""
    return blocks(*map(details, modules))


def limits(*modules: ModuleType) -> Iterator[tuple[str, str]]:
    """The value and the docstring of each constant that has one."""
    for module in modules:
        for pair in pairwise(ast.parse(inspect.getsource(module)).body):
            match pair:
                case ast.Assign(targets=[ast.Name(name)]), ast.Expr(ast.Constant(str(text))):
                    yield f"{getattr(module, name):,}", text
