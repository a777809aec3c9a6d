"""`gpuplan rollback`"""

from enum import Enum
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings


class Forecaster(Enum):
    RUN_TIME = "run-time"
    DEMAND = "demand"


def rollback(
    forecaster: Annotated[Forecaster, typer.Argument(help="The forecaster to roll back.")],
    to: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION", help="A version number or 'priors' (no trained model), not the last one."
        ),
    ] = None,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Put a forecaster's previous model back in use."""
    settings = load_settings(config)

    from gpuplan.runtime.installation import open_installation
    from gpuplan.runtime.rollback import roll_back

    with open_installation(settings, read_only=True) as installation:
        print(roll_back(installation, forecaster.value, to))
