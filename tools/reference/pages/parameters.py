"""The scheduler's parameters, under the headings that the comments in their class give them."""

import ast
import inspect
import re

from gpuplan.scheduler.parameters import SchedulerParameters
from tools.reference.markdown import attribute_docstrings, blocks, docstring, table


def page() -> str:
    meanings = attribute_docstrings(SchedulerParameters)
    _, *sections = re.split(r"(?m)^    # (.*)$", inspect.getsource(SchedulerParameters))
    parts = []
    for title, source in zip(sections[::2], sections[1::2], strict=True):
        fields = [node for node in ast.parse(f"class _:{source}").body[0].body if type(node) is ast.AnnAssign]
        rows = [(f"`{f.target.id}`", f"`{ast.unparse(f.value)}`", meanings[f.target.id]) for f in fields]
        parts += [f"## {title}", table(["Parameter", "Default", "Meaning"], rows)]
    return blocks(
        "# Scheduler parameters",
        docstring(SchedulerParameters),
        "[How scheduling works](../explanation/scheduling.md) describes the method that they tune.",
        *parts,
    )
