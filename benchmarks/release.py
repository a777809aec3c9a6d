"""A commit of this repository, installed beside the working tree so that the two can be timed in one run."""

import subprocess
import sys
from pathlib import Path

RELEASE = "0febf0a"


def install(folder: Path, commit: str = RELEASE) -> Path:
    """Clone the commit into `folder` and run its `make install`. Returns its `gpuplan` command."""
    subprocess.run(["git", "clone", "--quiet", Path(__file__).parents[1], folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit], cwd=folder, check=True)
    subprocess.run(["make", "--silent", "install", f"PYTHON={sys.executable}"], cwd=folder, check=True)
    return folder / ".venv/bin/gpuplan"
