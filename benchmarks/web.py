"""What a long queue adds to the CPU time of `/health` and the pages: `python -m benchmarks.web`.

The real writer plans synthetic jobs on a made-up cluster, once with no job at all and once with 20,000 left
waiting. Each has a real server process. Every request is that address's first since a cycle was stored, so no
cache could help it.
"""

import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from benchmarks.tables import heading, row, verdict
from gpuplan.controller.supervision.servers import free_port
from gpuplan.installation import open_installation
from gpuplan.model.jobs import JobSpec
from gpuplan.model.units import HOUR
from gpuplan.storage.journal import Journal
from tests.harness import call, eventually
from tests.installations import config_of, small_cluster
from tests.web.builders import cycle_on, job

WAITING, ROUNDS = 20_000, 15
NODES = (8, 256)
# The queue's page reads every job, and has no target.
MOST_RATIO = {"/health": 1.5, "/": 5, "/queue": None}


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int
    journal: Journal

    def status(self) -> dict[str, int] | None:
        with suppress(httpx.TransportError):
            return call(self.port, "/api/v1/status").json()
        return None

    def after_a_cycle(self) -> Counter[str]:
        """Store the last cycle as a newer one, and give the server's CPU seconds for each address."""
        last = self.journal.last_cycle("apply")
        assert last
        context = replace(last.context, snapshot=replace(last.context.snapshot, time=time.time()))
        self.journal.add_intent("apply", replace(last, context=context), ())
        seconds = Counter[str]()
        for path in MOST_RATIO:
            before = sum(self.process.cpu_times()[:2])
            call(self.port, path)
            seconds[path] = sum(self.process.cpu_times()[:2]) - before
        return seconds


def synthetic_queue(count: int) -> list[JobSpec]:
    """Jobs are small, short and of mixed kinds, which puts the most into a plan and its chart."""
    rng = random.Random(0)
    return [
        job(
            f"team-{number % 20}/job-{number}",
            rng.choice([1, 1, 2, 4, 8]),
            submitted=time.time() - 60,
            kind=rng.choice(["training", "batch_inference", "quantization"]),
            limit_seconds=rng.choice([0.5, 1, 4]) * HOUR,
        )
        for number in range(count)
    ]


@contextmanager
def serving(nodes: int, jobs: int) -> Iterator[Server]:
    with TemporaryDirectory() as folder:
        cluster = {"nodes": [{"name": "node", "count": nodes, "gpus": 8}], "web": {"port": free_port()}}
        # The heartbeat must stay fresh for as long as this runs.
        settings = small_cluster(Path(folder), **cluster, schedule={"watchdog_minutes": 120})
        command = [sys.executable, "-m", "gpuplan.web", config_of(settings, Path(folder))]
        with open_installation(settings) as installation, subprocess.Popen(command) as process:
            try:
                cycle_on(installation, waiting=synthetic_queue(jobs), holdings={"chat": {"node-0": 2}})
                server = Server(psutil.Process(process.pid), settings.web.port, installation.journal)
                eventually(server.status)
                server.after_a_cycle()  # The first requests compile the templates.
                yield server
            finally:
                process.terminate()


def main() -> int:
    heading("GPUs", "Running", "Waiting", "Address", "CPU ms, with no jobs", "CPU ms, with these", "Ratio")
    targets = {}
    for nodes in NODES:
        gpus, without, with_jobs = 8 * nodes, Counter[str](), Counter[str]()
        # At most one job starts on each GPU.
        with serving(nodes, 0) as idle, serving(nodes, WAITING + gpus) as busy:
            waiting = eventually(busy.status)["waiting_jobs"]
            for _ in range(ROUNDS):
                without.update(idle.after_a_cycle())
                with_jobs.update(busy.after_a_cycle())
        for path, most in MOST_RATIO.items():
            ratio = with_jobs[path] / without[path]
            counts = (f"{count:,}" for count in (gpus, WAITING + gpus - waiting, waiting))
            means = (f"{1000 * seconds[path] / ROUNDS:,.0f}" for seconds in (without, with_jobs))
            row(*counts, f"`{path}`", *means, f"{ratio:.1f}")
            if most:
                targets[f"{path} on {gpus:,} GPUs: {ratio:.1f} <= {most}"] = ratio <= most
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
