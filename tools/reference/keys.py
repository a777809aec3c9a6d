"""Tables of a file's keys, read from its pydantic models: type, bounds, default and docstring."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import AwareDatetime
from pydantic.fields import FieldInfo

from gpuplan.config.documents import Schema
from gpuplan.config.values import Share
from tools.reference.markdown import attribute_docstrings, blocks, docstring, table

TYPES = {
    str: "text",
    int: "whole number",
    float: "number",
    bool: "`true` or `false`",
    Path: "path",
    AwareDatetime: "time with a zone",
}
BOUNDS = {"ge": "at least {}", "gt": "above {}", "le": "at most {}", "lt": "below {}"}


def sections(model: type[Schema], path: str = "") -> Iterator[tuple[str, type[Schema]]]:
    """The model and each that is nested in it, with its place in the file, such as `teams[].budget`."""
    yield path, model
    for name, field in model.model_fields.items():
        if inner := _nested(field.annotation):
            yield from sections(inner, f"{path}.{name}".lstrip(".") + "[]" * _is_list(field.annotation))


def key_tables(model: type[Schema], described_by: Mapping[type, type] | None = None) -> str:
    """A heading and a table for each section. A model in `described_by` has another class's docstrings."""
    parts = []
    for path, section in sections(model):
        meanings = attribute_docstrings((described_by or {}).get(section, section))
        if missing := [name for name in section.model_fields if name not in meanings]:
            raise ValueError(f"{section.__name__} needs a docstring under each of: {', '.join(missing)}")
        rows = [
            (_key(path, name, field), _values(field.rebuild_annotation()), _default(field), meanings[name])
            for name, field in section.model_fields.items()
        ]
        heading = blocks(f"## `{path}`", docstring(section)) if path else "## Top level"
        parts += [heading, table(["Key", "Value", "Default", "Meaning"], rows)]
    return blocks(*parts)


def _nested(kind: object) -> type[Schema] | None:
    if isinstance(kind, type) and issubclass(kind, Schema):
        return kind
    return next(filter(None, map(_nested, get_args(kind))), None)


def _is_list(kind: object) -> bool:
    return get_origin(kind) in (list, tuple)


def _key(path: str, name: str, field: FieldInfo) -> str:
    anchor = "".join(letter for letter in path + name if letter not in "[].")
    return f"[`{name}`](#{anchor})" if _nested(field.annotation) else f"`{name}`"


def _values(kind: object) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if kind == Share:
        return "percentage, or number from 0 to 1"
    if origin is Annotated:
        return ", ".join(
            [_values(parts[0]), *_bounds(parts[1:], "entries" if _is_list(parts[0]) else "characters")]
        )
    if origin in (Union, UnionType):
        return " or ".join(_values(part) for part in parts if part is not NoneType)
    if origin is Literal:
        *others, last = (f"`{choice}`" for choice in parts)
        return f"{', '.join(others)} or {last}"
    if _is_list(kind):
        return "list" if _nested(kind) else f"list (each: {_values(parts[0])})"
    if origin is dict:
        return "names and values"
    return "section" if _nested(kind) else TYPES[kind]


def _bounds(constraints: tuple[object, ...], unit: str) -> list[str]:
    flat = [each for c in constraints for each in (c.metadata if isinstance(c, FieldInfo) else [c])]
    wording = BOUNDS | {"max_length": f"up to {{}} {unit}"}
    found = {name: _number(getattr(c, name)) for name in wording for c in flat if hasattr(c, name)}
    if found.keys() == {"ge", "le"}:
        return [f"{found['ge']} to {found['le']}"]
    return [wording[name].format(limit) for name, limit in found.items()]


def _number(value: float) -> str:
    return f"{value:.0e}".replace("e+", "e") if value >= 1e12 else f"{value:,f}".rstrip("0").rstrip(".")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "Required"
    match value := field.get_default(call_default_factory=True):
        case None | "" | () | dict() | Schema():
            return ""
        case bool():
            return f"`{str(value).lower()}`"
        case tuple():
            return f"`[{', '.join(value)}]`"
        case int() | float():
            return f"`{value * 100:g}%`" if field.rebuild_annotation() == Share else f"`{value:g}`"
    return f"`{value}`"
