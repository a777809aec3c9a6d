"""From a service's stated target to the price of its shortfall, so that nobody tunes weights."""

from collections.abc import Mapping

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.control.memory import ServiceRecord
from gpuplan.domain.snapshot import Reading
from gpuplan.domain.units import DAY, WEEK

# An unmet GPU-hour first costs this many GPU-hours of batch work, over the share that may go unserved.
PENALTY_PER_ALLOWANCE = 0.2
# Steering at the target itself would miss it half of the time.
AIM = 0.7
DAYS_OF_DEBT_PER_DOUBLING = 3.0
LEAST_DOUBLINGS, MOST_DOUBLINGS = -1.0, 4.0
LEAST_ALLOWANCE = 1e-5


def effective_penalty(service: ServiceSettings, records: Mapping[str, ServiceRecord]) -> float:
    """What an unmet GPU-hour of this service costs now, in GPU-hours of work at priority 1."""
    debt = records.get(service.name, ServiceRecord()).debt
    return float(PENALTY_PER_ALLOWANCE / allowance(service) * 2 ** (debt / DAYS_OF_DEBT_PER_DOUBLING))


def record_step(
    settings: Settings, records: Mapping[str, ServiceRecord], readings: Mapping[str, Reading]
) -> dict[str, ServiceRecord]:
    updated = {service.name: records.get(service.name, ServiceRecord()) for service in settings.services}
    for service in settings.services:
        if reading := readings.get(service.name):
            updated[service.name] = _record(service, updated[service.name], reading, settings.step_seconds)
    return updated


def _record(service: ServiceSettings, record: ServiceRecord, reading: Reading, step: float) -> ServiceRecord:
    weight = max(1 / (record.steps_seen + 1), step / WEEK)
    mean_demand = record.mean_demand + weight * (reading.wanted - record.mean_demand)
    # A first night's demand is no measure of a day's, and would make a small miss look huge.
    allowed = allowance(service) * max(mean_demand, service.max_gpus / 10)
    debt = record.debt + (reading.unmet - AIM * allowance(service) * reading.wanted) / allowed * step / DAY
    doublings = min(max(debt / DAYS_OF_DEBT_PER_DOUBLING, LEAST_DOUBLINGS), MOST_DOUBLINGS)
    return ServiceRecord(mean_demand, record.steps_seen + 1, doublings * DAYS_OF_DEBT_PER_DOUBLING)


def allowance(service: ServiceSettings) -> float:
    return max(1 - service.served, LEAST_ALLOWANCE)
