"""Parsing a YAML or JSON file, within limits on its size, and with advice on common slips."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from gpuplan.model.errors import InputError

MOST_BYTES = 32_000_000
MOST_LEVELS = 32
MOST_VALUES = 3_000_000
TOO_DEEP = f"is nested over the limit of {MOST_LEVELS} levels; check its brackets and indentation"
TOO_MANY = f"has over the limit of {MOST_VALUES:,} keys and values, counting each use of an alias"

# These look right to whoever typed or pasted them, so the parser's complaint makes no sense by itself.
_SLIPS = {
    "\N{NO-BREAK SPACE}": "has a no-break space; type a plain one",
    r"^```": "is a Markdown fence; remove it",
}
_YAML_SLIPS = _SLIPS | {r"^ *\t": "is indented with a tab, and others with spaces; use spaces"}
_JSON_SLIPS = _SLIPS | {
    r",\s*[}\]]": "has a comma after the last entry; remove it",
    r"^[ \t]*(//|#)": "is a comment, which JSON does not allow; remove it, or use YAML",
}


def read_document(
    path: Path, parse_float: Callable[[str], object] = str, example_key: str = "nodes"
) -> dict[str, Any]:
    """A file whose name ends in `.json` is read as JSON, and any other as YAML.

    - It may be UTF-8 or UTF-16, with or without a byte-order mark and Windows line ends.
    - Names such as `no`, `007`, `6214e9` and `12:30` stay as they are written. `null` and `~` mean no value,
      unless they are quoted.
    - Tabs may indent YAML, as two spaces each, if no line is indented with spaces.
    - A key that is given twice is refused.
    """
    text = _read_text(path)
    if not text.strip():
        raise InputError(f"{path}: is empty. It must hold keys and values, such as '{example_key}'.")
    try:
        document = _parse_json(text, parse_float) if path.suffix.lower() == ".json" else _parse_yaml(text)
    except json.JSONDecodeError as error:
        slip = _slip(text, _JSON_SLIPS)
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).{slip}") from None
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # LibYAML looks ahead, and may meet its own limit first.
            raise InputError(f"{path}: {TOO_DEEP}.") from None
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        slip = _slip(text, _YAML_SLIPS)
        raise InputError(f"{path}{line}: not valid YAML ({error.problem}).{slip}") from None
    except yaml.YAMLError:
        raise InputError(f"{path}: holds control characters. Save it as plain text, in UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{path}: {str(error).partition('; use sys.')[0]}.") from None
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: must hold keys and values, such as '{example_key}'.")
    return document


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise InputError(f"{path}: is over the limit of {MOST_BYTES // 10**6} MB. Check the path.")
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path}: is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    return text


def _slip(text: str, slips: dict[str, str]) -> str:
    for pattern, fault in slips.items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            return f" Line {line} {fault}."
    return ""


def _parse_json(text: str, parse_float: Callable[[str], object]) -> object:
    document = json.loads(text, object_pairs_hook=_once_each, parse_float=parse_float)
    level, count = [document], 0
    for _ in range(MOST_LEVELS + 1):
        count += len(level) + sum(len(part) for part in level if isinstance(part, dict))
        if count > MOST_VALUES:
            raise ValueError(TOO_MANY)
        if not (nested := [part for part in level if isinstance(part, dict | list)]):
            return document
        level = [value for part in nested for value in (part.values() if isinstance(part, dict) else part)]
    raise ValueError(TOO_DEEP)


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is given twice in one object")
        mapping[key] = value
    return mapping


class _TextLoader(yaml.CSafeLoader):
    """Leaves scalars as text for the model to convert: `no` and `12:30` may be names."""


def _as_typed(loader: _TextLoader, node: yaml.ScalarNode) -> object:
    return loader.construct_scalar(node)


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _as_typed)


def _parse_yaml(text: str) -> object:
    # YAML forbids tabs because their width is unknown, but that matters only beside spaces.
    if not re.search(r"^ +[^\s#]", text, re.MULTILINE):
        text = re.sub(r"(?m)^\t+", lambda tabs: tabs[0].expandtabs(2), text)
    _check_yaml(text)
    return yaml.load(text, _TextLoader)


@dataclass
class _Collection:
    anchor: str | None
    values_before: int
    is_mapping: bool
    entries: int = 0
    keys: set[str] = field(default_factory=set)

    def add(self, event: yaml.Event) -> None:
        if self.is_mapping and self.entries % 2 == 0 and isinstance(event, yaml.ScalarEvent):
            if event.value in self.keys:
                line = event.start_mark.line + 1 if event.start_mark else "?"
                raise ValueError(f"{event.value!r} is given twice; remove or merge the one on line {line}")
            self.keys.add(event.value)
        self.entries += 1


def _check_yaml(text: str) -> None:
    """Refuse repeated keys, deep nesting and too many values.

    It reads only the parser's events, since loading would overflow on deep nesting and expand every alias.
    """
    values = 0
    sizes: dict[str | None, int] = {}
    inside = [_Collection(None, 0, is_mapping=False)]
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            ended = inside.pop()
            sizes[ended.anchor] = values - ended.values_before
        elif isinstance(event, yaml.NodeEvent):
            inside[-1].add(event)
            if isinstance(event, yaml.CollectionStartEvent):
                inside.append(_Collection(event.anchor, values, isinstance(event, yaml.MappingStartEvent)))
                sizes[event.anchor] = MOST_VALUES  # Until it ends, an alias to it would never end.
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(inside) > MOST_LEVELS + 1:
            raise ValueError(TOO_DEEP)
        if values > MOST_VALUES:
            raise ValueError(TOO_MANY)
