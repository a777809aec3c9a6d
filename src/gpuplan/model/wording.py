"""Lists, amounts and times, in words."""

from collections.abc import Iterable
from datetime import UTC, datetime

MOST_NAMED = 3
# How the reason begins of a job that no wait will help.
NEVER = "It can never"


def listed(names: Iterable[str], most: int = MOST_NAMED) -> str:
    words = list(names)
    if len(words) > most:
        words[most:] = [f"{len(words) - most:,} more"]
    return " and ".join([", ".join(words[:-1]), words[-1]] if len(words) > 1 else words)


def named(noun: str, names: Iterable[str]) -> str:
    distinct = dict.fromkeys(names)
    return f"{noun}{'s' * (len(distinct) > 1)} {listed(distinct)}"


def counted(count: float, noun: str) -> str:
    number = f"{count:,.0f}"
    return f"{number} {noun}{'' if number == '1' else 's'}"


def gpu_count(gpus: float) -> str:
    return "1 GPU" if gpus == 1 else f"{gpus:,} GPUs"


def printable(text: str) -> str:
    """The text with "?" for each control character, which could move a terminal's cursor or break XML."""
    return "".join(character if character.isprintable() else "?" for character in text)


def utc_minute(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M}"
