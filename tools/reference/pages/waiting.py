"""The reasons that a waiting job is given, and how its start is estimated."""

from gpuplan.optimizer.explanations import expected_starts
from gpuplan.optimizer.explanations.blockers import Blockers
from gpuplan.optimizer.explanations.reasons import Reasons
from gpuplan.scheduler import start_estimates
from tools.reference.markdown import blocks, docstring, table


def reasons() -> list[list[str]]:
    """The meaning and the example of each reason, from the methods whose docstrings have an example."""
    methods = (method for owner in (Blockers, Reasons) for method in vars(owner).values() if callable(method))
    split = (" ".join(docstring(method).split()).split(" For example: ") for method in methods)
    return [parts for parts in split if len(parts) == 2]


def page() -> str:
    return blocks(
        "# Why a job waits",
        docstring(Reasons),
        table(["Example", "Meaning"], ((example, meaning) for meaning, example in reasons())),
        "## Expected starts",
        docstring(expected_starts),
        "## Start ranges",
        docstring(start_estimates),
    )
