"""Reading a YAML or JSON file into a pydantic model, with errors that name the field and the fix."""

import difflib
import json
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from gpuplan.domain.errors import InputError

MOST_ERRORS_SHOWN = 10


class Section(BaseModel):
    """A part of a document. It refuses keys that it does not know, and suggests the nearest."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1)
                fix = f"did you mean '{nearest[0]}'?" if nearest else f"use {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key '{key}'; {fix}")
        return given

    @classmethod
    def load(cls, path: Path) -> Self:
        return validate(cls, read_document(path), source=str(path))


SectionT = TypeVar("SectionT", bound=Section)


def validate(model: type[SectionT], document: object, source: str) -> SectionT:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        lines = [f"{source}: {_describe(detail)}" for detail in error.errors()[:MOST_ERRORS_SHOWN]]
        raise InputError("\n".join(lines)) from None


def read_document(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        document = _parse(content, is_json=path.suffix.lower() == ".json")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}).{_unseen(content)}"
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML ({error.problem}).{_unseen(content)}") from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError(f"{path}: is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{path}: {str(error).partition(';')[0]}.") from None
    except RecursionError:
        raise InputError(f"{path}: is nested too deeply to be a gpuplan file.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: must hold keys and values, such as 'nodes'.")
    return document


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the model to convert, so that a name like `007` or `no` stays itself."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _parse(content: bytes, is_json: bool) -> object:
    return json.loads(content, object_pairs_hook=_once_each) if is_json else yaml.load(content, _TextLoader)


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is given twice in one object")
        mapping[key] = value
    return mapping


def _unseen(content: bytes) -> str:
    """Text pasted from a web page looks right, so the parser's complaint makes no sense by itself."""
    before, found, _ = content.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f" Line {line} has a no-break space; type a plain one." if found else ""


def _describe(detail: ErrorDetails) -> str:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"])
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "missing":
        message = "is missing; add it"
    elif detail["input"] is None:
        message = "is empty; give it a value, or remove it"
    elif isinstance(detail["input"], str | int | float):
        message += f" (found {str(detail['input'])[:60]!r})"
    return f"{field.lstrip('.')}: {message}" if field else message
