"""Every key of the configuration file."""

from textwrap import dedent

from gpuplan.cli.options import SMALLEST_CONFIG
from gpuplan.config import parsing
from gpuplan.config.documents import Schema
from gpuplan.config.settings import Settings
from tools.reference.keys import key_tables
from tools.reference.markdown import blocks, docstring


def page() -> str:
    return blocks(
        "# Configuration",
        docstring(Settings),
        "`configs/example.yaml` is a commented example, and this is enough to start:",
        f"```yaml\n{dedent(SMALLEST_CONFIG)}\n```",
        key_tables(Settings),
        "## How the file is read",
        docstring(parsing.read_document),
        docstring(Schema),
        f"A file may have {parsing.MOST_BYTES // 10**6} MB, {parsing.MOST_LEVELS} levels of nesting, and "
        f"{parsing.MOST_VALUES:,} keys and values, counting each use of a YAML alias.",
    )
