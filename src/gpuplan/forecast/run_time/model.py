"""The trained run-time model, and the forecaster that applies it to a cluster as it runs."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from pydantic import Field

from gpuplan.config.documents import Schema, validate
from gpuplan.config.parsing import read_document
from gpuplan.forecast.boosting import lightgbm, raw_scores, read_booster
from gpuplan.forecast.priors.arithmetic import BUILT_IN, Arithmetic
from gpuplan.forecast.priors.gpus import GpuTypes
from gpuplan.forecast.priors.run_time import Prior
from gpuplan.forecast.run_time.baseline import BIN_OF_CELL, BINS, baseline_hazards, bounded, chances
from gpuplan.forecast.run_time.correction import corrected, in_doubt
from gpuplan.forecast.run_time.features import COLUMNS, features
from gpuplan.forecast.run_time.history_index import (
    JobHistoryIndex,
    JobProfile,
    PeerQuery,
    recent,
)
from gpuplan.ingest.jobs import as_of
from gpuplan.model.errors import GpuplanError
from gpuplan.model.forecasts import SurvivalCurve
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.units import Floats, Instant

# Raise this whenever a column or the baseline changes its meaning: an older booster would misread them.
FORMAT = 2
MANIFEST_FILE, BOOSTER_FILE = "run-time.json", "run-time.booster.txt"

Parameters: TypeAlias = dict[str, int | float | str]


class Manifest(Schema):
    """All of a stored model but its booster."""

    format: Literal[1, 2] = 2
    parameters: Parameters = Field(default_factory=dict)
    codes: dict[str, dict[str, int]] = Field(default_factory=dict)
    # For each kind of arithmetic, the least and the most seconds that it gave a job in the training data.
    familiar: dict[str, tuple[float, float]] = Field(default_factory=dict)
    # For each bin, the log of a factor on the hazard of every job. It is 0 but for the longest bins.
    tail: tuple[float, ...] = Field(default=(0.0,) * BINS, min_length=BINS, max_length=BINS)
    # How much of the booster's correction is applied: 0 leaves the baseline as it is.
    blend: float = Field(default=0.0, ge=0, le=1)
    # The same for jobs that have arithmetic, where it differs.
    described_blend: float | None = Field(default=None, ge=0, le=1)
    # Those that the configuration described, which the model's priors go on using.
    gpu_types: GpuTypes = ()
    booster_sha256: str | None = None


@dataclass(frozen=True, slots=True)
class RunTimeModel:
    """A booster that corrects the baseline's curve in each bin of a job's run time.

    It has no booster if there was too little history, or if the booster lost to the baseline on recent jobs.

    It is stored as `MANIFEST_FILE` and LightGBM's own text. A model of format 1 forecasts as it always did,
    with release 0.1's arithmetic. A model keeps the `gpu_types` that it was trained with, so a change to them
    reaches the planner's forecasts with the next champion, or with the next step if there is none.
    """

    booster: lightgbm.Booster | None = None
    manifest: Manifest = field(default_factory=Manifest)

    @classmethod
    def untrained(cls, gpu_types: GpuTypes) -> "RunTimeModel":
        return cls(manifest=Manifest(gpu_types=gpu_types))

    @property
    def arithmetic(self) -> Arithmetic:
        own = Arithmetic(self.manifest.gpu_types, is_first_format=self.manifest.format == 1)
        return BUILT_IN if own == BUILT_IN else own

    def hazards(self, index: JobHistoryIndex, queries: Sequence[PeerQuery]) -> Floats:
        arithmetic = self.arithmetic
        profiles = [query.profile.under(arithmetic) for query in queries]
        evidence = index.evidence(queries, arithmetic)
        base = baseline_hazards([profile.prior for profile in profiles], evidence)
        trust = np.array([self._trust(profile.prior) for profile in profiles])
        hazards = bounded(base.hazards * np.exp(np.outer(trust, self.manifest.tail))[:, BIN_OF_CELL])
        if not self.booster:
            return hazards
        table = features(profiles, evidence, base, self.manifest.codes)
        shares = trust * [self._blend(profile.prior) for profile in profiles]
        if self.manifest.format == 1:
            # Its scores are the logs of factors on each bin's hazard.
            rows = table[:, :, : self.booster.num_feature()]
            scores = raw_scores(self.booster, np.concatenate(rows)).reshape(-1, BINS)
            return bounded(hazards * np.exp(scores * shares[:, None])[:, BIN_OF_CELL])
        asked, scores = in_doubt(base.hazards), np.zeros((len(profiles), BINS))
        if asked.any():
            scores[asked] = raw_scores(self.booster, table[asked])
        return bounded(corrected(hazards, scores, asked, shares))

    def _blend(self, prior: Prior) -> float:
        described = self.manifest.described_blend
        return described if prior.arithmetic and described is not None else self.manifest.blend

    def _trust(self, prior: Prior) -> float:
        """The share of the booster to use. Trees cannot extrapolate, so it fades beyond the jobs it saw."""
        if not prior.arithmetic:
            return 1.0
        least, most = self.manifest.familiar.get(prior.arithmetic, (math.inf, 0.0))
        return min(1.0, prior.median_seconds / least, most / prior.median_seconds)

    def parameters(self) -> Parameters:
        return self.manifest.parameters | {"blend": self.manifest.blend}

    def importance(self) -> dict[str, float]:
        """Each feature's share of the booster's gain, largest first."""
        gains: Counter[str] = Counter()
        if self.booster:
            for column, gain in zip(COLUMNS, self.booster.feature_importance("gain").tolist(), strict=False):
                gains[column.partition("__")[0]] += gain
        return {name: gain / (gains.total() or 1) for name, gain in gains.most_common()}

    def save(self, folder: Path) -> None:
        text = self.booster.model_to_string().encode() if self.booster else None
        digest = hashlib.sha256(text).hexdigest() if text else None
        manifest = self.manifest.model_copy(update={"booster_sha256": digest})
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if text:
                (folder / BOOSTER_FILE).write_bytes(text)
            (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
        except OSError as error:
            raise GpuplanError(f"{folder}: cannot save the model ({error.strerror}).") from None

    @classmethod
    def load(cls, folder: Path) -> "RunTimeModel":
        path = folder / MANIFEST_FILE
        document = read_document(path, parse_float=float)
        if document.get("format") not in range(1, FORMAT + 1):
            raise GpuplanError(
                f"{path}: has format {document.get('format')!r}, and this gpuplan reads up to {FORMAT}. "
                "Upgrade gpuplan, or run `gpuplan retrain`."
            )
        manifest = validate(Manifest, document, source=str(path))
        path, digest = folder / BOOSTER_FILE, manifest.booster_sha256
        try:
            return cls(read_booster(path, digest) if digest else None, manifest)
        except OSError as error:
            raise GpuplanError(f"{path}: cannot be read ({error.strerror}). Run `gpuplan retrain`.") from None
        except ValueError:
            raise GpuplanError(f"{path}: has changed since it was saved. Run `gpuplan retrain`.") from None


class RunTimeForecaster:
    """Forecasts run times for a cluster as it runs.

    It starts from the job table as of `now`, and is told what happens next. `model` may be replaced.
    """

    def __init__(self, model: RunTimeModel | None, jobs: pd.DataFrame, now: Instant) -> None:
        self.model = model
        self._index = JobHistoryIndex(recent(as_of(jobs, now)))

    def submitted(self, job: JobSpec) -> None:
        self._index.submit(job)

    def started(self, attempt: Attempt) -> None:
        self._index.record(attempt)

    def ended(self, attempt: Attempt) -> None:
        self._index.record(attempt)

    def forecast(self, jobs: Sequence[JobSpec], now: Instant) -> list[SurvivalCurve]:
        """Each job's whole curve, from its start on `job.gpus` GPUs. Its own age is left to the caller."""
        return self._curves([PeerQuery(job.id, job.submitted, JobProfile.of(job), now) for job in jobs])

    def forecast_shared(self, queries: Sequence[PeerQuery]) -> list[SurvivalCurve]:
        """A curve for each query's job, which also serves the like jobs that were submitted with it.

        No job is its own peer. But the jobs of an array tell the most about each other, so all of them count.
        """
        return self._curves(self._index.shared(queries))

    def _curves(self, queries: Sequence[PeerQuery]) -> list[SurvivalCurve]:
        if not queries:
            return []
        profiles = [query.profile for query in queries]
        hazards = (self.model or RunTimeModel()).hazards(self._index, queries)
        limits = np.array([profile.limit_seconds or math.inf for profile in profiles])
        return [SurvivalCurve(row) for row in chances(hazards, limits)]
