"""How an installation runs: its schedules, its servers and the simulated cluster."""

from contextlib import suppress
from typing import Annotated, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import Field, model_validator

from gpuplan.config.documents import Section

Port = Annotated[int, Field(ge=1, le=65535)]


class ScheduleSettings(Section):
    """Without `replan_minutes`, there is one replan in each step."""

    replan_minutes: float | None = Field(default=None, ge=0.1, le=24 * 60)
    retrain_hours: float = Field(default=24, ge=0.01, le=365 * 24)
    poll_seconds: float = Field(default=3, ge=0.1, le=60)
    watchdog_minutes: float = Field(default=5, ge=0.05, le=24 * 60)


class ServerSettings(Section):
    """With a `url`, the server is the user's own, and `port` is not used."""

    url: str | None = None
    port: Port

    # The error of a field's own validator would quote the address, and any password in it.
    @model_validator(mode="after")
    def _a_web_address_without_a_login(self) -> Self:
        if self.url is not None:
            parts = split_url(self.url, ("http", "https"), "https://server.example.org")
            if "@" in parts.netloc:
                raise ValueError("url holds a login; give it in the environment, as docs/operating.md shows")
            if not parts.hostname:
                raise ValueError("url names no host; write it like https://server.example.org")
        return self


class PrefectSettings(ServerSettings):
    port: Port = 4200


class MlflowSettings(ServerSettings):
    port: Port = 5050  # MLflow's usual 5000 is taken by AirPlay on macOS.


class SimulationSettings(Section):
    seed: int = Field(default=0, ge=0, lt=2**32)
    job_load: float = Field(default=0.95, gt=0, le=3)


def split_url(url: str, schemes: tuple[str, ...], example: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in schemes and url.startswith(f"{parts.scheme}://") and parts.port != 0:
            return parts
    raise ValueError(f"url is not understood; write it like {example}")
