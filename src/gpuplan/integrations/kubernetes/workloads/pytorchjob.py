"""The PyTorchJob of Kubeflow's training operator 1."""

from typing import ClassVar

from gpuplan.integrations.kubernetes.objects import Object, status_of
from gpuplan.integrations.kubernetes.resources import Resource
from gpuplan.integrations.kubernetes.workloads.interface import PodSet
from gpuplan.integrations.kubernetes.workloads.suspendable import Suspendable


class KubeflowJob(Suspendable):
    """What Kubeflow's first jobs share: a `runPolicy`, and a pod set for each role in `replica_specs`."""

    replica_specs: ClassVar[str]
    endings: ClassVar = {"Succeeded": "completed", "Failed": "failed"}

    @property
    def policy(self) -> Object:
        return self.obj["spec"].get("runPolicy") or {}

    @property
    def limit_seconds(self) -> float | None:
        return self.policy.get("activeDeadlineSeconds") or None

    def pod_sets(self) -> list[PodSet]:
        statuses = status_of(self.obj).get("replicaStatuses") or {}
        return [
            PodSet(
                role,
                spec["template"]["spec"],
                spec.get("replicas", 1),
                statuses.get(role, {}).get("succeeded", 0),
            )
            for role, spec in self.obj["spec"][self.replica_specs].items()
        ]


class PyTorchJob(KubeflowJob):
    """A master and its workers. Submit it with `spec.runPolicy.suspend: true`.

    An elastic job is planned at its `replicas`.
    """

    name, resource = "PyTorchJob", Resource("kubeflow.org/v1", "PyTorchJob", "pytorchjobs")
    replica_specs = "pytorchReplicaSpecs"
