"""Handing the cluster back while the planner is silent. It shares only the state folder with it."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuplan.clusters.protocol import Released
from gpuplan.config.settings import Settings
from gpuplan.domain.errors import GpuplanError, InputError
from gpuplan.domain.units import MINUTE
from gpuplan.runtime.handover import hand_back
from gpuplan.storage.folder import writable_folder
from gpuplan.storage.switch import beat, last_beat, position

LONGEST_NAP = 10.0


def watch(config: Path) -> Iterator[Released]:
    """For ever. It goes on releasing, since jobs go on arriving, and stops as soon as the planner is back."""
    settings, began = Settings.load(config), time.time()
    while True:
        with suppress(InputError):  # It may be half edited.
            settings = Settings.load(config)
        state_dir, patience = settings.state_dir, settings.schedule.watchdog_minutes * MINUTE
        is_silent = time.time() - max(last_beat(state_dir, "planner") or 0, began) > patience
        if (switch := position(state_dir)) == "released" or (is_silent and switch == "running"):
            yield hand_back(settings, "watchdog")
        with suppress(GpuplanError, OSError):  # A full disk is just when it is needed.
            beat(writable_folder(state_dir), "watchdog")
        time.sleep(min(LONGEST_NAP, patience / 3))
