from dataclasses import dataclass
from datetime import UTC, datetime

from gpuplan.config.settings import Settings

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
