"""A replay's policies, figures, inputs and files."""

from gpuplan.config.settings import Settings
from gpuplan.reports import replay as report
from gpuplan.reports.replay_conclusion import conclude
from gpuplan.reports.replay_fidelity import is_far, write_differences
from gpuplan.reports.replay_findings import contention
from gpuplan.reports.replay_suggestion import show_suggestion
from gpuplan.simulation import hidden_rules, policies, priority_mode, replay, user_rules
from gpuplan.simulation.case import CaseFile, load_case
from gpuplan.simulation.fidelity import has_real_waits
from gpuplan.simulation.incidents import with_failure, with_spike
from gpuplan.simulation.loading import case_of_history
from gpuplan.simulation.metrics import ReplayMetrics, ServiceOutcome
from tools.reference.markdown import blocks, details, docstring, fields, table


def page() -> str:
    named = ((f"`{name}`", each.title, each.description) for name, each in policies.POLICIES.items())
    files = report.write_allocations, report.write_forecasts, write_differences, show_suggestion
    return blocks(
        "# Replay",
        "[Replay your history](../guides/replay.md) shows how to run `gpuplan replay` and read its output.",
        "## Policies",
        table(("`--policy`", "Shown as", "What it does"), named),
        details(replay),
        details(priority_mode),
        "## Figures",
        details(ReplayMetrics),
        fields(ReplayMetrics, "In `summary.json`"),
        fields(ServiceOutcome, "For each service"),
        "## The conclusion and the findings",
        *map(docstring, (conclude, contention, has_real_waits, is_far)),
        "## An imported history",
        docstring(case_of_history),
        "## A case folder",
        docstring(load_case),
        "`case.json` is an ordinary [configuration](configuration.md), with these keys added.",
        fields(CaseFile, "Key", without=Settings),
        "## Failures and spikes",
        *map(docstring, (with_failure, with_spike)),
        "## Limits and chains",
        docstring(user_rules).rpartition("\n\n")[2],
        docstring(hidden_rules),
        "## Files",
        details(report.run_replay),
        *map(docstring, files),
    )
