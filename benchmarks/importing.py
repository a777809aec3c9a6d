"""The time and the memory that `gpuplan import` takes for synthetic exports of sacct, beside release 0.1's.

That release is taken from this repository's history, and runs with the same libraries.
"""

import os
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks import sacct_exports
from benchmarks.release import RELEASE
from benchmarks.tables import heading, row, verdict

ROOT = Path(__file__).parents[1]
CONFIG = "nodes: [{name: node, count: 100, gpus: 8}]\n"
EXPORTS = {"Documented": sacct_exports.documented, "Varied": sacct_exports.varied, "Wide": sacct_exports.wide}
COMPARED_ROWS, MANY_ROWS = 300_000, 1_000_000


class Cost(NamedTuple):
    """Of the whole command, into an empty SQLite database."""

    stored: int
    cpu_seconds: float
    peak_gigabytes: float


def measure(export: Path, source: Path) -> Cost:
    """Import a file with the package that is in the folder `source`."""
    command = [Path(sys.executable).with_name("gpuplan"), "import", "--strict", "--time-zone=UTC", export]
    environment = os.environ | {"PYTHONPATH": str(source)}
    with TemporaryDirectory() as folder:
        Path(folder, "gpuplan.yaml").write_text(CONFIG)
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=folder, env=environment, text=True, **output) as process:
            said = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status or not (stored := re.search(r"Stored: ([\d,]+) new", said)):
        raise SystemExit(f"The import failed: {said}")
    return Cost(
        int(stored[1].replace(",", "")), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    )


def unpack_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "--extract"], cwd=folder, input=archive.stdout, check=True)
    return folder / "src"


def main() -> int:
    heading("Export", "Rows", "File, MB", "Version", "Attempts stored", "CPU seconds", "Peak memory, GB")
    targets = {}
    with TemporaryDirectory() as folder:
        sources, path = (
            {"0.1": unpack_release(Path(folder)), "This one": ROOT / "src"},
            Path(folder, "sacct.txt"),
        )

        def cost(name: str, rows: int, version: str) -> Cost:
            with path.open("w", newline="") as file:
                file.writelines(islice(EXPORTS[name](), 1 + rows))
            found, size = measure(path, sources[version]), f"{path.stat().st_size / 1e6:,.0f}"
            figures = f"{found.stored:,}", f"{found.cpu_seconds:.1f}", f"{found.peak_gigabytes:.2f}"
            row(name, f"{rows:,}", size, version, *figures)
            return found

        for source in sources.values():  # Compiling its modules is not held against either version.
            subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
        for name in EXPORTS:
            before, now = cost(name, COMPARED_ROWS, "0.1"), cost(name, COMPARED_ROWS, "This one")
            many, share = cost(name, MANY_ROWS, "This one"), now.cpu_seconds / before.cpu_seconds
            growth = many.cpu_seconds / now.cpu_seconds
            targets[f"{name}: both versions store as many"] = now.stored == before.stored
            targets[f"{name}: it takes {share:.2f} of the release's time (0.25)"] = share <= 0.25
            targets[f"{name}: a million rows take {growth:.1f} times as long (4)"] = growth <= 4
            targets[f"{name}: peak memory is under 2 GB"] = many.peak_gigabytes < 2
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
