from dataclasses import dataclass
from datetime import UTC, datetime

import yaml

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import as_of
from gpuplan.model.units import WEEK
from gpuplan.simulation.synthetic.jobs import synthetic_jobs
from gpuplan.training.learners import run_time_learner

RUN_TIME, DEMAND = "gpuplan-run-time-synthetic", "gpuplan-demand-synthetic"
MONDAY_NOON = datetime(2026, 3, 2, 12, 1, tzinfo=UTC).timestamp()


@dataclass
class Clock:
    now: float = MONDAY_NOON

    def __call__(self):
        return self.now


def small_cluster(state_dir, **changes):
    return Settings.model_validate(
        {
            "state_dir": state_dir,
            "nodes": [{"name": "node", "count": 3, "gpus": 8}],
            "services": [{"name": "chat", "min_gpus": 1, "max_gpus": 8, "swap_cap": 2}],
            "planning": {"time_limit_seconds": 1},
        }
        | changes
    )


def config_of(settings, folder):
    """Write the settings to a configuration file, and return its path."""
    path = folder / "gpuplan.yaml"
    path.write_text(yaml.safe_dump(settings.model_dump(mode="json", exclude_defaults=True)))
    return path


def learner_at(installation, now):
    jobs = synthetic_jobs(installation.settings, MONDAY_NOON - 4 * WEEK, now)
    return run_time_learner(as_of(jobs, now), "synthetic")
