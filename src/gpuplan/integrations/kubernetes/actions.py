"""Carrying out a cycle's actions on Kubernetes, and handing everything back to it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import ReleaseResult
from gpuplan.integrations.kubernetes import start_stop
from gpuplan.integrations.kubernetes.api import ApiRefusedError, KubernetesApi, RejectedError, wait_for
from gpuplan.integrations.kubernetes.inventory import Inventory, read_inventory
from gpuplan.integrations.kubernetes.objects import UNREADABLE, Object, deployment_of, key_of, requests
from gpuplan.integrations.kubernetes.services import ServiceDeployment, services_of
from gpuplan.integrations.kubernetes.snapshot import KubernetesSnapshotBuilder
from gpuplan.integrations.kubernetes.start_stop import gang_of
from gpuplan.integrations.kubernetes.workloads import ending_of, is_applied, pod_count
from gpuplan.model.errors import GpuplanError
from gpuplan.model.snapshot import Action, Refusal, ScaleService, StartJob, StopJob, WithdrawJob
from gpuplan.model.units import Instant


class ActionRunner:
    """Carries out one cycle's actions, and collects the refusals.

    GPUs are given up first. Services grow last, or the scheduler could put a replica in a job's place.
    """

    def __init__(self, api: KubernetesApi, settings: Settings, now: Instant, grace: float) -> None:
        self._api, self._settings, self._now, self._grace = api, settings, now, grace
        self._inventory = read_inventory(api, settings)
        self._refusals: list[Refusal] = []

    def run(self, actions: Sequence[Action]) -> list[Refusal]:
        growth: list[tuple[Action, ServiceDeployment, int]] = []
        for action in actions:
            with self._refusing(action):
                if isinstance(action, StopJob | WithdrawJob):
                    self._suspend(action)
                elif isinstance(action, ScaleService):
                    growth.append((action, *self._shrink(action)))
        try:
            if starts := [action for action in actions if isinstance(action, StartJob)]:
                if len(starts) < len(actions):
                    self._inventory = read_inventory(self._api, self._settings)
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
        except (ApiRefusedError, RejectedError, *UNREADABLE) as error:
            what = f"Service {action.service}" if isinstance(action, ScaleService) else f"Job {action.job_id}"
            self._refusals.append(Refusal(action, f"{what}: {str(error).rstrip('.')}."))

    def _job(self, job_id: str) -> Object | None:
        """The Job that an action names, or None if it is over."""
        job = self._inventory.jobs.get(job_id)
        if job is None or ending_of(job):
            return None
        if not is_applied(job, self._settings):
            raise ApiRefusedError("it was not submitted suspended to a queue with apply: true")
        return job

    def _suspend(self, action: StopJob | WithdrawJob) -> None:
        job = self._job(action.job_id)
        gang = gang_of(job, self._inventory) if job else None
        if gang and (isinstance(action, StopJob) or not gang.is_whole):
            start_stop.suspend(self._api, gang.job, self._now if gang.run.begun or gang.is_whole else None)
            wait_for(lambda: not self._api.staying_pods(gang.job))

    def _shrink(self, action: ScaleService) -> tuple[ServiceDeployment, int]:
        """Removes the replicas that must go or move. Returns how many the service is to have in the end."""
        services, _ = services_of(self._inventory)
        service = next((s for s in services if s.settings.name == action.service), None)
        if service is None or not service.settings.apply:
            raise ApiRefusedError("it needs apply: true, and a Deployment that matches its settings")
        to_go, replicas = service.replicas_to_remove(action.nodes), service.replicas_for(action.nodes)
        service.mark_for_deletion(self._api, to_go)
        if to_go and not service.autoscaler:
            kept = len(service.placed()[: service.asked]) - len(to_go)
            service.scale(self._api, kept)
            wait_for(lambda: self._replica_count(service.deployment) <= kept)
        return service, replicas

    def _replica_count(self, deployment: Object) -> int:
        pods = self._api.staying_pods(deployment)
        return sum(deployment_of(pod) == key_of(deployment) for pod in pods)

    def _start_all(self, starts: Sequence[StartJob]) -> None:
        room, unplaced = Counter(KubernetesSnapshotBuilder(self._inventory, self._now, self._grace).room), []
        for action in starts:
            with self._refusing(action):
                if (job := self._job(action.job_id)) is None:
                    raise ApiRefusedError("it has ended, or was deleted")
                if job["spec"].get("suspend"):
                    self._check_place(job, action, room)
                    free_by = self._inventory.free_by(action.nodes)
                    start_stop.start(self._api, job, action.nodes, self._now, free_by)
                    room.subtract(action.nodes)
                    unplaced.append(job)

        def have_pods() -> bool:
            while unplaced and len(self._api.staying_pods(unplaced[-1])) >= pod_count(unplaced[-1]):
                unplaced.pop()
            return not unplaced

        if unplaced:
            wait_for(have_pods)
            inventory = read_inventory(self._api, self._settings)
            start_stop.continue_starts(self._api, inventory, self._now, self._grace)

    def _check_place(self, job: Object, action: StartJob, room: Counter[str]) -> None:
        if self._inventory.job_gone_by(job) > self._now:
            raise ApiRefusedError("the pods of its last attempt are still terminating")
        spec = job["spec"]["template"]["spec"]
        pod_gpus, shares = requests(spec).gpus, action.nodes.values()
        if not pod_gpus or sum(shares) != pod_gpus * pod_count(job) or any(n % pod_gpus for n in shares):
            raise ApiRefusedError(f"its {pod_count(job)} pods of {pod_gpus} GPUs do not match the plan")
        usable = {node.name for node in self._inventory.eligible(spec) if node.state == "up"}
        for node, gpus in action.nodes.items():
            if node not in usable:
                raise ApiRefusedError(f"it may not run on {node}")
            if gpus > room[node]:
                raise ApiRefusedError(f"{node} has {room[node]} GPUs free, not yet the {gpus} that it needs")


def release(api: KubernetesApi, inventory: Inventory, now: Instant) -> ReleaseResult:
    """Hand back every service and Job.

    Services go first, so that their replicas are ahead of the jobs in the scheduler's queue.
    """
    steps = {f"Service {s.name}": partial(_restore, api, inventory, s) for s in inventory.settings.services}
    for key, job in inventory.jobs.items():
        steps[f"Job {key}"] = partial(start_stop.hand_back, api, inventory, job, now)
    done, failed = [], []
    for subject, step in steps.items():
        try:
            if change := step():
                done.append(f"{subject} {change}.")
        except (GpuplanError, *UNREADABLE) as error:
            failed.append(f"{subject} could not be handed back: {str(error).rstrip('.')}.")
    return ReleaseResult(done, failed)


def _restore(api: KubernetesApi, inventory: Inventory, settings: ServiceSettings) -> str | None:
    if (deployment := inventory.deployments.get(settings.deployment or "")) is None:
        if settings.apply:
            raise ApiRefusedError(f"there is no Deployment {settings.deployment}")
        return None
    service = ServiceDeployment(settings, deployment, inventory)
    scaler = service.autoscaler
    service.mark_for_deletion(api, [])
    if not (settings.apply or (scaler and scaler.original is not None)):
        return None
    gpus = requests(deployment["spec"]["template"]["spec"]).gpus or settings.replica_gpus
    peak = settings.max_gpus // gpus
    if scaler:
        floor = scaler.restore(api, peak)
        if scaler.ceiling < peak:
            raise ApiRefusedError(f"{scaler} allows {scaler.ceiling} replicas, and its peak is {peak}")
        own = scaler.floor if scaler.original is None else scaler.original
        return None if floor is None else f"has a floor of {floor} replicas in {scaler}, whose own was {own}"
    if service.asked >= peak:
        return None
    service.scale(api, peak)
    wait_for(lambda: len(api.staying_pods(deployment)) >= peak)
    return f"is back at {peak} replicas"
