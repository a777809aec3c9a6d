"""The MILP solver, in a child process so that its time limit is hard and its crash is not ours.

The child is a fresh interpreter. Unlike `multiprocessing`, that is safe in a thread and never runs the
caller's script again.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from gpuplan.model.errors import SolverError
from gpuplan.model.units import Instant, Ints
from gpuplan.optimizer.milp.relaxation import Counts, Relaxation


@dataclass(frozen=True, slots=True)
class SolverInput:
    relaxation: Relaxation
    first: Counts
    finish_by: Instant


@dataclass(frozen=True, slots=True)
class SolverResult:
    chosen: Ints
    stops: dict[str, int]
    bound: float


@dataclass(frozen=True, slots=True)
class Solver:
    """A running solve."""

    process: "subprocess.Popen[bytes]"
    folder: Path

    def is_running(self) -> bool:
        return self.process.poll() is None

    def answer(self, deadline: float) -> SolverResult | None:
        """Wait until `deadline`, on the monotonic clock, and settle for the best found by then, if any."""
        try:
            status = self.process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            if not (self.folder / "answer").exists():
                return None
            status = 0
        if status:
            said = (self.folder / "log").read_text(errors="replace").strip().splitlines()
            raise SolverError(said[-1] if said else f"it ended with status {status}")
        answer: SolverResult = pickle.loads((self.folder / "answer").read_bytes())
        return answer


@contextmanager
def solving(given: SolverInput) -> Iterator[Solver]:
    with TemporaryDirectory(prefix="gpuplan-") as name:
        folder = Path(name)
        (folder / "input").write_bytes(pickle.dumps(given))
        files = [str(folder / "input"), str(folder / "answer")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpuplan.optimizer.milp.highs", *files],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
            )
        try:
            yield Solver(process, folder)
        finally:
            process.kill()
            process.wait()
