"""What the terminal, the API and a dashboard show of an installation. In JSON, times are ISO 8601 in UTC."""

from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, WithJsonSchema

from gpuplan.model.directives import DirectiveKind
from gpuplan.model.jobs import JobKind
from gpuplan.model.snapshot import Solver
from gpuplan.model.units import Instant, iso
from gpuplan.reports.usage.budgets import BudgetView

Time: TypeAlias = Annotated[
    Instant,
    BeforeValidator(lambda time: datetime.fromisoformat(time).timestamp() if isinstance(time, str) else time),
    PlainSerializer(lambda time: iso(round(time)), when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]
InstallationMode: TypeAlias = Literal["shadow", "apply", "paused", "released"]
JobState: TypeAlias = Literal["running", "starting", "waiting", "backed_off", "ended"]
Control: TypeAlias = Literal["apply", "shadow", "ranked", "observed"]

MODES = {
    "shadow": "gpuplan plans, and changes nothing.",
    "apply": "gpuplan acts on the queues and services that it applies.",
    "paused": "gpuplan changes nothing, and held jobs stay held, until `gpuplan resume`.",
    "released": "the cluster managers decide alone, until `gpuplan resume`.",
}
QUEUE_CONTROLS = {"hold": "applied by holding its jobs", "priority": "applied by priority"}
SOLVERS = {"heuristic": "the heuristic", "milp": "the MILP"}


class View(BaseModel):
    """The base of the read-only models."""

    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)


class Versioned(View):
    """A view that is a whole JSON document, and so says which version of the format it has."""

    version: Literal[1] = 1


class Heartbeat(View):
    """When a process last showed that it runs, and whether that is recent enough."""

    last_beat: Time | None
    alive: bool


class BackoffView(View):
    """A job that failed to start, and when it is tried again."""

    until: Time
    failures: int
    reason: str


class StartRange(View):
    """When a waiting job is expected to start."""

    earliest: Time
    expected: Time
    latest: Time


class JobView(View):
    """One job. `nodes` are those that it has now. `end` is the plan's forecast, unless it has ended.

    `unlisted` is how many more tasks of its array wait behind it, which have no view of their own.
    """

    id: str
    state: JobState
    control: Control | None = None
    kind: JobKind | None = None
    name: str | None = None
    user: str | None = None
    team: str
    queue: str
    gpus: int
    nodes: dict[str, int] = {}
    submitted: Time
    started: Time | None = None
    start: StartRange | None = None
    end: Time | None = None
    outcome: str | None = None
    reason: str | None = None
    backoff: BackoffView | None = None
    unlisted: int = 0
    priority: float | None = None


class QueueView(View):
    """One listed queue: whether gpuplan applies to it, and how."""

    name: str
    mode: Literal["apply", "shadow"]
    control: Literal["hold", "priority"]

    @property
    def handling(self) -> str:
        return "in shadow" if self.mode == "shadow" else QUEUE_CONTROLS[self.control]


class DirectiveView(View):
    """An operator's directive that is in force. `subject` is its job, its service or its nodes.

    `team` owns that job or service. Only a drain and a demand event have a `start` and an `end`.
    """

    id: int
    kind: DirectiveKind
    subject: str
    team: str
    text: str
    note: str
    actor: str
    given: Time
    start: Time | None = None
    end: Time | None = None


class FailingCycles(View):
    """The cycles that have failed in a row, and the last one's error."""

    count: int
    since: Time
    error: str


class ServiceStep(View):
    """The GPUs that the plan gives a service from `time`, their floor, and the forecast of its demand."""

    time: Time
    gpus: int
    floor: int
    p10: float
    p50: float
    p90: float


class ServiceView(View):
    """One service. `gpus` is what it held when the last cycle began, and `now` is what that cycle decided.

    `placed_gpus` leaves out the replicas that have no nodes. `highest_forecast` is the plan's highest median.
    """

    name: str
    control: Control
    gpus: int
    placed_gpus: int
    max_gpus: int
    highest_forecast: float
    saturated: bool
    demand_known: bool
    now: ServiceStep
    peak: ServiceStep

    @property
    def is_below_floor(self) -> bool:
        return self.placed_gpus < self.now.floor

    @property
    def outgrows_max_gpus(self) -> bool:
        return self.highest_forecast > self.max_gpus


class Status(Versioned):
    """The whole installation: its mode, its health, its services and its live jobs.

    `cycle` and `solve` are when the last of each began; a solve that failed does not count. `decided_by` is
    the solver whose plan is in force. `synthetic` means the simulated cluster. `configuration_error` says
    why the last good configuration stands in for the file. `waiting_jobs` and `waiting_gpus` include the
    array tasks that `jobs` does not list. With a `team`, it has only that team's jobs and services.
    """

    time: Time
    mode: InstallationMode
    synthetic: bool
    planner: Heartbeat
    watchdog: Heartbeat
    team: str | None = None
    configuration_error: str | None = None
    failing: FailingCycles | None = None
    queues: list[QueueView] = []
    cycle: Time | None = None
    solve: Time | None = None
    gap: float | None = None
    decided_by: Solver | None = None
    gpus: int = 0
    services: list[ServiceView] = []
    jobs: list[JobView] = []
    waiting_jobs: int = 0
    waiting_gpus: int = 0
    directives: list[DirectiveView] = []
    budgets: list[BudgetView] = []
    warnings: list[str] = []


class AuditEntry(View):
    """One action that gpuplan took, or would have taken.

    `cause` is the event that woke the cycle. `decided_by` and `reason` say who chose the action and why; they
    are empty for any from release 0.1. An operator's action has an `actor` in place of `decided_by`.
    `applied` is empty in shadow mode, on an `error`, and if the planner died before it could tell.
    """

    time: Time
    mode: Literal["apply", "shadow"]
    cause: str
    action: str
    subject: str
    nodes: dict[str, int]
    applied: Time | None
    error: str | None
    decided_by: Solver | None
    reason: str | None
    actor: str | None = None

    @property
    def who(self) -> str:
        return SOLVERS[self.decided_by] if self.decided_by else self.actor or "-"

    @property
    def result(self) -> str:
        unapplied = "shadow: not done" if self.mode == "shadow" else "not confirmed"
        return f"failed: {self.error}" if self.error else unapplied if self.applied is None else "done"


class JobDetail(Versioned):
    """One job, with the entries of the audit log that are about it."""

    time: Time
    cycle: Time | None
    job: JobView
    audit: list[AuditEntry]


class PlannedRunView(View):
    """When and where the plan runs a job. If `stopped`, the plan stops the job at `end`."""

    id: str
    start: Time
    end: Time
    nodes: dict[str, int]
    stopped: bool


class PlanView(Versioned):
    """The last cycle's plan.

    Only the first step is ever committed, and in shadow mode not even that. The rest is a forecast.
    """

    cycle: Time
    mode: Literal["apply", "shadow"]
    step_seconds: float
    nodes: dict[str, int]
    jobs: list[PlannedRunView]
    unplaced: list[str]
    services: dict[str, list[ServiceStep]]


class Accuracy(View):
    """A forecaster's typical miss in words, lately and in its trial. `drifted` needs enough outcomes."""

    time: Time
    forecaster: str
    miss: str | None
    trial_miss: str | None
    p90_coverage: float | None
    drifted: bool | None


class JobComparison(View):
    """One job's real wait, and its wait had gpuplan decided.

    Waits count from when it was ready, or the period began. If it still waits, up to the period's end.

    With no `would_start`, gpuplan had not chosen it by then, and its would-be wait is the real one.
    """

    id: str
    gpus: int
    started: Time | None
    would_start: Time | None
    wait_seconds: float
    would_wait_seconds: float


class ServiceComparison(View):
    """What one service really held, and what it could have lent.

    The figures of demand cover only `demand_hours`, and leave out what is above `max_gpus`.
    """

    name: str
    hours: float
    held_gpu_hours: float
    lendable_gpu_hours: float
    demand_hours: float
    demand_gpu_hours: float
    missed_by_floors_gpu_hours: float
    really_missed_gpu_hours: float


class ShadowComparison(Versioned):
    """The result of `gpuplan compare`."""

    since: Time
    until: Time
    synthetic: bool
    jobs: list[JobComparison]
    services: list[ServiceComparison]
    notes: list[str]
