"""Carrying out a cycle's actions on Kubernetes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from gpuplan.integrations.kubernetes import start_stop
from gpuplan.integrations.kubernetes.api import ActionRefusedError, KubernetesApi, RejectedError, wait_for
from gpuplan.integrations.kubernetes.events import EventReason, EventText, EventWriter
from gpuplan.integrations.kubernetes.gang import gang_of
from gpuplan.integrations.kubernetes.job_specs import eligible_nodes
from gpuplan.integrations.kubernetes.layout import gpus_used, stages_of
from gpuplan.integrations.kubernetes.moves import Moves
from gpuplan.integrations.kubernetes.objects import UNREADABLE
from gpuplan.integrations.kubernetes.recorded_attempts import LATEST_NOTED, RecordedAttempt, next_number
from gpuplan.integrations.kubernetes.services import scaling
from gpuplan.integrations.kubernetes.snapshot import KubernetesSnapshotBuilder, ready_at
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.integrations.kubernetes.workloads.interface import Workload
from gpuplan.model.snapshot import Action, Refusal, ScaleService, StartJob, StopJob, WithdrawJob
from gpuplan.model.units import Instant
from gpuplan.model.wording import named


class ActionRunner:
    """Carries out one cycle's actions, and collects the refusals.

    GPUs are given up first. Services grow last, or the scheduler could put a replica in a job's place.
    """

    def __init__(
        self,
        api: KubernetesApi,
        read: Callable[[], Workloads],
        events: EventWriter,
        moves: Moves,
        now: Instant,
        grace: float,
    ) -> None:
        self._api, self._read, self._events, self._now, self._grace = api, read, events, now, grace
        self._moves, self._workloads = moves, read()
        self._refusals: list[Refusal] = []

    def run(self, actions: Sequence[Action]) -> list[Refusal]:
        resizes: list[tuple[ScaleService, scaling.Resize]] = []
        stopped: list[str] = []
        started: list[str] = []
        for action in actions:
            with self._refusing(action):
                if isinstance(action, StopJob | WithdrawJob):
                    stopped += self._stop(action)
                elif isinstance(action, ScaleService):
                    resizes.append((action, scaling.shrink(self._api, self._workloads.inventory, action)))
        try:
            if stopped or resizes:
                self._wait_for(stopped, start_stop.has_stopped)
            started = self._start_all([action for action in actions if isinstance(action, StartJob)])
            if started:
                self._wait_for(started, _has_its_pods)
        finally:
            self._grow(resizes, started)
        return self._refusals

    def _grow(self, resizes: Sequence[tuple[ScaleService, scaling.Resize]], started: Sequence[str]) -> None:
        """Give each service its final number, unless its replicas have moved for jobs, and wait for them."""
        waiting: Collection[str] = ()
        try:
            waiting = self._moves.put_off((resize for _, resize in resizes), started, self._now)
        finally:  # If the journal cannot be written, none waits.
            for action, resize in resizes:
                if action.service not in waiting:
                    with self._refusing(action):
                        resize.before.scale(self._api, resize.replicas)

    @contextmanager
    def _refusing(self, action: Action) -> Iterator[None]:
        try:
            yield
        except (ActionRefusedError, RejectedError, *UNREADABLE) as error:
            what = f"Service {action.service}" if isinstance(action, ScaleService) else f"Job {action.job_id}"
            self._refusals.append(Refusal(action, f"{what}: {str(error).rstrip('.')}."))

    def _wait_for(self, job_ids: Sequence[str], is_done: Callable[[Workload | None], bool]) -> None:
        """Give their operators a moment to act, and then follow up on it."""

        def are_done() -> bool:
            self._workloads = self._read()
            return all(is_done(self._workloads.get(job_id)) for job_id in job_ids)

        wait_for(are_done)
        start_stop.follow_up(self._api, self._workloads, self._now, self._grace)

    def _workload(self, job_id: str) -> Workload | None:
        """The workload that an action names, or None if it is over."""
        if (workload := self._workloads.get(job_id)) and not workload.is_applied:
            raise ActionRefusedError("it was not submitted suspended to a queue with apply: true")
        return workload

    def _stop(self, action: StopJob | WithdrawJob) -> list[str]:
        """Suspend the job. Returns a list of its id, which is empty if there was nothing to stop."""
        workload = self._workload(action.job_id)
        gang = gang_of(workload) if workload else None
        if not gang or (isinstance(action, WithdrawJob) and gang.is_whole):
            return []
        gang.workload.stop(self._api, self._now if gang.run.begun or gang.is_whole else None)
        what = EventReason.STOPPED if isinstance(action, StopJob) else EventReason.WITHDRAWN
        self._events.happened(gang.workload, EventText(what, f"{what} by gpuplan. {_why(action)}".strip()))
        return [action.job_id]

    def _start_all(self, starts: Sequence[StartJob]) -> list[str]:
        """Resume each job that is suspended and has room. Returns their ids."""
        if not starts:
            return []
        cluster = KubernetesSnapshotBuilder(self._workloads, self._now, self._grace)
        room, started = Counter(cluster.room), []
        for action in starts:
            with self._refusing(action):
                if (workload := self._workload(action.job_id)) is None:
                    raise ActionRefusedError("it has ended, or was deleted")
                if workload.is_suspended:
                    # Pending pods may just have slipped into the GPUs that were freed for it.
                    nodes = self._checked_place(workload, action, room + cluster.preemptible_by(workload))
                    free_by = min(workload.inventory.free_by(nodes), LATEST_NOTED)
                    number = next_number(workload.obj)
                    workload.start(
                        self._api,
                        RecordedAttempt(number=number, started=self._now, nodes=nodes, free_by=free_by),
                    )
                    room.subtract(nodes)
                    started.append(workload.id)
                    message = f"Started by gpuplan on {named('node', nodes)}. {_why(action)}".strip()
                    self._events.happened(workload, EventText(EventReason.STARTED, message))
        return started

    def _checked_place(self, workload: Workload, action: StartJob, room: Counter[str]) -> dict[str, int]:
        """The planned GPUs that its pods will use."""
        if ready_at(workload, self._now) > self._now:
            raise ActionRefusedError("the pods of its last attempt are still terminating")
        if not (nodes := gpus_used(stages_of(workload), action.nodes)):
            raise ActionRefusedError("its pods do not match the plan")
        usable = {node.name for node in eligible_nodes(workload) if node.state == "up"}
        for node, gpus in nodes.items():
            if node not in usable:
                raise ActionRefusedError(f"it may not run on {node}")
            if gpus > room[node]:
                raise ActionRefusedError(
                    f"{node} has {room[node]} GPUs free, not yet the {gpus} that it needs"
                )
        return nodes


def _has_its_pods(workload: Workload | None) -> bool:
    return not (workload and (gang := gang_of(workload))) or gang.has_gpu_pods


def _why(action: Action) -> str:
    return action.reason.text if action.reason else ""
