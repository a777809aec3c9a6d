"""The rules that the checker enforces, the score of a plan, and the planners of problem files."""

import ast
import inspect
from collections.abc import Callable, Iterator

from gpuplan.model import checker, score
from gpuplan.model.cluster import fair_weights
from gpuplan.optimizer.fifo import solve_fifo
from gpuplan.optimizer.heuristic.solve import solve_fast
from gpuplan.optimizer.milp.solve import solve_full
from tools.reference.markdown import blocks, docstring, table

ADJUSTMENTS = (
    fair_weights,
    score.price_shares,
    score.borrowing_cost,
    score.late_cost,
    score.stop_cost,
    score.serving_gpus,
)
PLANNERS = {"fifo": solve_fifo, "fast": solve_fast, "full": solve_full}


def checks(caller: Callable[..., object] = checker.violations) -> Iterator[Callable[..., object]]:
    """Each function that the checker reaches and that gives violations, or a yes or no."""
    names = [node for node in ast.walk(ast.parse(inspect.getsource(caller))) if isinstance(node, ast.Name)]
    for name in sorted(names, key=lambda name: (name.lineno, name.col_offset)):
        called = vars(checker).get(name.id)
        if inspect.isfunction(called) and called.__module__ == checker.__name__:
            if called.__annotations__["return"] in (Iterator[str], bool):
                yield called
            yield from checks(called)


def page() -> str:
    return blocks(
        "# Rules and score",
        "Every plan passes the checker in `model/checker.py`. The names in these rules are the fields of a\n"
        "[problem file](problem-file.md). A live cluster's manager picks the GPUs within a node itself.",
        "## Rules",
        table(["Rule", "Checked by"], ((docstring(check), f"`{check.__name__}`") for check in checks())),
        docstring(checker.inherited_faults),
        "## The score of a problem file's plan",
        docstring(score),
        table(["Optional rule", "Function"], ((docstring(f), f"`{f.__name__}`") for f in ADJUSTMENTS)),
        "## The modes of `gpuplan plan`",
        *(blocks(f"### `{mode}`", docstring(solve)) for mode, solve in PLANNERS.items()),
    )
