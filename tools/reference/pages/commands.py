"""Every command, with the text of its `--help`."""

import inspect
import re
from typing import Literal, get_args, get_origin

from typer.main import get_command

from gpuplan.cli.app import COMMANDS, app
from tools.reference.markdown import blocks, table

INTRODUCTION = """\
This page holds what `gpuplan COMMAND --help` prints, and `gpuplan --version` gives the version. Bad input
ends a command with a message on standard error and exit status 1, and a wrong option with status 2."""


def page() -> str:
    commands = get_command(app).commands
    parts = ["# Commands", INTRODUCTION]
    for purpose in COMMANDS:
        group = {name: command for name, command in commands.items() if command.rich_help_panel == purpose}
        summaries = [
            (f"[`{name}`](#{name})", _paragraphs(command.help)[0]) for name, command in group.items()
        ]
        parts += [f"## {purpose}", table(["Command", "What it does"], summaries)]
        parts += [_section(name, command) for name, command in group.items()]
    return blocks(*parts)


def _section(name: str, command) -> str:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    usage = " ".join(["gpuplan", name, *map(_in_usage, arguments), "[OPTIONS]"])
    panels = {}
    for parameter in command.params:
        if not parameter.hidden:
            title = parameter.rich_help_panel or parameter.param_type_name.capitalize()
            row = (_spelling(parameter), _meaning(parameter), _default(parameter))
            panels.setdefault(title, []).append(row)
    return blocks(
        f"### {name}",
        f"```text\n{usage}\n```",
        *_paragraphs(command.help),
        *(table([title, "Meaning", "Default"], rows) for title, rows in panels.items()),
        *_paragraphs(command.epilog),
    )


def _paragraphs(text: str | None) -> list[str]:
    return [_escaped(part) for part in inspect.cleandoc(text or "").replace("\b\n", "").split("\n\n")]


def _escaped(text: str) -> str:
    """Help is plain text, so `<` and `*` outside backticks and indented lines must not become markup."""
    return re.sub(r"(?m)(^    .*|`[^`]*`)|[<*]", lambda m: m[1] or {"<": "&lt;", "*": r"\*"}[m[0]], text)


def _placeholder(parameter) -> str:
    return parameter.metavar or parameter.name.strip("_").upper()


def _in_usage(argument) -> str:
    name = _placeholder(argument)
    return name if argument.required or name.startswith("[") else f"[{name}]"


def _spelling(parameter) -> str:
    if parameter.param_type_name == "argument":
        return f"`{_placeholder(parameter)}`"
    value = "" if parameter.is_flag else f" {_placeholder(parameter)}"
    return ", ".join(f"`{flag}{value}`" for flag in parameter.opts + parameter.secondary_opts)


def _choices(kind) -> list[str]:
    if get_origin(kind) is Literal:
        return [f"`{choice}`" for choice in get_args(kind)]
    return [choice for part in get_args(kind) for choice in _choices(part)]


def _meaning(parameter) -> str:
    sentences = [_escaped(parameter.help or "")]
    if choices := _choices(parameter.type_descriptor.annotation):
        sentences.append(f"Choices: {', '.join(choices)}.")
    if parameter.envvar:
        sentences.append(f"Environment variable: `{parameter.envvar}`.")
    return " ".join(sentences)


def _default(parameter) -> str:
    if parameter.required:
        return "Required"
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    unset = parameter.default is None or parameter.default is False
    return "" if unset or not parameter.show_default else f"`{parameter.default}`"
