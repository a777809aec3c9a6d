"""Replays of the reference cases under any policy, judged by the referee and kept in a folder of results."""

import hashlib
import importlib.util
import json
import sys
import time
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import gpuplan
from benchmarks.replay import CASES, REFERENCE
from gpuplan.reports.replay import write_allocations
from gpuplan.simulation.case import load_case
from gpuplan.simulation.metrics import replay_metrics
from gpuplan.simulation.policies import POLICIES
from gpuplan.simulation.replay import simulate

MODES = ("fast", "full")
# The referee allows only checkpointable jobs to be stopped, and these policies kill any.
KILLERS = ("reactive", "reactive-shortest-first")


@dataclass(frozen=True)
class Variant:
    """A reference case, perhaps on another number of nodes, or begun some days later with the same end."""

    case: str
    nodes: int | None = None
    days_later: int = 0

    @property
    def name(self) -> str:
        nodes = f"-on-{self.nodes}-nodes" if self.nodes else ""
        return self.case + nodes + (f"-from-day-{self.days_later}" if self.days_later else "")

    @property
    def source(self) -> Path:
        return Path(REFERENCE, "replay" if self.case in CASES else "suite", self.case)

    @property
    def gpus(self) -> int:
        return sum(group["count"] * group["gpus"] for group in self.settings()["nodes"])

    def settings(self) -> dict:
        settings = json.loads((self.source / "case.json").read_text())
        start = datetime.fromisoformat(settings["start"]) + timedelta(days=self.days_later)
        if self.nodes:
            [group] = settings["nodes"]
            group["count"] = self.nodes
        return settings | {"start": start.isoformat()}

    def write(self, folder: Path) -> Path:
        folder.mkdir()
        (folder / "case.json").write_text(json.dumps(self.settings()))
        for table in self.source.glob("*.csv"):
            (folder / table.name).symlink_to(table.resolve())
        return folder


def result(folder: Path, variant: Variant, policy: str) -> dict:
    """A policy's figures on a case, from `folder/POLICY/CASE.json` if that exists, or else put there."""
    path = folder / policy / f"{variant.name}.json"
    if not path.exists():
        found = _measure(variant, policy)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")  # An interrupted run must leave no half of a result.
        draft.write_text(json.dumps(found, indent=2))
        draft.replace(path)
        print(f"{variant.name}, {policy}: {found['seconds']:.0f} s", file=sys.stderr)
    return json.loads(path.read_text())


@cache
def source_digest() -> str:
    """A fingerprint of the package, which tells a result of this code from an older one."""
    files = sorted(Path(gpuplan.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


@cache
def _referee() -> ModuleType:
    """The referee as a module, because its command would replay its own two baselines for each policy."""
    spec = importlib.util.spec_from_file_location("referee", Path(REFERENCE, "referee", "replay.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _measure(variant: Variant, policy: str) -> dict:
    """The referee's figures, and the faults that it finds. If jobs were killed, they are the replay's own."""
    referee, digest, began = _referee(), source_digest(), time.monotonic()
    with TemporaryDirectory() as scratch:
        folder = variant.write(Path(scratch, "case"))
        # The command would also replay two baselines each time, and train forecasters that some never read.
        ours, named = load_case(folder), POLICIES[policy]
        trace = simulate(ours, named.policy(ours), named.forecaster(ours))
        write_allocations(trace, folder / "allocations.csv")
        case, allocations = referee.Case(folder), referee.read_allocations(folder)
    own = asdict(replay_metrics(trace))
    stopped = (attempt.job for attempt in trace.attempts if attempt.outcome == "preempted")
    killed = {job.id for job in stopped if not job.checkpointable} if policy in KILLERS else set()
    excused = {f"{job_id}: does not run for its true run time" for job_id in killed}
    faults = [fault for fault in referee.violations(case, allocations) if fault not in excused]
    if policy == "first-fit":  # Every gain is measured against the referee's own first fit.
        allocations = referee.baseline(case, strict=False)
    judged = {} if killed else referee.figures(case, allocations)
    return (
        {key: value for key, value in own.items() if not isinstance(value, dict)}
        | judged
        | {
            "worst_five_minutes": max((s["worst_five_minutes"] for s in own["services"].values()), default=0),
            "jobs_killed": len(killed),
            "faults": faults[:20],
            "disagrees_on": [
                key for key, value in judged.items() if abs(own[key] - value) > 1e-4 * (1 + value)
            ],
            "seconds": time.monotonic() - began,
            "source": digest,
        }
    )
