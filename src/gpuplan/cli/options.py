"""What the commands that work on an installation share."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.domain.errors import InputError

if TYPE_CHECKING:
    from gpuplan.config.settings import Settings

DEFAULT_CONFIG = Path("gpuplan.yaml")
SMALLEST_CONFIG = """\
  nodes:
    - {name: node, count: 2, gpus: 8}
  services:
    - {name: chat, min_gpus: 1, max_gpus: 8, swap_cap: 2}"""

Config = Annotated[
    Path, typer.Option("--config", "-c", envvar="GPUPLAN_CONFIG", help="The installation's YAML file.")
]


def load_settings(config: Path) -> "Settings":
    from gpuplan.config.settings import Settings

    if not config.exists():
        raise InputError(
            f"{config}: no such configuration file. Name one with --config or GPUPLAN_CONFIG, run "
            f"`gpuplan demo` to get one, or write one like this:\n\n{SMALLEST_CONFIG}\n"
        )
    return Settings.load(config)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
