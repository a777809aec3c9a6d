"""`python -m gpuplan.web CONFIG` serves the dashboard and the API until it is stopped."""

import sys
from contextlib import suppress
from pathlib import Path

from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError
from gpuplan.web.access import require_safe


class FollowedSettings:
    """Settings that reload when their file changes, since `apply` is edited while the server runs.

    While the file is invalid, its last valid version stays in force.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._settings, self._changed = path, Settings.load(path), 0

    def __call__(self) -> Settings:
        with suppress(OSError, GpuplanError):
            if (changed := self._path.stat().st_mtime_ns) != self._changed:
                self._settings, self._changed = Settings.load(self._path), changed
        return self._settings


def serve(config: Path) -> None:
    settings = FollowedSettings(config)
    require_safe(settings())

    import uvicorn

    from gpuplan.web.app import create_app

    # The guards must be those of the address that is bound, even if the file changes meanwhile.
    web = settings().web
    app = create_app(lambda: settings().model_copy(update={"web": web}))
    uvicorn.run(app, host=web.host, port=web.port, log_level="warning")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m gpuplan.web CONFIG")
    try:
        serve(Path(sys.argv[1]))
    except GpuplanError as error:
        sys.exit(f"error: {error}")
