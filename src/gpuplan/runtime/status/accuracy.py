"""What the last drift check measured, kept for those who only read the database."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuplan.domain.units import Instant
from gpuplan.reporting.status import Accuracy
from gpuplan.storage.journal import Journal

if TYPE_CHECKING:  # It loads MLflow, which a reader does not need.
    from gpuplan.runtime.drift import Drift


def store_accuracy(journal: Journal, drifts: Iterable["Drift"], now: Instant) -> None:
    journal.put("accuracy", [_accuracy(drift, now).model_dump() for drift in drifts])


def read_accuracy(journal: Journal) -> list[Accuracy]:
    return [Accuracy.model_validate(stored) for stored in journal.get("accuracy") or ()]


def _accuracy(drift: "Drift", now: Instant) -> Accuracy:
    def worded(error: float) -> str | None:
        return drift.wording.miss(error) if math.isfinite(error) else None

    coverage = drift.observed.p90_coverage
    return Accuracy(
        time=now,
        forecaster=drift.forecaster,
        miss=worded(drift.observed.error),
        trial_miss=worded(drift.promised.error),
        p90_coverage=coverage if math.isfinite(coverage) else None,
        drifted=drift.found if drift.judged else None,
    )
