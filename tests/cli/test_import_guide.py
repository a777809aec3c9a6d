"""The import guide's own table, and its sacct command, are what the product reads."""

import shlex

from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.integrations.slurm.sacct_export import ADVICE
from tests.docs.pages import blocks
from tests.harness import write_config

GUIDE = "docs/guides/import.md"


def shown(language, words):
    return next(block for block in blocks(GUIDE, language) if words in block)


def test_the_guides_table_gives_the_summary_that_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GPUPLAN_CONFIG", raising=False)
    write_config(tmp_path)
    (tmp_path / "mine.csv").write_text(shown("text", "job,queued_on"))
    result = CliRunner().invoke(app, shlex.split(shown("sh", "mine.csv"))[1:], catch_exceptions=False)
    assert (result.exit_code, result.stderr + result.stdout) == (0, shown("text", "mine.csv: 2 jobs"))


def test_the_guide_and_the_refusal_give_the_same_sacct_command():
    guide, advice = shown("sh", "sacct --allusers"), ADVICE.partition("\n\n")[2]
    assert guide.replace("\\\n", "").split() == advice.replace("\\\n", "").split()
