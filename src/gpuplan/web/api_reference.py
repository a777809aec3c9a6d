"""The API's reference, worked out from its OpenAPI schema for the page at /docs."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

Schema: TypeAlias = Mapping[str, Any]

_LIMITS = {"minimum": "at least", "maximum": "at most", "maxItems": "at most", "default": "by default"}


class Field(NamedTuple):
    """A route's parameter or a document's field. `document` is the one that its type refers to, if any."""

    name: str
    type: str
    document: str | None
    note: str


class Route(NamedTuple):
    """One operation. `answers` has a field for each status code."""

    method: str
    path: str
    description: str
    parameters: list[Field]
    answers: list[Field]


class Document(NamedTuple):
    """A JSON object that a route answers with, or that is part of one."""

    name: str
    description: str
    fields: list[Field]


def routes(openapi: Schema) -> list[Route]:
    return [
        Route(
            method.upper(),
            path,
            operation.get("description", ""),
            [_parameter(parameter) for parameter in operation.get("parameters", ())],
            [_answer(code, answer) for code, answer in operation["responses"].items()],
        )
        for path, operations in openapi["paths"].items()
        for method, operation in operations.items()
    ]


def documents(openapi: Schema) -> list[Document]:
    return [
        Document(
            name,
            schema.get("description", ""),
            [
                Field(key, *_type(part), part.get("description", ""))
                for key, part in schema.get("properties", {}).items()
            ],
        )
        for name, schema in openapi["components"]["schemas"].items()
    ]


def _parameter(parameter: Schema) -> Field:
    schema = parameter["schema"]
    # A parameter that may be null is one that may be left out.
    given = [option for option in schema.get("anyOf", [schema]) if option.get("type") != "null"]
    limits = [f"{words} {schema[key]}" for key, words in _LIMITS.items() if schema.get(key, []) != []]
    need = ", ".join(["Required" if parameter["required"] else "Optional", *limits])
    return Field(parameter["name"], *_type({"anyOf": given}), f"{need}. {parameter.get('description', '')}")


def _answer(code: str, answer: Schema) -> Field:
    for media, content in answer.get("content", {}).items():
        words, document = _type(content["schema"]) if media == "application/json" else (media, None)
        return Field(code, words, document, answer["description"])
    return Field(code, "", None, answer["description"])


def _type(schema: Schema) -> tuple[str, str | None]:
    """A type in words, and the document that it refers to."""
    match schema:
        case {"$ref": str(reference)}:
            name = reference.rpartition("/")[2]
            return name, name
        case {"anyOf": options}:
            words, names = zip(*map(_type, options), strict=True)
            return " or ".join(words), next(filter(None, names), None)
        case {"enum": values}:
            return " or ".join(map(json.dumps, values)), None
        case {"const": value}:
            return json.dumps(value), None
        case {"items": dict(item)} | {"additionalProperties": dict(item)}:
            inner, document = _type(item)
            return f"{'list' if 'items' in schema else 'map'} of {inner}", document
    return schema.get("format") or schema.get("type", "any"), None
