"""What each service must hold, and the price of its shortfall.

It holds an upper quantile of its demand, early enough to ramp and warm up. The price follows from the share
of demand that it must serve, so that nobody tunes weights.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import QUANTILE_LEVELS, DemandForecast
from gpuplan.model.services import smooth
from gpuplan.model.snapshot import ServiceUsage
from gpuplan.model.units import DAY, MINUTE, WEEK, Floats, Instant, Ints
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from gpuplan.scheduler.state import ServiceRecord


@dataclass(frozen=True, slots=True, eq=False)
class ServiceTarget:
    """The GPUs that one service should hold from now on.

    `quantiles` and `floor` have a row for each step from the current one. No job may cut into `floor`. It
    falls as far as `recall_floor` while jobs that can be stopped hold the difference. `ceiling` is the
    most that it could conceivably need now, and it takes idle GPUs up to that.
    """

    service: ServiceSettings
    penalty: float
    quantiles: Floats
    floor: Ints
    recall_floor: Ints
    ceiling: int
    warning: str | None = None

    @property
    def firm(self) -> Ints:
        """What a job that cannot be stopped may not cut into."""
        return np.maximum(self.floor, self.service.unlent_gpus)

    def with_recallable(self, gpus: int) -> "ServiceTarget":
        """The target when jobs that can be stopped hold that many GPUs, which stand in for its own."""
        gpus -= gpus % self.service.replica_gpus
        return replace(self, floor=np.maximum(self.floor - gpus, self.recall_floor))


def service_target(
    service: ServiceSettings,
    forecast: DemandForecast,
    step_start: Instant,
    penalty: float,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> ServiceTarget:
    step = forecast.step_seconds
    first = min(max(int((step_start + step / 2 - forecast.start) // step), 0), len(forecast.quantiles) - 1)
    warmup_steps = service.warmup_minutes * MINUTE / step

    def holding(level: float) -> Ints:
        return smooth(
            _ahead(forecast.quantile(level)[first:], math.ceil(warmup_steps)),
            min_gpus=service.min_gpus,
            max_gpus=service.max_gpus,
            swap_cap=service.swap_cap,
            replica_gpus=service.replica_gpus,
            swap_cost_steps=warmup_steps,
        )

    # One more GPU is worth holding while the chance of needing it, times the penalty, beats lending it.
    floor = holding(max(0.5, 1 - 1 / penalty))
    recall_share = min(parameters.recall_share + warmup_steps, 1)
    recall_floor = np.minimum(
        floor, holding(max(parameters.recall_quantile, 1 - 1 / (penalty * recall_share)))
    )
    quantiles = np.minimum(forecast.quantiles[first:], service.max_gpus)
    if service.replica_gpus > 1:  # A job that takes one GPU of a replica's takes the use of them all.
        quantiles = np.ceil(quantiles / service.replica_gpus) * service.replica_gpus
    ceiling = max(int(holding(QUANTILE_LEVELS[-1])[0]), service.unlent_gpus)
    return ServiceTarget(service, penalty, quantiles, floor, recall_floor, ceiling, forecast.warning)


def _ahead(demand: Floats, steps: int) -> Floats:
    if not steps:
        return demand
    padded = np.pad(demand, (0, steps), mode="edge")
    return np.asarray(np.lib.stride_tricks.sliding_window_view(padded, steps + 1).max(axis=1))


def effective_penalty(
    service: ServiceSettings,
    records: Mapping[str, ServiceRecord],
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> float:
    """What an unmet GPU-hour of this service costs now, in GPU-hours of work at priority 1."""
    debt = records.get(service.name, ServiceRecord()).debt
    return float(
        parameters.penalty_per_allowance
        / allowance(service, parameters)
        * 2 ** (debt / parameters.days_of_debt_per_doubling)
    )


def record_step(
    settings: Settings,
    records: Mapping[str, ServiceRecord],
    readings: Mapping[str, ServiceUsage],
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> dict[str, ServiceRecord]:
    updated = {service.name: records.get(service.name, ServiceRecord()) for service in settings.services}
    for service in settings.services:
        if reading := readings.get(service.name):
            updated[service.name] = _record(
                service, updated[service.name], reading, settings.step_seconds, parameters
            )
    return updated


def _record(
    service: ServiceSettings,
    record: ServiceRecord,
    reading: ServiceUsage,
    step: float,
    parameters: SchedulerParameters,
) -> ServiceRecord:
    weight = max(1 / (record.steps_seen + 1), step / WEEK)
    mean_demand = record.mean_demand + weight * (reading.wanted - record.mean_demand)
    # A first night's demand is no measure of a day's, and would make a small miss look huge.
    allowed = allowance(service, parameters) * max(mean_demand, service.max_gpus / 10)
    debt = (
        record.debt
        + (reading.unmet - parameters.allowance_aim * allowance(service, parameters) * reading.wanted)
        / allowed
        * step
        / DAY
    )
    doublings = min(
        max(debt / parameters.days_of_debt_per_doubling, parameters.least_doublings),
        parameters.most_doublings,
    )
    return ServiceRecord(mean_demand, record.steps_seen + 1, doublings * parameters.days_of_debt_per_doubling)


def allowance(service: ServiceSettings, parameters: SchedulerParameters) -> float:
    return max(1 - service.served, parameters.least_allowance)
