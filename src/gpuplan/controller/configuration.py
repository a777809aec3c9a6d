"""The configuration in force: that of the file, or the last good one while the file cannot be used.

A copy of the last good one is kept in the state folder. A broken file may no longer say where that is, so a
second copy lies beside the file, or in the user's home if the file's folder cannot be written to.
"""

import re
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError, InputError
from gpuplan.model.units import Instant
from gpuplan.storage.presence import is_planner_present
from gpuplan.storage.state_folder import carry_over, read_record, write_record

COPY = "last-good.json"
FALLBACK = "The configuration cannot be used, so the last good one stays in force."
_STATE_DIR = re.compile(r"""^[^#\n]*\bstate_dir["']?[ \t]*:[ \t]*["']?([^"',}#\n]+)""", re.MULTILINE)


class _Copy(BaseModel):
    """`file` keeps a copied installation from taking up the original's settings, and so its state folder."""

    version: Literal[1] = 1
    file: str
    settings: dict[str, Any]


class _Good(NamedTuple):
    time: Instant
    settings: Settings


class Configuration:
    """A configuration file that may be edited while gpuplan runs.

    `error` says why the file could not be used when it was last loaded. With no last good settings to fall
    back on, that is raised as an `InputError`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.error: str | None = None
        # The file itself may be a link that points somewhere new after each edit, as in a ConfigMap.
        self._file = path.parent.resolve() / path.name
        self._loaded: _Good | None = None

    @property
    def warning(self) -> str | None:
        return self.error and f"{FALLBACK} {self.error}"

    def load(self) -> Settings:
        try:
            settings = Settings.load(self.path)
            self._check_kinds(settings)
            if not (self._loaded and self._loaded.settings == settings) and (last := self._last_good()):
                self._check_change(last, settings)
        except InputError as error:
            if not (last := self._last_good()):
                raise
            self.error = str(error)
            return last
        self.error, self._loaded = None, _Good(time.time(), settings)
        self.keep_copy()
        return settings

    def keep_copy(self) -> None:
        """Store the settings that were loaded from the file, once their state folder exists."""
        if self.error or not self._loaded:
            return
        settings = self._loaded.settings
        copy = _Copy(file=str(self._file), settings=settings.model_dump(mode="json", exclude_unset=True))
        with suppress(OSError):
            if settings.state_dir.is_dir():
                _store(copy, settings.state_dir / COPY)
                any(_store(copy, place) for place in self._places_outside())

    def _check_kinds(self, settings: Settings) -> None:
        """Only the adapters know their names. An unknown one would stop the watchdog as well."""
        if settings.kubernetes and "kinds" in settings.kubernetes.model_fields_set:
            from gpuplan.integrations.kubernetes.workloads import kinds_of  # Slow to import.

            try:
                kinds_of(settings)
            except InputError as error:
                raise InputError(f"{self.path}: {error}") from None

    def _check_change(self, last: Settings, new: Settings) -> None:
        """Refuse what would cost a running planner its switch or the jobs that it holds."""
        if not self._loaded and new.state_dir != last.state_dir and is_planner_present(new.state_dir):
            return  # The file is now that of another planner, which a command is meant for.
        is_moved, dropped = new.state_dir != last.state_dir, set(last.managers) - set(new.managers)
        if (is_moved or dropped) and is_planner_present(last.state_dir):
            change = (
                f"state_dir: cannot change from {last.state_dir}"
                if is_moved
                else f"{min(dropped)}: cannot be removed"
            )
            raise InputError(
                f"{self.path}: {change} while the planner runs; put it back, or restart `gpuplan up`"
            )
        if is_moved:
            with suppress(OSError, GpuplanError):
                carry_over(last.state_dir, new.state_dir)

    def _last_good(self) -> Settings | None:
        found = [self._loaded, *map(self._read_copy, [*self._places_outside(), *self._place_inside()])]
        newest = max(filter(None, found), key=lambda good: good.time, default=None)
        return newest.settings if newest else None

    def _read_copy(self, place: Path) -> _Good | None:
        with suppress(OSError, ValidationError):
            if (copy := read_record(place, _Copy)) and copy.file == str(self._file):
                return _Good(place.stat().st_mtime, Settings.model_validate(copy.settings))
        return None

    def _places_outside(self) -> list[Path]:
        """Where the copy that needs no state folder to be found may be, in order of preference."""
        places = [self._file.with_name(f".{self._file.name}.{COPY}")]
        with suppress(RuntimeError):  # A container's user may have no home.
            name = sha256(bytes(self._file)).hexdigest()[:16]
            places.append(Path.home() / ".local" / "state" / "gpuplan" / f"{name}.{COPY}")
        return places

    def _place_inside(self) -> list[Path]:
        """The copy in the state folder that the file's text names, whether or not that is valid YAML."""
        folder = Settings.model_fields["state_dir"].default
        with suppress(OSError), self._file.open(errors="replace") as file:
            if named := _STATE_DIR.search(file.read(1_000_000)):
                folder = Path(named[1].strip())
        with suppress(RuntimeError):
            return [self._file.parent / folder.expanduser() / COPY]
        return []


def _store(copy: _Copy, place: Path) -> bool:
    """Whether the copy is there now."""
    try:
        if read_record(place, _Copy) != copy:
            place.parent.mkdir(parents=True, exist_ok=True)
            write_record(place, copy)
    except OSError:
        return False
    return True
