"""What a cluster's own jobs, and the model trained on them, say of the arithmetic.

The forecast is made once, at the size and GPU type that most peers ran on, and arithmetic carries it to the
others. So a trained model never reorders sizes or types, and does not learn how well a site's jobs scale. It
starts from the planner's wide prior, so a few peers can widen an estimate's range.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import pandas as pd

from gpuplan.forecast.estimates.estimate import LEVELS, Range
from gpuplan.forecast.estimates.ranges import Measured
from gpuplan.forecast.estimates.request import TOKENS, GpuOffer, Work
from gpuplan.forecast.priors.description import RANGES, Description
from gpuplan.forecast.priors.gpus import REFERENCE, Gpu, GpuTypes, find_gpu
from gpuplan.forecast.run_time.history_index import profiles, recent
from gpuplan.forecast.run_time.model import RunTimeForecaster, RunTimeModel
from gpuplan.ingest.jobs import as_of
from gpuplan.model.jobs import JobSpec
from gpuplan.model.units import WEEK, Instant

# Curves end at 194 days, so a longer job is judged by a part of its tokens.
LONGEST_ASKED = WEEK


@dataclass(frozen=True, slots=True)
class SimilarJobs:
    """Jobs with the same kind of arithmetic, and the size and GPUs that most of them ran on."""

    jobs: pd.DataFrame
    team: str | None
    completed: int
    gpus: int
    stated: Gpu | None
    actual: Gpu

    @property
    def measured(self) -> Measured:
        """The GPU type and size that the peers vouch for. Their forecast holds for models of any size."""
        return Measured((self.actual,), RANGES["params_b"], self.gpus)

    def factors(self, work: Work, model: RunTimeModel, now: Instant) -> Range:
        """The forecast's quantiles for this work, as multiples of its arithmetic.

        The job is described as the peers were. If they named no GPU, its speed is in their run times already.
        """
        share = min(1.0, LONGEST_ASKED / work.seconds(self.stated or REFERENCE, self.gpus))
        said = {name: value for name, value in asdict(work.description).items() if value is not None}
        said |= {name: share * said[name] for name in TOKENS[work.kind] if name in said}
        part = Work(work.method, Description.read(said))  # The forecaster knows of no shape.
        said |= {"gpu_type": self.stated.name if self.stated else ""}
        job = JobSpec("", self.gpus, submitted=now, kind=work.kind, team=self.team or "", description=said)
        [curve] = RunTimeForecaster(model, self.jobs, now).forecast([job], now)
        return Range(*map(curve.quantile, LEVELS)).times(1 / part.seconds(self.actual, self.gpus))


def find_peers(
    work: Work,
    jobs: pd.DataFrame,
    team: str | None,
    pools: Sequence[GpuOffer],
    gpu_types: GpuTypes,
    now: Instant,
) -> SimilarJobs | None:
    """The team's jobs with this kind of arithmetic, or every team's if it has completed none. Else None."""
    jobs = recent(as_of(jobs, now))
    read = profiles(jobs)
    found = {name: find_gpu(name, gpu_types) for name in {profile.named_gpu for profile in read}}
    jobs = jobs.assign(gpu_type=[gpu.name if (gpu := found[profile.named_gpu]) else "" for profile in read])
    jobs = jobs.loc[[profile.prior.arithmetic == work.kind for profile in read]]
    if not team or not (jobs["team"].eq(team) & jobs["outcome"].eq("completed")).any():
        team = None
    jobs = jobs[jobs["team"].eq(team).fillna(False)] if team else jobs.assign(team="")
    completed = jobs[jobs["outcome"] == "completed"].astype(object).fillna({"pool": ""})
    if completed.empty:
        return None
    types = {offer.pool: offer.known for offer in pools}
    only_type = pools[0].known if len(set(types.values())) == 1 else None
    places = Counter(zip(completed["gpus"], completed["gpu_type"], completed["pool"], strict=True))
    [((gpus, stated, pool), _)] = places.most_common(1)
    # The question is how long the work takes, and a job that gave up shows only that it takes longer.
    outcomes = jobs["outcome"].mask(jobs["outcome"].isin(("failed", "cancelled")), "preempted")
    jobs = jobs.assign(kind=work.kind, outcome=outcomes)
    named = find_gpu(stated, gpu_types)
    actual = named or types.get(pool, only_type) or REFERENCE
    return SimilarJobs(jobs, team, len(completed), int(gpus), named, actual)
