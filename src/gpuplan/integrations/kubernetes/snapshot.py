"""Who holds each GPU.

Claims are met in order, each from what is left: pods that stay, pods of Jobs that were told to start,
replicas that are asked for, and pods that are leaving. So a GPU that is changing hands is its next owner's.

Jobs and lone pods as the planner sees them: whose they are, and where they may run.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

from gpuplan.config.settings import Settings
from gpuplan.ingest.description import described
from gpuplan.integrations.kubernetes.gangs import Gang, gang_of
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.jobs import (
    DESCRIPTION,
    QUEUE,
    as_described,
    attempts_of,
    ending_of,
    job_spec_of,
    open_attempt,
    pod_start,
)
from gpuplan.integrations.kubernetes.objects import (
    GPU,
    Object,
    annotations,
    controller_of,
    created,
    instant,
    is_leaving,
    key_of,
    labels,
    node_of,
    requests,
)
from gpuplan.integrations.kubernetes.services import ServiceDeployment, services_of
from gpuplan.model.cluster import Node
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import Instant

KUEUE = "kueue.x-k8s.io/queue-name"
# No nodes at all would mean any node.
NO_NODE = "(none matches its selector, affinity and tolerations)"


class SnapshotBuilder:
    """`room` is what a job could be given: GPUs that are free, or whose pods are leaving."""

    def __init__(self, view: Inventory, now: Instant, grace: float) -> None:
        self._view, self._now, self._grace = view, now, grace
        self._free = Counter({node.name: node.gpus for node in view.nodes.values()})
        self._waiting: list[JobSpec] = []
        self._running: list[Attempt] = []
        self._stuck: dict[str, str] = {}
        services, warnings = services_of(view)
        self._warnings = [*view.warnings, *warnings]
        jobs = [job for job in view.jobs.values() if not ending_of(job)]
        of_jobs = {key_of(job): self._staying(job) for job in jobs}
        of_services = {service.settings.name: service.staying() for service in services}
        owned = {key_of(pod) for pods in (*of_jobs.values(), *of_services.values()) for pod in pods}
        lone = [pod for pod in view.pods if key_of(pod) not in owned]
        surplus = {key_of(pod) for service in services for pod in service.surplus()}
        leaving = {key_of(pod): pod for pod in lone if is_leaving(pod) or key_of(pod) in surplus}

        held = {key: self._seat(pods) for key, pods in of_jobs.items()}
        self._holdings = {name: self._seat(pods) for name, pods in of_services.items()}
        for pod in (pod for pod in lone if key_of(pod) not in leaving):
            self._add_pod(pod)
        for job in jobs:
            self._add_job(job, held[key_of(job)])
        self.room = dict(self._free)
        for service in services:
            self._add_pending(service)
        for pod in filter(node_of, leaving.values()):
            self._add_pod(pod, terminating=True)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            self._now,
            tuple(self._view.nodes.values()),
            sorted(self._waiting, key=attrgetter("submitted", "id")),
            self._running,
            {name: dict(nodes) for name, nodes in self._holdings.items()},
            stuck=self._stuck,
            warnings=self._warnings,
        )

    def _staying(self, job: Object) -> list[Object]:
        return [] if job["spec"].get("suspend") else self._view.pods_of(job)

    def _take(self, node: str, gpus: int) -> Counter[str]:
        taken = Counter({node: min(gpus, self._free[node])})
        self._free.subtract(taken)
        return +taken

    def _seat(self, pods: list[Object]) -> Counter[str]:
        return sum((self._take(node_of(pod), requests(pod["spec"]).gpus) for pod in pods), Counter())

    def _add_pod(self, pod: Object, terminating: bool = False) -> None:
        job, started = _spec_of_pod(pod, self._view), pod_start(pod)
        if is_leaving(pod):
            job = replace(job, limit_seconds=max(instant(pod["metadata"]["deletionTimestamp"]) - started, 1))
        if nodes := self._seat([pod]):
            self._running.append(
                Attempt(job, max(started, job.submitted), dict(nodes), terminating=terminating)
            )
        elif not node_of(pod) and NO_NODE not in job.nodes:
            self._waiting.append(job)

    def _add_job(self, thing: Object, nodes: Counter[str]) -> None:
        job, warning = spec_of_job(thing, self._view)
        self._warnings += filter(None, [warning, self._misuse(thing, job)])
        if job is None:
            return
        if gang := gang_of(thing, self._view):
            nodes += self._keep_promise(gang)
        pods = self._staying(thing)
        if nodes:
            attempt = attempts_of(thing, job, pods)[-1]
            self._running.append(replace(attempt, started=min(attempt.started, self._now), nodes=dict(nodes)))
        elif gang:  # It has no node now, and cannot be started before it is withdrawn.
            self._waiting.append(replace(job, managed=False))
        elif not any(map(node_of, pods)) and (job.managed or NO_NODE not in job.nodes):
            self._waiting.append(job)

    def _keep_promise(self, gang: Gang) -> Counter[str]:
        nodes = sum((self._take(node, gang.pod_gpus) for node in gang.promised()), Counter[str]())
        unplaced = gang.size - sum(bool(node_of(pod)) for pod in gang.pods)
        trouble = gang.trouble(self._now, self._grace, has_room=nodes.total() >= unplaced * gang.pod_gpus)
        if trouble and is_applied(gang.job, self._view.settings):
            self._stuck[key_of(gang.job)] = trouble
        return nodes

    def _add_pending(self, service: ServiceDeployment) -> None:
        """On its own nodes first, then on the emptiest, which the scheduler prefers."""
        holding, gpus = self._holdings[service.settings.name], service.settings.replica_gpus
        for _ in range(service.pending()):
            roomy = [node for node in service.open_nodes() if self._free[node] >= gpus]
            if not roomy:
                return
            holding += self._take(max(roomy, key=lambda node: (node in holding, self._free[node])), gpus)

    def _misuse(self, thing: Object, job: JobSpec | None) -> str | None:
        if (name := labels(thing).get(QUEUE)) is None or is_leaving(thing):
            return None
        if not self._view.settings.queue(name):
            return f"Job {key_of(thing)} names the queue '{name}', which is not in queues."
        if KUEUE in labels(thing):
            return f"Job {key_of(thing)} is also in a queue of Kueue, so gpuplan leaves it alone."
        if job and NO_NODE in job.nodes:
            return f"Job {job.id} cannot start: no node matches its selector, affinity and tolerations."
        if job is None and thing["spec"].get("suspend"):
            return f"Job {key_of(thing)} asks for no {GPU}, so gpuplan will not start it; unsuspend it."
        return None


def is_applied(job: Object, settings: Settings) -> bool:
    queue = settings.queue(labels(job).get(QUEUE, ""))
    return queue is not None and queue.apply and is_managed(job, settings)


def is_managed(job: Object, settings: Settings) -> bool:
    queue = settings.queue(labels(job).get(QUEUE, ""))
    if queue is None or KUEUE in labels(job) or is_leaving(job):
        return False
    return not queue.apply or bool(job["spec"].get("suspend")) or open_attempt(job) is not None


def spec_of_job(job: Object, view: Inventory) -> tuple[JobSpec | None, str | None]:
    """With a warning, if its description had to be ignored."""
    if (plain := job_spec_of(job)) is None:
        return None, None
    sited = _sited(
        replace(plain, managed=is_managed(job, view.settings)), job["spec"]["template"]["spec"], view
    )
    return as_described(job, sited, view.settings)


def _spec_of_pod(pod: Object, view: Inventory) -> JobSpec:
    about, asked = pod["metadata"], requests(pod["spec"])
    plain = JobSpec(
        id=f"{about['namespace']}/pod/{about['name']}",
        submitted=created(pod),
        gpus=asked.gpus,
        gpus_per_node=asked.gpus,
        cpus=asked.cpus,
        memory_gb=asked.memory_gb,
        limit_seconds=pod["spec"].get("activeDeadlineSeconds"),
        description={"user": about["namespace"], "name": controller_of(pod).get("name", about["name"])},
        manager="kubernetes",
        managed=False,
    )
    text = annotations(pod).get(DESCRIPTION, "")
    return described(_sited(plain, pod["spec"], view), about["namespace"], text, view.settings)[0]


def _sited(job: JobSpec, pod_spec: Object, view: Inventory) -> JobSpec:
    if not (eligible := view.eligible(pod_spec)):
        return replace(job, pools=view.siting.pools, nodes=(NO_NODE,))
    pools = tuple(dict.fromkeys(node.pool for node in eligible))
    narrowed = len(eligible) < sum(node.pool in pools for node in view.sited.values())
    pod_gpus = job.gpus_per_node or job.gpus
    together = _pods_per_node(job.gpus // pod_gpus, pod_gpus, eligible)
    return replace(
        job,
        pools=pools,
        nodes=tuple(node.name for node in eligible) if narrowed else (),
        gpus_per_node=pod_gpus * together,
        cpus=job.cpus * together,
        memory_gb=job.memory_gb * together,
    )


def _pods_per_node(pods: int, pod_gpus: int, nodes: Sequence[Node]) -> int:
    """One, unless there are too few nodes for that. Then the fewest that share the pods out evenly."""
    most = min(pods, max(node.gpus for node in nodes) // pod_gpus) if pods > 1 else 0
    for together in (count for count in range(1, most + 1) if pods % count == 0):
        islands = Counter((node.pool, node.island) for node in nodes if node.gpus >= together * pod_gpus)
        if max(islands.values()) * together >= pods:
            return together
    return 1
