"""`python -m gpuplan.web CONFIG` serves the dashboard and the API until it is stopped."""

import sys
from pathlib import Path

from gpuplan.controller.configuration import Configuration
from gpuplan.model.errors import GpuplanError
from gpuplan.web.access import require_safe


def serve(config: Path) -> None:
    configuration = Configuration(config)
    require_safe(at_start := configuration.load())

    import uvicorn

    from gpuplan.web.app import create_app

    # The guards must be those of the address that is bound, even if the file changes meanwhile.
    web = at_start.web
    app = create_app(
        lambda: configuration.load().model_copy(update={"web": web}),
        configuration_error=lambda: configuration.error,
    )
    uvicorn.run(app, host=web.host, port=web.port, log_level="warning")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m gpuplan.web CONFIG")
    try:
        serve(Path(sys.argv[1]))
    except GpuplanError as error:
        sys.exit(f"error: {error}")
