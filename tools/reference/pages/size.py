"""How `gpuplan size` searches, what it assumes, and the fields of its answer."""

from gpuplan.reports.sizing import write_size_json
from gpuplan.simulation.incidents import RandomFailures
from gpuplan.simulation.sizing import SizingTrial, TrialMetrics, growth, periods, search, trials
from gpuplan.simulation.sizing.assumptions import Checkpoints, read_failures
from gpuplan.simulation.sizing.result import Saving
from tools.reference.markdown import blocks, details, docstring, fields


def page() -> str:
    return blocks(
        "# Sizing",
        "[Size a cluster](../guides/size.md) shows how to run `gpuplan size` and read its answer.",
        "## The sizes that are tried",
        *map(details, (search, trials)),
        "## Growth",
        details(growth.grown),
        "## Node failures",
        *map(details, (RandomFailures, read_failures)),
        "## Periods",
        docstring(periods.split),
        "## Checkpointing",
        docstring(Checkpoints),
        "## size.json",
        docstring(write_size_json),
        *(
            blocks(docstring(kind), fields(kind, heading))
            for kind, heading in (
                (SizingTrial, "In a trial"),
                (TrialMetrics, "In `measured`"),
                (Saving, "In `saving`"),
            )
        ),
    )
