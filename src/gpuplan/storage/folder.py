"""The folders that hold an installation's state."""

from pathlib import Path
from tempfile import TemporaryFile

from gpuplan.domain.errors import GpuplanError


def writable_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise GpuplanError(
            f"{folder}: cannot hold gpuplan's state ({error.strerror}). Choose a writable folder."
        ) from None
    return folder
