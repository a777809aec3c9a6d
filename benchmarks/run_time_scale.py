"""Training on a million synthetic jobs, beside 100,000: at most 12 times the CPU time, and under 4 GB."""

import resource
import sys
import time

from gpuplan.config.settings import Settings
from gpuplan.forecast.run_time.training import train
from gpuplan.ingest.jobs import to_instants
from gpuplan.model.units import WEEK
from gpuplan.simulation.synthetic.jobs import synthetic_jobs

SETTINGS = Settings.model_validate({"nodes": [{"name": "node", "count": 512, "gpus": 8}]})


def history(count):
    weeks = 1.2 * count / len(synthetic_jobs(SETTINGS, 0, WEEK))
    jobs = synthetic_jobs(SETTINGS, 0, weeks * WEEK).head(count)
    assert len(jobs) == count
    return jobs


def seconds_to_train(jobs):
    started = time.process_time()
    train(jobs, to_instants(jobs["submitted"]).max())
    return time.process_time() - started


def main():
    small, large = (seconds_to_train(history(count)) for count in (100_000, 1_000_000))
    peak = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )
    print(f"100,000 jobs: {small:.1f} s. A million: {large:.1f} s, {large / small:.1f} times as long.")
    print(f"Peak memory, with the making of the jobs: {peak:.1f} GB")
    return None if large <= 12 * small and peak < 4 else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
