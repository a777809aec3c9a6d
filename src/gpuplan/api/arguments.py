"""Checks of what a caller passes, and messages that speak of arguments where a command's speak of options."""

import math
import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from numbers import Number, Real
from pathlib import Path
from typing import Any

from gpuplan.config.parsing import MOST_LEVELS, MOST_VALUES, TOO_MANY
from gpuplan.model.errors import InputError


def wrong(name: str, wanted: str, found: object, fix: str = "") -> InputError:
    """The error for an argument of the wrong type or value."""
    return InputError(f"{name}: must be {wanted}, not {described(found)}. {fix}".strip())


def described(value: object) -> str:
    """A short value itself, and anything else by its type."""
    if value is None or isinstance(value, str | Number):
        return reprlib.repr(value)
    kind = type(value).__name__
    return f"{'an' if kind[0].lower() in 'aeiou' else 'a'} {kind}"


def as_path(name: str, value: object) -> Path:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not (isinstance(text, str) and text) or "\0" in text:
        raise wrong(name, "a path", value)
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user.)


def as_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise wrong(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        return math.inf


def require_choice(name: str, value: object, *choices: str) -> None:
    if not (isinstance(value, str) and value in choices):
        raise wrong(name, f"one of {', '.join(map(repr, choices))}", value)


def as_document(name: str, given: object) -> dict[str, Any]:
    """A mapping as the dicts, lists and plain values that a file would give, and within a file's limits."""
    if not isinstance(given, Mapping):
        raise wrong(name, "a dict", given)
    room = MOST_VALUES

    def plain(value: Any, place: str, level: int) -> Any:
        nonlocal room
        if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's values, and a Series.
            value = value.tolist()
        if value is None or isinstance(value, str | Number | date | Path):
            return value
        if not isinstance(value, Mapping | list | tuple | range):
            fix = 'Use its to_dict("records").' if hasattr(value, "columns") else ""
            raise wrong(f"{name}: {place}", "text, a number, a list or a dict", value, fix)
        if level > MOST_LEVELS:
            raise InputError(f"{name}: holds itself, or is nested over the limit of {MOST_LEVELS} levels.")
        if (room := room - len(value)) < 0:
            raise InputError(f"{name}: {TOO_MANY}.")
        if isinstance(value, Mapping):
            return {key: plain(each, f"{place}.{key}".lstrip("."), level + 1) for key, each in value.items()}
        return [plain(each, f"{place}[{index}]", level + 1) for index, each in enumerate(value)]

    document: dict[str, Any] = plain(given, "", 0)
    return document


@contextmanager
def options_as(arguments: Mapping[str, str], advice: Mapping[str, str] | None = None) -> Iterator[None]:
    """Reword an InputError that names a command's options.

    `arguments` has the argument that stands for an option, and `advice` what to do where none does.
    """
    try:
        yield
    except InputError as error:
        message = re.sub(r"--[a-z-]+", lambda option: arguments.get(option[0], option[0]), str(error))
        fixes = [
            f"Python has no {option}. {fix}" for option, fix in (advice or {}).items() if option in message
        ]
        raise InputError("\n".join([message, *fixes])) from None
