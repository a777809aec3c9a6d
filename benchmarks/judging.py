"""Replays of the reference cases under any policy, judged by the referee and kept in a cache folder."""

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
from benchmarks.replay import CASES, REFERENCE, replay
from gpuplan.reports.replay import write_allocations
from gpuplan.simulation.case import load_case
from gpuplan.simulation.metrics import replay_metrics
from gpuplan.simulation.replay import POLICIES, simulate

MODES = ("fast", "full")
# The referee lets only checkpointable jobs be stopped, and these policies kill any.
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
        print(f"{variant.name}, {policy}: {found['seconds']:.0f} s of CPU time", file=sys.stderr)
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
    """The referee's figures. Those of a policy that has killed jobs are the replay's own."""
    referee, digest = _referee(), source_digest()
    with TemporaryDirectory() as scratch:
        out = Path(scratch)
        folder = variant.write(out / "case")
        own, seconds = _replay(folder, out, policy)
        case, allocations = referee.Case(folder), referee.read_allocations(out)
    faults = list(referee.violations(case, allocations))
    kills = policy in KILLERS and any(
        "true run time" in fault and not case.jobs[fault.partition(":")[0]].checkpointable for fault in faults
    )
    if refused := [fault for fault in faults if not (kills and "true run time" in fault)]:
        sys.exit("\n".join([f"The referee refuses {policy} on {variant.name}:", *refused[:20]]))
    if policy == "first-fit":  # Every gain is measured against the referee's own first fit.
        allocations = referee.baseline(case, False)
    judged = {} if kills else referee.figures(case, allocations)
    return (
        {key: value for key, value in own.items() if not isinstance(value, dict)}
        | judged
        | {
            "worst_five_minutes": max((s["worst_five_minutes"] for s in own["services"].values()), default=0),
            "kills_jobs": kills,
            "disagrees_on": [key for key, value in judged.items() if abs(own[key] - value) > 1e-4 * (1 + value)],
            "seconds": seconds,
            "source": digest,
        }
    )


def _replay(folder: Path, out: Path, policy: str) -> tuple[dict, float]:
    """Write the allocations to `out`, and give the replay's own figures and its CPU time."""
    if policy in MODES:
        summary = replay(folder, out, [f"--policy={policy}"])
        return summary["policies"][policy], summary["seconds"]
    # The command would also train forecasters and replay two other baselines, which takes far longer.
    began, case, named = time.process_time(), load_case(folder), POLICIES[policy]
    trace = simulate(case, named.policy(case), named.forecaster(case))
    write_allocations(trace, out / "allocations.csv")
    return asdict(replay_metrics(trace)), time.process_time() - began
