"""Forecasts for a cluster as it runs."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpuplan.domain.survival import SurvivalCurve
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.forecasting.run_time.hazards import chances
from gpuplan.forecasting.run_time.ledger import Ledger, Question, recent
from gpuplan.forecasting.run_time.model import RunTimeModel
from gpuplan.forecasting.run_time.profiles import Profile
from gpuplan.history.jobs import as_of


class RunTimeForecaster:
    """Starts from the job table as of `now`, and is told what happens next. `model` may be replaced."""

    def __init__(self, model: RunTimeModel | None, jobs: pd.DataFrame, now: Instant) -> None:
        self.model = model
        self._ledger = Ledger(recent(as_of(jobs, now)))

    def submitted(self, job: Submission) -> None:
        self._ledger.submit(job)

    def started(self, attempt: Attempt) -> None:
        self._ledger.record(attempt)

    def ended(self, attempt: Attempt) -> None:
        self._ledger.record(attempt)

    def forecast(self, jobs: Sequence[Submission], now: Instant) -> list[SurvivalCurve]:
        """Each job's whole curve, from its start on `job.gpus` GPUs. Its own age is left to the caller."""
        if not jobs:
            return []
        profiles = [Profile.of(job) for job in jobs]
        questions = [Question(job.id, job.submitted, p, now) for job, p in zip(jobs, profiles, strict=True)]
        hazards = (self.model or RunTimeModel()).hazards(profiles, self._ledger.evidence(questions))
        limits = np.array([profile.limit_seconds or math.inf for profile in profiles])
        return [SurvivalCurve(row) for row in chances(hazards, limits)]
