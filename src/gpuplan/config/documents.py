"""Checking a parsed file against a pydantic model, with errors that name the field and the fix."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from gpuplan.config.parsing import read_document
from gpuplan.model.errors import InputError

MOST_ERRORS_SHOWN = 10
_PADDING = " \t\r\n\N{NO-BREAK SPACE}"
# 1,500 is left out: its comma may separate thousands.
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\d+,\d+ ?%?")


class Schema(BaseModel):
    """A file, or a section of one, is checked key by key.

    - An unknown key or an impossible value is refused, with its place in the file. A key that is misspelt or
      misplaced gets a suggestion.
    - Letter case is free in keys, time zones and choices such as `slurm`. It is kept in names.
    - Spaces around a key or a value are dropped, even inside quotes.
    - A decimal comma is accepted outside braces and brackets, so `2,10` is 2.1. `1,500` could be either of
      two numbers, and is refused.
    - A section or a list with nothing under it has its defaults.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        return validate(cls, read_document(path), source=str(path))

    @classmethod
    def _with_implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The given keys, with any that they imply. Override it where one default depends on another key."""
        return given

    @model_validator(mode="before")
    @classmethod
    def _as_people_type_it(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields, known = cls.model_fields, {}
        for key, value in given.items():
            if (name := str(key).strip().lower()) not in fields:
                raise ValueError(f"unknown key {str(key)[:60]!r}; {cls._advice(name[:60])}")
            if name in known:
                raise ValueError(f"'{name}' is given twice, in different letter case; remove one")
            known[name] = _tidied(value, _types_in(cls, name))
        for name, value in list(known.items()):
            # A heading whose entries are all commented out.
            if value is None and isinstance(fields[name].default, tuple | Schema):
                del known[name]
        return cls._with_implied(known)

    @classmethod
    def _advice(cls, key: str) -> str:
        if key.rstrip("% ").isdecimal():
            return "inside braces a comma ends a value, so write decimals with a point, as in 1.5"
        if nearest := difflib.get_close_matches(key, cls.model_fields, n=1, cutoff=0.8):
            return f"did you mean '{nearest[0]}'?"
        parents = [
            f"'{name}'"
            for name in cls.model_fields
            if any(key in getattr(kind, "model_fields", ()) for kind in _types_in(cls, name))
        ]
        if parents:
            return f"indent it under {' or '.join(parents)}"
        nearest = difflib.get_close_matches(key, cls.model_fields, n=1)
        return f"did you mean '{nearest[0]}'?" if nearest else f"use {', '.join(cls.model_fields)}"


SchemaT = TypeVar("SchemaT", bound=Schema)


def validate(model: type[SchemaT], document: object, source: str) -> SchemaT:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        details = error.errors()
    # A list whose only entry is wrong is also reported as too short, which would mislead.
    causes = [detail for detail in details if detail["type"] != "too_short" or not detail["input"]]
    raise InputError("\n".join(f"{source}: {_describe(d)}" for d in (causes or details)[:MOST_ERRORS_SHOWN]))


def require_unique(field: str, names: Iterable[str], fix: str = "give each a name of its own") -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{field}: {name!r} appears {count} times; {fix}")


@cache
def _types_in(model: type[Schema], name: str) -> tuple[Any, ...]:
    """All that a field's annotation mentions: `float` in `float | None`, and each choice of a `Literal`."""
    kinds = [model.model_fields[name].annotation]
    for kind in kinds:
        kinds += get_args(kind)
    return tuple(kinds)


def _tidied(value: object, kinds: tuple[Any, ...]) -> object:
    """The value without padding, with a choice in lower case, and with a point for a decimal comma."""
    if isinstance(value, list):
        return [entry.strip(_PADDING) if isinstance(entry, str) else entry for entry in value]
    if not isinstance(value, str):
        return value
    text = value.strip(_PADDING)
    if text.lower() in kinds:
        return text.lower()
    if float in kinds and _DECIMAL_COMMA.fullmatch(text):
        return text.replace(",", ".")
    return text


def _describe(detail: ErrorDetails) -> str:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"])
    message = _plain_message(detail)
    if detail["type"] == "missing":
        message = "is missing; add it"
    elif detail["input"] is None:
        message = "is empty; give it a value, or remove it"
    elif isinstance(detail["input"], str | int | float):
        message += f" (found {str(detail['input'])[:60]!r})"
    return f"{field.lstrip('.')}: {message}" if field else message


def _plain_message(detail: ErrorDetails) -> str:
    match detail["type"]:
        case "float_parsing" | "int_parsing" if "," in detail["input"]:
            return "a comma may mark decimals or thousands; write the number like 1.5 or 1500"
        case "tuple_type" | "list_type":
            return "must be a list; write it like [a, b], or begin each entry's line with '- '"
        case "model_type":
            return "must hold keys and values, each written like 'key: value'"
        case "timezone_aware":
            return "has no time zone; end it with Z for UTC, or with an offset such as +01:00"
    return detail["msg"].removeprefix("Value error, ")
