"""The report on a million stored synthetic jobs, beside 100,000. The last 1% have utilization samples."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.tables import heading, row, verdict
from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import to_instants
from gpuplan.model.units import WEEK
from gpuplan.reports.usage.generate import PAGE, write_report
from gpuplan.simulation.synthetic.demand import synthetic_demand
from gpuplan.simulation.synthetic.jobs import synthetic_jobs
from gpuplan.simulation.synthetic.usage import job_samples
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from gpuplan.storage.utilization import Utilization

START = 1_600_000_000
CLUSTER = {
    "nodes": [{"name": "node", "count": 256, "gpus": 8}],
    "pools": [{"gpu_type": "A100", "price": 1.5}],
    "services": [{"name": "chat", "max_gpus": 256, "swap_cap": 32}],
}


def store(settings, count, sampled):
    weeks = 1.2 * count / len(synthetic_jobs(settings, START, START + WEEK))
    jobs = synthetic_jobs(settings, START, START + weeks * WEEK).head(count)
    assert len(jobs) == count
    jobs["ran_on"] = [f"node-{number % 256}={gpus}" for number, gpus in enumerate(jobs["gpus"])]
    end = to_instants(jobs["submitted"]).max()
    with open_database(settings) as engine:
        History(engine, "synthetic").add_jobs(jobs)
        History(engine, "synthetic").add_demand(synthetic_demand(settings, START, end, 0))
        return Utilization(engine, "synthetic").add(job_samples(jobs.tail(sampled), 0, end))


def measure(count):
    with TemporaryDirectory() as folder:
        settings = Settings.model_validate(CLUSTER | {"state_dir": folder})
        samples = store(settings, count, count // 100)
        started = time.process_time()
        write_report(settings, Path(folder))
        seconds, megabytes = time.process_time() - started, Path(folder, PAGE).stat().st_size / 1e6
    row(f"{count:,}", f"{samples:,}", f"{seconds:.1f}", f"{megabytes:.1f}")
    return seconds, megabytes


def main():
    heading("Jobs", "Samples", "CPU seconds", "Page, MB")
    (small, _), (large, megabytes) = measure(100_000), measure(1_000_000)
    return verdict(
        {
            f"At most 12 times as long: {large / small:.1f}": large <= 12 * small,
            "The page is under 15 MB": megabytes < 15,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
