"""Markdown for the generated pages, and the docstrings that fill them."""

import ast
import inspect
from collections.abc import Iterable
from itertools import pairwise


def blocks(*parts: str) -> str:
    """Headings, paragraphs and tables, one after another. Empty ones are left out."""
    return "\n\n".join(part.strip("\n") for part in parts if part)


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in cells) + " |"

    titles = list(header)
    return "\n".join([line(titles), "|" + "---|" * len(titles), *map(line, rows)])


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def docstring(thing: object) -> str:
    return inspect.cleandoc(thing.__doc__ or "")


def attribute_docstrings(owner: type) -> dict[str, str]:
    """The string under each attribute of a class and of its bases in gpuplan. Python does not keep these."""
    found = {}
    for kind in reversed(owner.__mro__):
        if kind.__module__.startswith("gpuplan"):
            for before, after in pairwise(ast.parse(inspect.getsource(kind)).body[0].body):
                match before, after:
                    case (
                        ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]),
                        ast.Expr(ast.Constant(str(text))),
                    ):
                        found[name] = inspect.cleandoc(text)
    return found


def details(thing: object) -> str:
    """A docstring without its first line, which says what the code is."""
    return docstring(thing).partition("\n\n")[2]


def fields(owner: type, heading: str = "Field", without: type = object) -> str:
    inherited = attribute_docstrings(without)
    own = {name: text for name, text in attribute_docstrings(owner).items() if name not in inherited}
    return table((heading, "Meaning"), ((f"`{name}`", text) for name, text in own.items()))
