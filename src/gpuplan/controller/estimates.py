"""Estimates for `gpuplan estimate` and the API: arithmetic, corrected by an installation's history."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuplan.config.settings import Settings
from gpuplan.forecast.estimates.estimate import (
    Estimate,
    Experience,
    PriorCorrection,
    estimate,
    without_history,
)
from gpuplan.forecast.estimates.request import EstimateRequest, GpuOffer, choose_offers, pool_offers
from gpuplan.model.errors import GpuplanError, InputError
from gpuplan.model.units import Instant


def estimate_job(
    request: EstimateRequest,
    settings: Settings | None,
    clock: Callable[[], Instant] = time.time,
    only_team: str | None = None,
) -> Estimate:
    """Estimate a job's time, memory and cost. This creates no state, and never looks at the cluster.

    With `only_team`, it is as if the history held no other team's jobs.
    """
    pools = pool_offers(settings) if settings else []
    offers = choose_offers(pools, request.gpu_types, request.price, settings.gpu_types if settings else ())
    learned = None
    if settings and (settings.database.url or (settings.state_dir / "gpuplan.db").exists()):
        try:
            learned = _learn_from_history(request, settings, pools, clock, only_team)
        except InputError as error:  # The installation is at fault, and not the request.
            raise GpuplanError(str(error)) from error
    correction, warnings = learned or (without_history(request.work), [])
    return estimate(request, offers, correction, settings.currency if settings else None, warnings)


def _learn_from_history(
    request: EstimateRequest,
    settings: Settings,
    pools: Sequence[GpuOffer],
    clock: Callable[[], Instant],
    only_team: str | None,
) -> tuple[PriorCorrection, list[str]] | None:
    """The correction from the last 12 weeks' jobs, or from all if those have none. None without peers."""
    # These take seconds to import, and arithmetic needs none of them.
    from gpuplan.controller.status.team_wording import WITHHELD
    from gpuplan.forecast.estimates.peers import find_peers
    from gpuplan.forecast.refresh import LOOKBACK
    from gpuplan.forecast.run_time import RunTimeModel
    from gpuplan.installation import open_installation
    from gpuplan.storage.history import History
    from gpuplan.training.champions import Models, load_models, origin_of

    work, now = request.work, clock()
    with open_installation(settings, clock, read_only=True) as installation:
        history = History(installation.engine, origin_of(installation, "run-time"))
        for since in (now - LOOKBACK, None):
            jobs = history.jobs(since)
            if only_team is not None:
                jobs = jobs[jobs["team"].eq(only_team).fillna(False)]
            if not jobs.empty:
                break
        peers = find_peers(work, jobs, request.team, pools, settings.gpu_types, now)
        if not peers:
            return None
        jobs_only = replace(installation, settings=settings.model_copy(update={"services": ()}))
        has_mlflow = settings.mlflow.url or (settings.state_dir / "mlflow").exists()
        models = load_models(jobs_only) if has_mlflow else Models()
    champion = models.run_time
    label = champion.label if champion.model else None
    experience = Experience(history.origin, peers.completed, peers.team, label)
    warnings = models.warnings
    if only_team is not None and models.failures:  # They quote MLflow's error.
        warnings = [f"The run-time model cannot be loaded. {WITHHELD}"]
    model = champion.model or RunTimeModel.untrained(settings.gpu_types)
    return PriorCorrection(peers.factors(work, model, now), peers.measured, experience), warnings
