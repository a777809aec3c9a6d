"""The time and the memory that `gpuplan import` takes for synthetic exports of sacct."""

import os
import subprocess
import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import sacct_exports
from benchmarks.tables import heading, row, verdict

CONFIG = "nodes: [{name: node, count: 100, gpus: 8}]\n"
EXPORTS = {"Documented": sacct_exports.documented, "Wide": sacct_exports.wide}


def measure(name: str, rows: int) -> tuple[float, float]:
    """CPU seconds and peak gigabytes of the whole command, into an empty SQLite database."""
    with TemporaryDirectory() as folder:
        Path(folder, "gpuplan.yaml").write_text(CONFIG)
        path, jobs = Path(folder, "sacct.txt"), 0
        with path.open("w") as file:
            for line in islice(EXPORTS[name](), 1 + rows):
                file.write(line)
                jobs += line.partition("|")[0].isdecimal()
        megabytes = path.stat().st_size / 1e6
        command = [Path(sys.executable).with_name("gpuplan"), "import", "--strict", "--time-zone=UTC", path]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
            said = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status or f" {jobs:,} new" not in said:
        raise SystemExit(f"The import failed: {said}")
    seconds, gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    row(name, f"{rows:,}", f"{jobs:,}", f"{megabytes:,.0f}", f"{seconds:.1f}", f"{gigabytes:.2f}")
    return seconds, gigabytes


def main() -> int:
    heading("Export", "Rows", "Jobs stored", "File, MB", "CPU seconds", "Peak memory, GB")
    targets = {}
    for name in EXPORTS:
        (small, _), (large, gigabytes) = measure(name, 100_000), measure(name, 1_000_000)
        targets[f"{name}: at most 12 times as long: {large / small:.1f}"] = large <= 12 * small
        targets[f"{name}: peak memory is under 2 GB"] = gigabytes < 2
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
