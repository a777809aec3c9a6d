"""Pointing a bundled MLflow store at its own artifacts, after its folder was moved or copied.

MLflow records absolute paths. Left as they are, a copy would read and delete the original's files.
"""

import shutil
import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def relocate(database: Path, locations: Mapping[str, str]) -> None:
    """Give each experiment, by name, the address of its artifacts. MLflow has no call for this."""
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        for name, old in connection.execute("SELECT name, artifact_location FROM experiments").fetchall():
            if (new := locations.get(name, old)) == old or not old.startswith("file:"):
                continue
            for (run_id,) in connection.execute("SELECT run_uuid FROM runs").fetchall():
                _fetch(_path(old) / run_id, _path(new) / run_id)
            for table, column in PATH_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": old, "new": new},
                )


def _fetch(old: Path, new: Path) -> None:
    """Release 0.1 went on writing to the old place after a move, so those runs' files are only there."""
    if not new.exists():
        with suppress(OSError):  # A champion that is missing is reported when it is loaded.
            shutil.copytree(old, new)


def _path(address: str) -> Path:
    return Path(url2pathname(urlsplit(address).path))
