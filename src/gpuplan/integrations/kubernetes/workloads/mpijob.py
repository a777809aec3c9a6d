"""The MPIJob of Kubeflow's MPI operator."""

from dataclasses import replace

from gpuplan.integrations.kubernetes.resources import JOBS, Resource, Right
from gpuplan.integrations.kubernetes.workloads.interface import PodSet
from gpuplan.integrations.kubernetes.workloads.pytorchjob import KubeflowJob
from gpuplan.integrations.kubernetes.workloads.suspendable import JOB_RIGHTS


class MpiJob(KubeflowJob):
    """Workers, and a launcher in a Job of its own. Submit it with `spec.runPolicy.suspend: true`."""

    name, resource, parts = "MPIJob", Resource("kubeflow.org/v2beta1", "MPIJob", "mpijobs"), (JOBS,)
    replica_specs = "mpiReplicaSpecs"

    @classmethod
    def rights(cls) -> tuple[Right, ...]:
        return (*super().rights(), *JOB_RIGHTS)

    def pod_sets(self) -> list[PodSet]:
        waits = self.obj["spec"].get("launcherCreationPolicy") == "WaitForWorkersReady"
        return [replace(each, is_late=waits and each.name == "Launcher") for each in super().pod_sets()]
