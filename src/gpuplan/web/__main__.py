"""`python -m gpuplan.web CONFIG [HOST PORT]` serves the dashboard and the API, and runs the webhook."""

import gc
import logging
import sys
from pathlib import Path
from threading import Thread

from gpuplan.config.web import WebSettings, webhook_address
from gpuplan.controller.configuration import Configuration
from gpuplan.model.errors import GpuplanError, InputError
from gpuplan.web.access import require_safe


def serve(config: Path, web: WebSettings | None = None) -> None:
    configuration = Configuration(config)
    at_start = configuration.load()
    web = web or at_start.web
    require_safe(at_start.model_copy(update={"web": web}))

    import uvicorn

    from gpuplan.web.app import create_app
    from gpuplan.web.webhook import sender

    if url := webhook_address():
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        Thread(target=sender.run, args=(config, url), daemon=True).start()

    # The guards must be those of the address that is bound, even if the file changes meanwhile.
    app = create_app(
        lambda: configuration.load().model_copy(update={"web": web}),
        configuration_error=lambda: configuration.error,
    )
    gc.freeze()  # Or a page of many jobs would often pay for a search of all that has been imported.
    uvicorn.run(app, host=web.host, port=web.port, log_level="warning")


def _address(host: str, port: str) -> WebSettings:
    try:
        return WebSettings(host=host, port=int(port))
    except ValueError:
        raise InputError(f"PORT: {port!r} is not a port. Give a number such as 8470.") from None


if __name__ == "__main__":
    if len(sys.argv) not in (2, 4):
        sys.exit("usage: python -m gpuplan.web CONFIG [HOST PORT]")
    try:
        serve(Path(sys.argv[1]), _address(*sys.argv[2:]) if sys.argv[2:] else None)
    except GpuplanError as error:
        sys.exit(f"error: {error}")
