"""How often the drift check raises an alarm, on synthetic history that is steady and that shifts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import as_of, to_instants
from gpuplan.model.units import DAY, HOUR, WEEK, Instant
from gpuplan.simulation.synthetic.demand import synthetic_demand
from gpuplan.simulation.synthetic.jobs import synthetic_jobs
from gpuplan.training.drift import Drift, recent_score
from gpuplan.training.learners import Learner, demand_learner, run_time_learner
from gpuplan.training.retraining import hold_trial

SEEDS = range(10)
FIRST_TRAINING = pd.Timestamp("2026-03-02T12:01Z").timestamp()
STEADY_DAYS, SHIFTED_DAYS = (1, 1.5, 3, 5, 7), (1.5,)
SETTINGS = Settings.model_validate(
    {
        "nodes": [{"name": "node", "count": 3, "gpus": 8}],
        "services": [{"name": "chat", "min_gpus": 1, "max_gpus": 8, "swap_cap": 2}],
    }
)


def jobs(seed: int, trained: Instant, now: Instant, factor: float) -> Learner[Any]:
    table = synthetic_jobs(SETTINGS, trained - 4 * WEEK, now, seed)
    table.loc[to_instants(table["submitted"]) > trained, "run_seconds"] *= factor
    return run_time_learner(as_of(table, now), "synthetic")


def demand(seed: int, trained: Instant, now: Instant, factor: float) -> Learner[Any]:
    table = synthetic_demand(SETTINGS, trained - 4 * WEEK, now, seed)
    table.loc[to_instants(table["time"]) > trained, "gpus"] *= factor
    return demand_learner(table, "synthetic", SETTINGS)


def checks(
    history: Callable[..., Learner[Any]], shifts: tuple[float, ...], seed: int
) -> Iterator[dict[str, object]]:
    # Each seed is trained at another hour and on another day of the week.
    trained = FIRST_TRAINING + seed * 29 * HOUR
    until = partial(history, seed, trained)
    learner = until(trained, 1)
    promised, model = hold_trial(learner, None).summaries["candidate"], learner.train(learner.known_at)
    for factor in (1, *shifts):
        for days in STEADY_DAYS if factor == 1 else SHIFTED_DAYS:
            observed = recent_score(until(trained + days * DAY, factor), model, learner.known_at)
            drift = Drift(learner.forecaster, learner.score_format, promised, observed)
            yield {
                "forecaster": drift.forecaster,
                "factor": factor,
                "checks": 1,
                "judged": drift.judged,
                "alarms": drift.found,
            }


def main() -> None:
    cases = ((jobs, (0.5, 2.0)), (demand, (0.67, 1.5)))
    rows = [row for history, shifts in cases for seed in SEEDS for row in checks(history, shifts, seed)]
    print(pd.DataFrame(rows).groupby(["forecaster", "factor"]).sum().to_string())


if __name__ == "__main__":
    main()
