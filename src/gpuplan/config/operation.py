"""How an installation runs: its schedules, its servers and the simulated cluster."""

from typing import Annotated

from pydantic import Field

from gpuplan.config.documents import Section

Port = Annotated[int, Field(ge=1, le=65535)]


class ScheduleSettings(Section):
    """Without `replan_minutes`, there is one replan in each step."""

    replan_minutes: float | None = Field(default=None, ge=0.1, le=24 * 60)
    retrain_hours: float = Field(default=24, ge=0.01, le=365 * 24)
    poll_seconds: float = Field(default=3, ge=0.1, le=60)
    watchdog_minutes: float = Field(default=5, ge=0.05, le=24 * 60)


class PrefectSettings(Section):
    port: Port = 4200


class MlflowSettings(Section):
    port: Port = 5050  # MLflow's usual 5000 is taken by AirPlay on macOS.


class SimulationSettings(Section):
    seed: int = Field(default=0, ge=0, lt=2**32)
    job_load: float = Field(default=0.95, gt=0, le=3)
