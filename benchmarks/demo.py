"""The CPU time of `make demo` in the last commit, beside release 0.1's: `python -m benchmarks.demo`.

Each is installed in a scratch folder first. The times include the Prefect server and the solver's process.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.release import RELEASE, install
from benchmarks.tables import heading, row, verdict


def demo_seconds(clone: Path) -> float:
    process = subprocess.Popen(["make", "--silent", "demo"], cwd=clone, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The demo in {clone} failed.")
    return usage.ru_utime + usage.ru_stime


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        clones = {commit: Path(scratch, commit) for commit in (RELEASE, "HEAD")}
        for commit, clone in clones.items():
            install(clone, commit)

        def compare(title: str) -> float:
            before, now = map(demo_seconds, clones.values())
            row(title, f"{before:.1f}", f"{now:.1f}", f"{now / before:.2f}")
            return now / before

        heading("`make demo`", "Release 0.1, CPU seconds", "This version, CPU seconds", "Ratio")
        ratio = compare("The first run after installing")
        compare("A second run")
        for clone in clones.values():
            shutil.rmtree(clone / "gpuplan-demo")
        compare("A run after deleting the demo's folder")
    return verdict({f"the first run takes {ratio:.2f} of the release's time (0.5)": ratio <= 0.5})


if __name__ == "__main__":
    sys.exit(main())
