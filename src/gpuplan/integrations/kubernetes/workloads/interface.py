"""What gpuplan needs of a kind of workload."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.devices import PodRequests
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import (
    UNREADABLE,
    Object,
    annotations,
    controller_of,
    created,
    instant,
    is_staying,
    is_terminating,
    labels,
    status_of,
    uid_of,
)
from gpuplan.integrations.kubernetes.recorded_attempts import (
    RecordedAttempt,
    open_attempt,
    recorded_attempts,
    update_attempt,
)
from gpuplan.integrations.kubernetes.resources import JOBS, PODS, Resource, Right
from gpuplan.model.jobs import Outcome
from gpuplan.model.units import Instant

QUEUE = "gpuplan/queue"
"""A label that you put on a job, to name its queue."""
DESCRIPTION = "gpuplan/job"
"""An annotation in which you may describe a job as a JSON object."""
KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"


class Ending(NamedTuple):
    """When and how a workload ended."""

    time: Instant
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class PodSet:
    """Identical pods of a workload: `count` of them at once, of which `finished` are not needed any more.

    The sets of one `stage` run together, after those of the stage before have finished. The pods of a set
    that `is_late` are made only once others run, so a start does not wait for them.
    """

    name: str
    spec: Object
    count: int
    finished: int = 0
    stage: int = 0
    is_late: bool = False

    @property
    def wanted(self) -> int:
        return max(self.count - self.finished, 0)


class Workload(ABC):
    """One job on Kubernetes, whatever its pods.

    A kind has a `name` for `kubernetes.kinds`. Its pods belong to it through its `parts`, and it also
    `reads` other resources. Starting and stopping it takes its `rights`, beyond those on pods.
    """

    name: ClassVar[str]
    resource: ClassVar[Resource]
    parts: ClassVar[tuple[Resource, ...]] = ()
    reads: ClassVar[tuple[Resource, ...]] = ()
    # Whether the chain of its pods' owners leads to its own object.
    owns_pods: ClassVar[bool] = True
    # Whether it makes new pods when it is started again. If not, a start cannot be taken back.
    remakes_pods: bool = True

    def __init__(self, obj: Object, inventory: Inventory) -> None:
        self.obj, self.inventory = obj, inventory

    # What each kind must say.

    @abstractmethod
    def pod_sets(self) -> Sequence[PodSet]: ...

    @abstractmethod
    def ending(self) -> Ending | None: ...

    @property
    @abstractmethod
    def is_suspended(self) -> bool: ...

    @abstractmethod
    def start(self, api: KubernetesApi, run: RecordedAttempt) -> None:
        """Note the attempt, and have its pods made. Any that have gpuplan's gate are then pinned."""

    @abstractmethod
    def stop(self, api: KubernetesApi, ended: Instant | None) -> None:
        """Suspend it, and close its attempt. With no `ended`, the attempt is forgotten."""

    @abstractmethod
    def release(self, api: KubernetesApi) -> None:
        """Resume it with no gate and no pin."""

    # What a kind may say otherwise.

    @classmethod
    def find(cls, inventory: Inventory) -> Iterable[Self]:
        return (cls(obj, inventory) for obj in inventory.items(cls.resource))

    @classmethod
    def rights(cls) -> tuple[Right, ...]:
        return cls.resource.rights("get", "patch")

    @classmethod  # noqa: B027
    def reconcile(cls, api: KubernetesApi, inventory: Inventory) -> None:
        """Do what the kind as a whole needs at each poll."""

    @classmethod  # noqa: B027
    def hold_back(cls, api: KubernetesApi, waiting: Sequence[Self]) -> None:
        """Act on the workloads that a cycle has left waiting, as Kueue's do by giving up their quota."""

    def follow_up(self, api: KubernetesApi) -> None:  # noqa: B027
        """Finish a start or a stop that takes several steps. It is called at each poll."""

    @property
    def subject(self) -> Object:
        """A reference to the object that its user knows it by."""
        names = {key: self.obj["metadata"].get(key, "") for key in ("name", "uid")}
        return {"apiVersion": self.resource.api_version, "kind": self.resource.kind, **names}

    @property
    def queue(self) -> str | None:
        return labels(self.obj).get(QUEUE)

    @property
    def description(self) -> str:
        return annotations(self.obj).get(DESCRIPTION, "")

    @property
    def submitted(self) -> Instant:
        return created(self.obj)

    @property
    def series(self) -> str:
        """The name that it shares with earlier runs of the same work."""
        metadata = self.obj["metadata"]
        return str(
            controller_of(self.obj).get("name")
            or metadata.get("generateName", "").rstrip("-")
            or metadata["name"]
        )

    @property
    def limit_seconds(self) -> float | None:
        return self.obj["spec"].get("activeDeadlineSeconds") or None

    @property
    def resumed(self) -> Instant | None:
        """When it was last resumed, by its own account."""
        return instant(time) if (time := status_of(self.obj).get("startTime")) else None

    @property
    def fault(self) -> str | None:
        """Why gpuplan cannot plan it, as the rest of a sentence that begins with its name."""
        if KUEUE_QUEUE in labels(self.obj):
            return "is also in a queue of Kueue, so gpuplan leaves it alone"
        return None

    @property
    def is_admissible(self) -> bool:
        """Whether nothing but gpuplan keeps it waiting."""
        return not is_terminating(self.obj)

    @property
    def is_settled(self) -> bool:
        """Whether its operator has finished suspending it, so that it can be edited and started."""
        return True

    @property
    def depends_on_gpuplan(self) -> bool:
        """Whether gpuplan has gated or started it, and so must see it through, whatever its queue."""
        return bool(recorded_attempts(self.obj))

    def start_failure(self, seconds_since_start: float) -> str | None:
        """Why its start has failed, if it has waited in vain for something other than its pods."""
        return None

    def update_attempt(self, api: KubernetesApi, **fields: bool) -> None:
        self.edit(api, lambda obj: update_attempt(obj, **fields))

    @cached_property
    def owned(self) -> list[tuple[Resource, Object]]:
        """Its parts and its pods."""
        return self.inventory.owned_by(uid_of(self.obj))

    # What follows from that.

    @cached_property
    def id(self) -> str:
        return job_id(self.namespace, self.subject)

    @property
    def namespace(self) -> str:
        return str(self.obj["metadata"]["namespace"])

    def __str__(self) -> str:
        return f"{self.subject['kind']} {self.namespace}/{self.subject['name']}"

    @cached_property
    def has_ended(self) -> bool:
        """Whether it has ended. One whose status cannot be read counts as unfinished."""
        try:
            return self.ending() is not None
        except UNREADABLE:
            return False

    @cached_property
    def gpu_sets(self) -> list[tuple[PodSet, PodRequests]]:
        """Its pod sets that have GPUs, each with what one pod requests."""
        asked = (
            (each, self.inventory.devices.requests(each.spec, self.namespace)) for each in self.pod_sets()
        )
        return [(each, amounts) for each, amounts in asked if amounts.gpus]

    @cached_property
    def all_pods(self) -> list[Object]:
        return [obj for resource, obj in self.owned if resource is PODS]

    @cached_property
    def pods(self) -> list[Object]:
        """Its pods that are neither finished nor terminating."""
        return list(filter(is_staying, self.all_pods))

    @property
    def is_managed(self) -> bool:
        """Whether gpuplan plans it, be it only in shadow."""
        queue = self.inventory.settings.queue(self.queue or "")
        if queue is None or self.fault or not self.is_admissible:
            return False
        return not queue.apply or self.is_suspended or open_attempt(self.obj) is not None

    @property
    def is_applied(self) -> bool:
        """Whether gpuplan may really start and stop it."""
        queue = self.inventory.settings.queue(self.queue or "")
        return queue is not None and queue.apply and self.is_managed

    def edit(self, api: KubernetesApi, change: Callable[[Object], None], part: str = "") -> None:
        self.obj = api.edit(self.resource, self.obj, change, part)


def job_id(namespace: str, reference: Object) -> str:
    """`namespace/name` for a Job, and `namespace/kind/name` for any other kind."""
    if (reference.get("apiVersion"), reference["kind"]) == (JOBS.api_version, JOBS.kind):
        return f"{namespace}/{reference['name']}"
    return f"{namespace}/{reference['kind'].lower()}/{reference['name']}"
