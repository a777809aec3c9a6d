"""What a long queue adds to the CPU time of `/health` and the overview: `python -m benchmarks.web`.

The real writer plans synthetic jobs on a made-up cluster, once with none waiting and once with 20,000. Each
request that is measured is the first after a cycle has been stored, so no cache could help it.
"""

import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi.testclient import TestClient

from benchmarks.tables import heading, row, verdict
from gpuplan.installation import Installation, open_installation
from gpuplan.model.units import HOUR
from gpuplan.web.app import create_app
from tests.installations import Clock, small_cluster
from tests.web.builders import cycle_on, job

WAITING, ROUNDS = 20_000, 5
NODES = (8, 256)
# The queue's page reads every job, and has no target.
MOST_RATIO = {"/health": 1.5, "/": 5, "/queue": None}


@contextmanager
def planned(nodes: int, waiting: int) -> Iterator[Installation]:
    """Jobs are small, short and of mixed kinds, which puts the most into a plan and its chart."""
    rng = random.Random(0)
    jobs = [
        job(
            f"team-{number % 20}/job-{number}",
            rng.choice([1, 1, 2, 4, 8]),
            kind=rng.choice(["training", "batch_inference", "quantization"]),
            limit_seconds=rng.choice([0.5, 1, 4]) * HOUR,
        )
        for number in range(waiting + 8 * nodes if waiting else 0)  # At most one starts on each GPU.
    ]
    with TemporaryDirectory() as folder:
        settings = small_cluster(Path(folder), nodes=[{"name": "node", "count": nodes, "gpus": 8}])
        with open_installation(settings, Clock()) as installation:
            cycle_on(installation, waiting=jobs, holdings={"chat": {"node-0": 2}})
            yield installation


def first_requests(installation: Installation, path: str) -> Iterator[float]:
    """The CPU seconds of one request after each new cycle."""
    client = TestClient(create_app(lambda: installation.settings, installation.clock), "http://localhost")
    client.get(path).raise_for_status()  # This compiles the templates.
    while True:
        _store_again(installation)
        began = time.process_time()
        client.get(path).raise_for_status()
        yield time.process_time() - began


def _store_again(installation: Installation) -> None:
    last = installation.journal.state("apply")
    assert last
    later = replace(last.context.snapshot, time=last.context.snapshot.time + 1)
    installation.journal.add_intent("apply", replace(last, context=replace(last.context, snapshot=later)), ())


def main() -> int:
    heading("GPUs", "Waiting", "Address", "CPU ms, idle", "CPU ms, with the queue", "Ratio")
    targets = {}
    for nodes in NODES:
        with planned(nodes, 0) as idle, planned(nodes, WAITING) as busy:
            client = TestClient(create_app(lambda: busy.settings, busy.clock), "http://localhost")
            waiting = client.get("/api/v1/status").json()["waiting_jobs"]
            targets[f"{WAITING:,} jobs or more wait for {8 * nodes:,} GPUs"] = waiting >= WAITING
            for path, most in MOST_RATIO.items():
                turns = zip(
                    range(ROUNDS), first_requests(idle, path), first_requests(busy, path), strict=False
                )
                _, without, with_queue = map(statistics.median, zip(*turns, strict=True))
                ratio, figures = with_queue / without, (f"{1000 * s:.0f}" for s in (without, with_queue))
                row(f"{8 * nodes:,}", f"{waiting:,}", f"`{path}`", *figures, f"{ratio:.1f}")
                if most:
                    targets[f"{path} on {8 * nodes:,} GPUs: {ratio:.1f} <= {most}"] = ratio <= most
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
