"""The database's tables, and what happens when it is lost or migrated."""

import ast
import inspect
from itertools import pairwise

from sqlalchemy import Table

from gpuplan.storage import losses, postgres, schema, sqlite
from tools.reference.markdown import blocks, details, docstring, table


def page() -> str:
    described = {
        before.targets[0].id: inspect.cleandoc(after.value.value)
        for before, after in pairwise(ast.parse(inspect.getsource(schema)).body)
        if isinstance(before, ast.Assign) and isinstance(after, ast.Expr)
    }
    return blocks(
        "# Database",
        "The [database](../guides/operate.md) has the same tables on SQLite and PostgreSQL. Rows are kept "
        "for ever unless a table says otherwise.",
        "## Tables",
        details(schema),
        *(
            blocks(f"### {name}", described[name], _columns(each))
            for name, each in schema.metadata.tables.items()
        ),
        "## A lost database",
        details(losses),
        "## Going back after a migration",
        "### SQLite",
        docstring(sqlite.back_up),
        "### PostgreSQL",
        docstring(postgres.back_up),
    )


def _columns(of: Table) -> str:
    """One row for the key, and one for each type of the other columns."""
    groups: dict[str, list[str]] = {}
    for column in of.c:
        groups.setdefault("Key" if column.primary_key else str(column.type), []).append(f"`{column.name}`")
    return table(("Type", "Columns"), ((kind, ", ".join(names)) for kind, names in groups.items()))
