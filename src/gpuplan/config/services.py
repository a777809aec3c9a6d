"""How a real-time inference service is configured."""

from typing import Annotated, Any, Self
from zoneinfo import available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from gpuplan.config.documents import Section
from gpuplan.domain.cluster import DEFAULT_POOL


def _from_percent(given: Any) -> Any:
    if isinstance(given, str) and given.strip().endswith("%"):
        return float(given.strip().removesuffix("%")) / 100
    return given


def _check_share(share: float) -> float:
    if not 0 <= share <= 1:
        raise ValueError("must be a percentage such as 99.5%, or a number from 0 to 1")
    return share


def _check_zone(name: str) -> str:
    if name != "UTC" and name not in available_timezones():
        raise ValueError("must be an IANA time zone, such as Europe/Berlin")
    return name


Name = Annotated[str, Field(min_length=1)]
Share = Annotated[float, BeforeValidator(_from_percent), AfterValidator(_check_share)]


class ServiceSettings(Section):
    name: Name
    priority: PositiveFloat = 1
    min_gpus: int = Field(default=0, ge=0)
    max_gpus: PositiveInt
    swap_cap: int = Field(ge=0)
    pool: Name = DEFAULT_POOL
    replica_gpus: PositiveInt = 1
    warmup_minutes: float = Field(default=0, ge=0, le=240)
    served: Share = 0.995
    time_zone: Annotated[str, AfterValidator(_check_zone)] = "UTC"

    @model_validator(mode="after")
    def _band_holds_whole_replicas(self) -> Self:
        if self.min_gpus > self.max_gpus:
            raise ValueError(f"min_gpus ({self.min_gpus}) is above max_gpus ({self.max_gpus}); lower it")
        for field in ("min_gpus", "max_gpus", "swap_cap"):
            if getattr(self, field) % self.replica_gpus:
                raise ValueError(f"{field} must be a multiple of replica_gpus ({self.replica_gpus})")
        return self
