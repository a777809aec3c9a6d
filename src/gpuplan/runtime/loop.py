"""The event loop: `python -m gpuplan.runtime.loop CONFIG`. It needs neither Prefect nor MLflow."""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from threading import Thread

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import GpuplanError, InputError
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.units import MINUTE, Instant
from gpuplan.runtime.events import cause_between
from gpuplan.runtime.handover import hand_back, store_spooled
from gpuplan.runtime.installation import Installation, open_installation
from gpuplan.runtime.models import Models, load_models
from gpuplan.runtime.writer import Committed, react
from gpuplan.storage.switch import Position, position

MODELS_LAST = WARNINGS_LAST = 10 * MINUTE
# At the start, champions are waited for this long before the priors forecast.
FIRST_WAIT = 10.0

log = logging.getLogger("gpuplan")


class Loop:
    def __init__(self, config: Path, clock: Callable[[], Instant] = time.time) -> None:
        self.settings = Settings.load(config)
        self._config, self._clock = config, clock
        self._opened = ExitStack()
        self._installation: Installation | None = None
        self._models, self._models_due = Models(), 0.0
        self._loading: Thread | None = None
        self._seen: Snapshot | None = None
        self._position: Position | None = None

    def tick(self) -> Committed | None:
        """Poll once, and commit if anything happened. After an error, the next tick starts afresh."""
        self._follow_operator()
        try:
            if self._position == "released":
                hand_back(self.settings, "released")
            installation = self._installation or self._open()
            try:
                store_spooled(installation.engine, self.settings.state_dir)
            except OSError as error:
                _warn_sparingly(f"The operator's actions could not be moved into the audit log: {error}")
            self._refresh_models(installation)
            return react(installation, self._models, self._cause)
        except Exception:
            with self._opened.pop_all():  # The database then explains its own errors.
                self.close()
                raise

    def close(self) -> None:
        self._installation = self._seen = None
        self._opened.close()

    def _open(self) -> Installation:
        self._installation = self._opened.enter_context(open_installation(self.settings, self._clock))
        return self._installation

    def _follow_operator(self) -> None:
        try:
            settings = Settings.load(self._config)
        except InputError as error:  # It may be half edited.
            settings = self.settings
            _warn_sparingly(f"The last good configuration stays in use. {error}")
        if (settings, now := position(settings.state_dir)) != (self.settings, self._position):
            self.close()
            self.settings, self._position, self._models = settings, now, self._models.afresh()

    def _cause(self, snapshot: Snapshot) -> str | None:
        if cause := cause_between(self.settings, self._seen, snapshot):
            self._seen = snapshot
        return cause

    def _refresh_models(self, installation: Installation) -> None:
        """In a thread, since MLflow may hang."""

        def load() -> None:
            self._models = self._models.or_better(load_models(installation))

        if self._clock() >= self._models_due and not (self._loading and self._loading.is_alive()):
            is_first, self._models_due = self._loading is None, self._clock() + MODELS_LAST
            self._loading = Thread(target=load, daemon=True)
            self._loading.start()
            self._loading.join(FIRST_WAIT if is_first else 0)


def run(config: Path) -> None:
    loop = Loop(config)
    while True:
        try:
            if (committed := loop.tick()) and committed.actions and committed.mode == "apply":
                log.info("%s", "; ".join(map(repr, committed.actions)))
        except GpuplanError as error:
            _warn_sparingly(str(error))
        except Exception:  # Whatever went wrong, the cluster must not be left unattended for it.
            log.exception("The cycle failed, and will be tried again.")
            time.sleep(10 * loop.settings.schedule.poll_seconds)
        time.sleep(loop.settings.schedule.poll_seconds)


def _warn_sparingly(message: str) -> None:
    _warn(message, int(time.time() // WARNINGS_LAST))


@lru_cache(maxsize=16)
def _warn(message: str, spell: int) -> None:
    log.warning("%s", message)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    run(Path(sys.argv[1]))
