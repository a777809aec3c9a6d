"""Estimates from all that there is: arithmetic, and an installation's pools, history and champion."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuplan.config.settings import Settings
from gpuplan.domain.units import Instant
from gpuplan.forecasting.estimating.correction import Correction, Experience, without_history
from gpuplan.forecasting.estimating.estimate import Estimate, Inquiry, estimate
from gpuplan.forecasting.estimating.offers import Offer, choose_offers, pool_offers


def answer(inquiry: Inquiry, settings: Settings | None, clock: Callable[[], Instant] = time.time) -> Estimate:
    """It creates no state, and never looks at the cluster."""
    pools = pool_offers(settings) if settings else []
    offers = choose_offers(pools, inquiry.gpu_types, inquiry.price)
    learned = None
    if settings and (settings.database.url or (settings.state_dir / "gpuplan.db").exists()):
        learned = _learn(inquiry, settings, pools, clock)
    correction, warnings = learned or (without_history(inquiry.work), [])
    return estimate(inquiry, offers, correction, settings.currency if settings else None, warnings)


def _learn(
    inquiry: Inquiry, settings: Settings, pools: Sequence[Offer], clock: Callable[[], Instant]
) -> tuple[Correction, list[str]] | None:
    # These take seconds to import, and arithmetic needs none of them.
    from gpuplan.forecasting.estimating.peers import find_peers
    from gpuplan.runtime.installation import open_installation
    from gpuplan.runtime.models import CONTEXT, Models, job_origin, load_models
    from gpuplan.storage.history import History

    work, now = inquiry.work, clock()
    with open_installation(settings, clock, read_only=True) as installation:
        history = History(installation.engine, job_origin(installation))
        jobs = history.jobs(now - CONTEXT)
        peers = find_peers(work, history.jobs() if jobs.empty else jobs, inquiry.team, pools, now)
        if not peers:
            return None
        jobs_only = replace(installation, settings=settings.model_copy(update={"services": ()}))
        models = load_models(jobs_only) if (settings.state_dir / "mlflow").exists() else Models()
    champion = models.run_time
    label = champion.label if champion.model else None
    experience = Experience(history.origin, peers.completed, peers.team, label)
    return Correction(peers.factors(work, champion.model, now), experience), models.warnings
