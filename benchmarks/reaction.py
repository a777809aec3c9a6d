"""From an event to its action, on a real Kubernetes control plane: `python -m benchmarks.reaction`.

The cluster has 200 made-up GPUs and 1,000 queued synthetic jobs, and full solves run throughout. Each event
is the end of a job's pod. Its action is the start of another job, as the audit log records it once that
job's pods have been pinned to their nodes.
"""

import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.tables import heading, row, verdict
from gpuplan.config.settings import Settings
from gpuplan.installation import Installation, open_installation
from gpuplan.storage.audit import read_audit
from tests.live.kubernetes_rig import BIN, Cluster, until

NODES, QUEUED, EVENTS = [f"node-{number}" for number in range(25)], 1000, 40
# An ending that leads to no start counts as taking this many seconds.
PATIENCE = 30.0
SOLVE_FOR_EVER = """
import os, sys
from pathlib import Path
from gpuplan.config.settings import Settings
from gpuplan.installation import open_installation
from gpuplan.training.champions import Models
from gpuplan.controller.solving import propose
os.nice(10)  # As `up` runs its flows.
with open_installation(Settings.load(Path(sys.argv[1]))) as installation:
    while True:
        propose(installation, Models())
"""


def fill(rig: Cluster, rng: random.Random) -> None:
    rig.reset(NODES)
    for number in range(QUEUED + 250):
        says = {"kind": "training", "params_b": rng.choice([1, 7]), "tokens": 10 ** rng.uniform(7, 9)}
        rig.submit(f"job-{number}", rng.choice([1, 1, 2, 4, 8]), says=says)


def starts_since(installation: Installation, since: float) -> list[tuple[str, float]]:
    entries = read_audit(installation.engine, since - 60)
    return [(e.subject, e.applied) for e in entries if e.action == "start" and (e.applied or 0) > since]


def reaction_seconds(rig: Cluster, installation: Installation, rng: random.Random) -> list[float]:
    running = [job.partition("/")[2] for job, _ in until(lambda: starts_since(installation, 0), 300)]
    until(lambda: all(rig.gpus_of(job) for job in running), 300)
    seconds = []
    for job in rng.sample(running, EVENTS):
        time.sleep(rng.uniform(2, 5))  # So that events fall anywhere between two polls.
        ended = time.time()
        rig.finish(job)
        while not (starts := starts_since(installation, ended)) and time.time() < ended + PATIENCE:
            time.sleep(0.1)
        seconds.append(starts[0][1] - ended if starts else PATIENCE)
    return seconds


def main() -> int:
    if not (BIN / "kube-apiserver").exists():
        print("Skipped: `make test-clusters` installs the Kubernetes programs that this needs.")
        return 0
    rng, over = random.Random(0), threading.Event()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        rig = Cluster(Path(folder))
        stack.callback(rig.stop)
        stack.callback(over.set)
        rig.open()
        fill(rig, rng)
        threading.Thread(target=rig.play_kubelets, args=[over], daemon=True).start()
        config = rig.configure(Path(folder), nodes=[{"name": "node", "count": len(NODES), "gpus": 8}])
        installation = stack.enter_context(open_installation(Settings.load(config)))
        children = []
        for program in (["-m", "gpuplan.controller.loop"], ["-c", SOLVE_FOR_EVER]):
            children.append(stack.enter_context(subprocess.Popen([sys.executable, *program, config])))
            stack.callback(children[-1].kill)
        seconds = reaction_seconds(rig, installation, rng)
        was_solving = children[1].poll() is None and installation.journal.last_solve() is not None
        queued = len(installation.journal.last_cycle("apply").context.snapshot.waiting)
    p95 = statistics.quantiles(seconds, n=20, method="inclusive")[-1]
    heading("Events", "Jobs still queued", "Median, s", "P95", "Longest")
    row(str(EVENTS), f"{queued:,}", *(f"{s:.1f}" for s in (statistics.median(seconds), p95, max(seconds))))
    is_loaded = was_solving and queued >= QUEUED
    return verdict({f"P95 {p95:.1f} s <= 3": p95 <= 3, "the queue and the solves lasted": is_loaded})


if __name__ == "__main__":
    sys.exit(main())
