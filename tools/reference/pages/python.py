"""Every public name of the package, with its signature and docstring."""

import ast
import inspect
import textwrap
from importlib import import_module
from itertools import pairwise

import gpuplan
from tools.reference.markdown import attribute_docstrings, blocks, docstring, table

INTRODUCTION = """\
These are the names that `import gpuplan` offers, and [the Python guide](../guides/python.md) shows them in
use. Every submodule is internal."""


def page() -> str:
    return blocks("# Python API", INTRODUCTION, *map(_section, sorted(gpuplan.__all__, key=str.lower)))


def _section(name: str) -> str:
    public = getattr(gpuplan, name)
    if inspect.isfunction(public):
        return blocks(f"## {name}()", _signature(public), docstring(public))
    if inspect.isclass(public):
        return blocks(f"## {name}", docstring(public), *_members(public))
    return blocks(f"## {name}", _alias_docstring(name))


def _members(owner: type) -> list[str]:
    """Only what the class itself defines. What it inherits is internal, unless its docstring names it."""
    own = {name: member for name, member in vars(owner).items() if not name.startswith("_")}
    attributes = {name: text for name, text in attribute_docstrings(owner).items() if name in own}
    attributes |= {name: docstring(member) for name, member in own.items() if isinstance(member, property)}
    rows = [(f"`{name}`", text) for name, text in attributes.items()]
    parts = [table(["Attribute", "Meaning"], rows) if rows else ""]
    for name in own:
        if inspect.isroutine(method := getattr(owner, name)):
            parts += [f"### {owner.__name__}.{name}()", _signature(method), docstring(method)]
    return parts


def _signature(function) -> str:
    """The annotations as the source writes them, and the defaults by their values."""
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    written = {each.arg: each.annotation for each in node.args.args + node.args.kwonlyargs}
    parts = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        if name != "self":
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            parts.append(f"{name}: {ast.unparse(written[name])}{default}")
    listed = ", ".join(parts)
    if len(listed) > 60:
        listed = "".join(f"\n    {part}," for part in parts) + "\n"
    returned = ast.unparse(node.returns).strip("'")
    return f"```text\n{function.__qualname__}({listed}) -> {returned}\n```".replace("'", '"')


def _alias_docstring(name: str) -> str:
    module = ast.parse(inspect.getsource(import_module(f"gpuplan.{gpuplan._HOMES[name]}")))
    return next(
        inspect.cleandoc(after.value.value)
        for before, after in pairwise(module.body)
        if isinstance(before, ast.AnnAssign) and before.target.id == name
    )
