"""Parts of docstrings, for the pages on replays, sizing and the usage report."""

from tools.reference.markdown import attribute_docstrings, docstring, table


def details(thing: object) -> str:
    """A docstring without its first line, which says what the code is."""
    return docstring(thing).partition("\n\n")[2]


def fields(owner: type, heading: str = "Field", without: type = object) -> str:
    inherited = attribute_docstrings(without)
    own = {name: text for name, text in attribute_docstrings(owner).items() if name not in inherited}
    return table((heading, "Meaning"), ((f"`{name}`", text) for name, text in own.items()))
