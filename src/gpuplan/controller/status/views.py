"""What the terminal, the API and a dashboard show of an installation. In JSON, times are ISO 8601 in UTC."""

from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, WithJsonSchema

from gpuplan.model.directives import DirectiveKind
from gpuplan.model.jobs import JobKind
from gpuplan.model.snapshot import Solver
from gpuplan.model.units import Instant, iso
from gpuplan.model.wording import gpu_count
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
NO_WATCHDOG = "No watchdog would release held jobs if the planner died. Run `gpuplan watchdog`."


class View(BaseModel):
    """The base of the read-only models."""

    # The docstring under a field describes it in the API's schema.
    model_config = ConfigDict(
        frozen=True, json_schema_serialization_defaults_required=True, use_attribute_docstrings=True
    )


class Versioned(View):
    """A view that is a whole JSON document, and so says which version of the format it has."""

    version: Literal[1] = 1


class Heartbeat(View):
    """When a process last showed that it runs, and whether that is recent enough."""

    last_beat: Time | None
    alive: bool
    """Whether the last beat is newer than `schedule.watchdog_minutes`."""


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
    """One job, as the last cycle left it."""

    id: str
    state: JobState
    """A job is `starting` if the last cycle told it to start, and `backed_off` if it failed to start and
    waits for its next try. In shadow mode, a job that gpuplan would start now is still `waiting`."""
    control: Control | None = None
    """`apply` if gpuplan starts it, `ranked` if gpuplan sets its priority, `shadow` if gpuplan only says what
    it would do, and `observed` if gpuplan only plans around it."""
    kind: JobKind | None = None
    name: str | None = None
    user: str | None = None
    team: str
    queue: str
    gpus: int
    nodes: dict[str, int] = {}
    """The GPUs that it has now on each node."""
    submitted: Time
    started: Time | None = None
    start: StartRange | None = None
    """When it is expected to start. A job that can never start has no such time."""
    end: Time | None = None
    """The plan's forecast, rounded up to a step, or the real end once it has ended."""
    outcome: str | None = None
    """How it ended."""
    reason: str | None = None
    """Why it waits, or why the plan stops it."""
    backoff: BackoffView | None = None
    unlisted: int = 0
    """How many more tasks of its array wait behind it, and are not listed themselves."""
    priority: float | None = None

    @property
    def waiting_tasks(self) -> int:
        """How many waiting jobs it stands for. The tasks behind it still wait when it has just started."""
        return self.unlisted + (self.started is None)


class QueueView(View):
    """One listed queue: whether gpuplan applies to it, and how."""

    name: str
    mode: Literal["apply", "shadow"]
    control: Literal["hold", "priority"]

    @property
    def handling(self) -> str:
        return "in shadow" if self.mode == "shadow" else QUEUE_CONTROLS[self.control]


class DirectiveView(View):
    """An operator's directive that is in force."""

    id: int
    """The number that `gpuplan undo` takes."""
    kind: DirectiveKind
    subject: str
    """Its job, its service or its nodes."""
    team: str
    """The team that owns that job or service."""
    text: str
    note: str
    actor: str
    """Who gave it."""
    given: Time
    start: Time | None = None
    """Only a drain and an announced event have a `start` and an `end`."""
    end: Time | None = None


class FailingCycles(View):
    """The cycles that have failed in a row, and the last one's error."""

    count: int
    since: Time
    error: str


class ServiceStep(View):
    """One service in one step of the plan."""

    time: Time
    """When the step begins."""
    gpus: int
    """What the plan gives it."""
    floor: int
    """The fewest GPUs that it must hold to be ready for its forecast demand."""
    p10: float
    p50: float
    """The median of its forecast demand, in GPUs. `p10` and `p90` are the 10th and 90th percentiles."""
    p90: float


class ServiceView(View):
    """One real-time service."""

    name: str
    control: Control
    gpus: int
    """What it held when the last cycle began, including pending replicas that have room."""
    placed_gpus: int
    """The GPUs of its replicas that have nodes."""
    max_gpus: int
    highest_forecast: float
    """Its highest median forecast within the plan."""
    saturated: bool
    """Whether it wants more GPUs than it holds."""
    demand_known: bool
    """Whether there is a recent reading of its demand."""
    now: ServiceStep
    """The current step, as the last cycle decided it."""
    peak: ServiceStep
    """The step with the highest `p90`."""

    @property
    def is_below_floor(self) -> bool:
        return self.placed_gpus < self.now.floor

    @property
    def floor_warning(self) -> str:
        has = f"{self.placed_gpus:,} of {gpu_count(self.now.floor)}"
        return f"Service {self.name} is below its floor: its replicas have {has}."

    @property
    def outgrows_max_gpus(self) -> bool:
        return self.highest_forecast > self.max_gpus


class Status(Versioned):
    """The whole installation: its mode, its health, its services and its live jobs."""

    time: Time
    mode: InstallationMode
    synthetic: bool
    """Whether the cluster is the simulated one."""
    planner: Heartbeat
    watchdog: Heartbeat
    team: str | None = None
    """The team whose token was sent. Only that team's jobs and services are then listed and counted."""
    configuration_error: str | None = None
    """Why the file cannot be used, while the last good configuration stands in for it."""
    failing: FailingCycles | None = None
    """Set once two or more cycles in a row have failed."""
    queues: list[QueueView] = []
    cycle: Time | None = None
    """When the last cycle began."""
    solve: Time | None = None
    """When the last solve of the MILP began. One that failed does not count."""
    gap: float | None = None
    """The most by which a better plan could beat that solve, as a share."""
    decided_by: Solver | None = None
    """The solver whose plan is in force in this step."""
    gpus: int = 0
    """The GPUs on nodes that are up or drained. Each slice or shard counts as one, as it does for a job."""
    whole_gpus: int = 0
    """The same in whole GPUs, which is fewer if some are offered as slices or shards."""
    services: list[ServiceView] = []
    jobs: list[JobView] = []
    waiting_jobs: int = 0
    """This and `waiting_gpus` include the array tasks that `jobs` does not list."""
    waiting_gpus: int = 0
    directives: list[DirectiveView] = []
    budgets: list[BudgetView] = []
    warnings: list[str] = []

    @property
    def lacks_watchdog(self) -> bool:
        """Whether gpuplan may hold real jobs, and nothing would release them if the planner died."""
        return self.mode in ("apply", "paused") and not (self.watchdog.alive or self.synthetic)


class AuditEntry(View):
    """One action that gpuplan or an operator took, or that gpuplan would have taken in shadow mode."""

    time: Time
    mode: Literal["apply", "shadow"]
    cause: str
    """What woke the cycle, such as `arrival`, `surge`, `replan` or the loop's `start`, or else `operator`."""
    action: str
    """The planner's actions are `start`, `stop`, `withdraw` and `scale`. On Slurm, `rank` changes a job's
    priority, `leave` leaves it to Slurm, and `hold` takes it back. An operator's action is the name of the
    command, such as `drain`, `pause` or `token`, except that `unhold` is logged as `undo`."""
    subject: str
    """The job, service, nodes, model or token that it is about."""
    nodes: dict[str, int]
    applied: Time | None
    """When it took effect. Empty in shadow mode, on an `error`, and if the planner died first."""
    error: str | None
    """Why the cluster refused it."""
    decided_by: Solver | None
    """The solver that chose it. Empty for an operator's or the watchdog's action."""
    reason: str | None
    """Why, in a sentence. An entry from release 0.1 has no `reason`, `decided_by` or `actor`."""
    actor: str | None = None
    """Who ran the command, such as `ops@head`."""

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
    """How many GPUs each node has."""
    jobs: list[PlannedRunView]
    unplaced: list[str]
    """The ids of the jobs that do not start within the plan."""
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
