"""The `gpuplan` commands in the manual's code blocks. All must parse, and those not excused below are run."""

import re
import shlex

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from gpuplan.cli.app import app
from tests.docs.pages import PAGES, ROOT, blocks, table

COMMANDS = get_command(app).commands
WALKTHROUGH = "docs/try-it.md"
ONLY_PARSED = {
    r"^demo$": "tests/cli/test_operating.py runs this very command",
    r"^(up|watchdog)\b": "it runs until it is stopped; tests/flows and tests/live run it",
    r"^init\b": "it needs a real cluster; tests/live runs it",
    r"^import (?!data/)": "it reads a file of the user's own",
    r"^replay cases/": "it reads public traces, which are not in the repository",
    r"^compare\b": "it reads what `up` recorded; tests/web checks what it finds",
    r"^explain\b": "it names a job of the user's own; tests/cli/test_operating.py runs it",
    r"^token revoke\b": "it names a token of the user's own; tests/web/test_team_tokens.py runs it",
    r"^size\b": "each sweep starts a Prefect server; tests/flows/test_size.py runs one",
    r"^(retrain|rollback)\b": "training is slow; tests/cli/test_operating.py retrains and rolls back",
}
SHORT_PERIOD = ["--from", "2026-03-10T06:00Z", "--until", "2026-03-11T03:00Z"]


def shown_in(page):
    text = "".join(blocks(page, "", "sh", "console")).replace("\\\n", "")
    lines = re.findall(r"(?m)^(?:\$ )?gpuplan (.*)", text)
    return [shlex.join(shlex.split(line, comments=True)) for line in lines]


SHOWN = list(dict.fromkeys(line for page in [WALKTHROUGH, *PAGES] for line in shown_in(page)))
RUN = [line for line in SHOWN if not any(re.search(pattern, line) for pattern in ONLY_PARSED)]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for examples in ("configs", "data"):
        (folder / examples).symlink_to(ROOT / examples)
    (folder / "gpuplan.yaml").write_text(blocks(WALKTHROUGH, "yaml")[0])
    return folder


@pytest.mark.parametrize("line", SHOWN)
def test_a_shown_command_parses(line):
    name, *arguments = shlex.split(line)
    assert COMMANDS[name].make_context(name, arguments).args == []


@pytest.mark.parametrize("pattern", ONLY_PARSED)
def test_each_reason_not_to_run_a_command_still_applies(pattern):
    assert any(re.search(pattern, line) for line in SHOWN)


def test_the_shown_commands_run_in_order(clone, monkeypatch):
    monkeypatch.chdir(clone)
    monkeypatch.delenv("GPUPLAN_CONFIG", raising=False)
    for line in RUN:
        arguments = shlex.split(line)
        period = SHORT_PERIOD if arguments[0] == "replay" else []
        result = CliRunner().invoke(app, arguments + period, catch_exceptions=False)
        assert result.exit_code == 0, f"gpuplan {line}\n{result.output}"
        assert result.stdout, line
        if arguments[0] in ("report", "replay"):
            assert (clone / re.search(r"Report: (.*)", result.stdout)[1]).exists(), line


def test_the_reference_has_every_command_and_option():
    rows = table("docs/commands.md", "Command", "What it does", "Options")
    listed = {usage.split()[0]: set(options) for (usage,), _, options in rows}
    for name in ("import", "replay", "size"):
        listed[name] |= {option for (option,), _ in table("docs/commands.md", "Option", "Says")}
    flags = {name: {flag for p in command.params for flag in p.opts} for name, command in COMMANDS.items()}
    assert listed == {name: {f for f in own if f[:2] == "--"} - {"--config"} for name, own in flags.items()}
    assert {name for name in flags if "--config" not in flags[name]} == {"demo", "plan"}
