"""Carrying out one cycle's actions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpuplan.clusters.kubernetes import starting
from gpuplan.clusters.kubernetes.api import Api, RefusedError, RejectedError
from gpuplan.clusters.kubernetes.census import Census
from gpuplan.clusters.kubernetes.gangs import gang_of
from gpuplan.clusters.kubernetes.pods import deployment_of
from gpuplan.clusters.kubernetes.services import Service, services_of
from gpuplan.clusters.kubernetes.submissions import is_applied
from gpuplan.clusters.kubernetes.view import read_view
from gpuplan.config.settings import Settings
from gpuplan.domain.snapshot import Action, Refusal, ScaleService, StartJob, StopJob, WithdrawJob
from gpuplan.domain.units import Instant
from gpuplan.history.kubernetes.jobs import ending_of, pod_count
from gpuplan.history.kubernetes.objects import Object, key_of, requests


class Applying:
    """GPUs are given up first. Services grow last, or the scheduler could put a replica in a job's place."""

    def __init__(self, api: Api, settings: Settings, now: Instant, grace: float) -> None:
        self._api, self._settings, self._now, self._grace = api, settings, now, grace
        self._view = read_view(api, settings)
        self._refusals: list[Refusal] = []

    def run(self, actions: Sequence[Action]) -> list[Refusal]:
        growth: list[tuple[Action, Service, int]] = []
        for action in actions:
            with self._refusing(action):
                if isinstance(action, StopJob | WithdrawJob):
                    self._suspend(action)
                elif isinstance(action, ScaleService):
                    growth.append((action, *self._shrink(action)))
        try:
            if starts := [action for action in actions if isinstance(action, StartJob)]:
                if len(starts) < len(actions):
                    self._view = read_view(self._api, self._settings)
                self._start_all(starts)
        finally:
            for action, service, replicas in growth:
                with self._refusing(action):
                    service.scale(self._api, replicas)
        return self._refusals

    @contextmanager
    def _refusing(self, action: Action) -> Iterator[None]:
        try:
            yield
        except (RefusedError, RejectedError) as error:
            subject = (
                f"Service {action.service}" if isinstance(action, ScaleService) else f"Job {action.job_id}"
            )
            self._refusals.append(Refusal(action, f"{subject}: {str(error).rstrip('.')}."))

    def _job(self, job_id: str) -> Object | None:
        """None if it is over."""
        job = self._view.jobs.get(job_id)
        if job is None or ending_of(job):
            return None
        if not is_applied(job, self._settings):
            raise RefusedError("it was not submitted suspended to a queue with apply: true")
        return job

    def _suspend(self, action: StopJob | WithdrawJob) -> None:
        job = self._job(action.job_id)
        gang = gang_of(job, self._view) if job else None
        if gang and (isinstance(action, StopJob) or not gang.is_whole):
            starting.suspend(self._api, gang.job, self._now if gang.run.begun or gang.is_whole else None)
            starting.wait_for(lambda: not starting.staying_pods(self._api, gang.job))

    def _shrink(self, action: ScaleService) -> tuple[Service, int]:
        """Removes the replicas that must go or move. Returns how many the service is to have in the end."""
        service = next((s for s in services_of(self._view)[0] if s.settings.name == action.service), None)
        if service is None or not service.settings.apply:
            raise RefusedError("it needs apply: true, and a Deployment that matches its settings")
        to_go, replicas = service.beyond(action.nodes), service.replicas_for(action.nodes)
        service.choose(self._api, to_go)
        if to_go and not service.autoscaler:
            kept = len(service.placed()[: service.asked]) - len(to_go)
            service.scale(self._api, kept)
            starting.wait_for(lambda: self._replica_count(service.deployment) <= kept)
        return service, replicas

    def _replica_count(self, deployment: Object) -> int:
        pods = starting.staying_pods(self._api, deployment)
        return sum(deployment_of(pod) == key_of(deployment) for pod in pods)

    def _start_all(self, starts: Sequence[StartJob]) -> None:
        room, unplaced = Counter(Census(self._view, self._now, self._grace).room), []
        for action in starts:
            with self._refusing(action):
                if (job := self._job(action.job_id)) is None:
                    raise RefusedError("it has ended, or was deleted")
                if job["spec"].get("suspend"):
                    self._check_place(job, action, room)
                    starting.start(self._api, job, action.nodes, self._now)
                    room.subtract(action.nodes)
                    unplaced.append(job)

        def have_pods() -> bool:
            while unplaced and len(starting.staying_pods(self._api, unplaced[-1])) >= pod_count(unplaced[-1]):
                unplaced.pop()
            return not unplaced

        if unplaced:
            starting.wait_for(have_pods)
            starting.tend(self._api, read_view(self._api, self._settings), self._now, self._grace)

    def _check_place(self, job: Object, action: StartJob, room: Counter[str]) -> None:
        spec = job["spec"]["template"]["spec"]
        pod_gpus, shares = requests(spec).gpus, action.nodes.values()
        if not pod_gpus or sum(shares) != pod_gpus * pod_count(job) or any(n % pod_gpus for n in shares):
            raise RefusedError(f"its {pod_count(job)} pods of {pod_gpus} GPUs do not match the plan")
        usable = {node.name for node in self._view.eligible(spec) if node.state == "up"}
        for node, gpus in action.nodes.items():
            if node not in usable:
                raise RefusedError(f"it may not run on {node}")
            if gpus > room[node]:
                raise RefusedError(f"{node} has {room[node]} GPUs free, not yet the {gpus} that it needs")
