"""JSON and JSON Lines, parsed once for every reader."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from gpuplan.domain.errors import InputError
from gpuplan.history.tables.delimited import lines_in
from gpuplan.history.tables.limits import DEEPEST_JSON

OPENING = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{])')
SURROGATES = re.compile(r"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)
LINES_TRIED, CHARACTERS_TRIED = 20, 2**18


class JsonLines(list[Any]):
    """The values, with the line of each, and the fault of each line that has none."""

    def __init__(self) -> None:
        self.lines: list[int] = []
        self.faults: dict[int, str] = {}


def json_in(path: Path, text: str) -> Any:
    """None if the text is not meant as JSON."""
    if not OPENING.match(text) and not _is_log(text):
        return None
    if "\\ud" in text or "\\uD" in text:
        # Half a character is valid JSON, but no text that can be stored.
        text = SURROGATES.sub(lambda match: match[1] or "\ufffd", text)
    too_deep = InputError(f"{path}: is nested over {DEEPEST_JSON} deep, which no export is. Check the file.")
    try:
        document = _parsed(path, text)
    except RecursionError:
        raise too_deep from None
    if _is_too_deep(document):
        raise too_deep
    return document


def _is_log(text: str) -> bool:
    """JSON Lines below a server's greeting, or below a line that rotation cut."""
    first = [line for _, line in islice(_filled_lines(text[:CHARACTERS_TRIED]), LINES_TRIED)]
    return 2 * sum(line.startswith('{"') for line in first) > len(first)


def _parsed(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        first = _json_lines(islice(_filled_lines(text), LINES_TRIED))
        if sum(isinstance(value, dict) for value in first) >= max(1, len(first.faults)):
            return _json_lines(_filled_lines(text))
        place = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{path}{place}: {_fault(error)}. If it was cut short, export it again.") from None


def _filled_lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines_in(text), 1) if line.strip())


def _json_lines(lines: Iterator[tuple[int, str]]) -> JsonLines:
    values = JsonLines()
    for number, line in lines:
        try:
            values.append(json.loads(line.lstrip("\ufeff")))
            values.lines.append(number)
        except ValueError as error:
            values.faults[number] = _fault(error)
    return values


def _fault(error: ValueError) -> str:
    cause = (
        error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "a number is too long"
    )
    return f"is not valid JSON ({cause})"


def _is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(DEEPEST_JSON):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
    return bool(level)
