"""The TrainJob of Kubeflow Trainer 2.2 and later, whose templates are in a runtime that many jobs share."""

from copy import deepcopy
from typing import ClassVar

from gpuplan.integrations.kubernetes.objects import GATE, Object, labels, status_of
from gpuplan.integrations.kubernetes.resources import JOBS, Resource, Right
from gpuplan.integrations.kubernetes.workloads.interface import PodSet
from gpuplan.integrations.kubernetes.workloads.jobset import JOBSETS, replicated_pod_sets
from gpuplan.integrations.kubernetes.workloads.suspendable import JOB_RIGHTS, Suspendable

_VERSION = "trainer.kubeflow.org/v1alpha1"
RUNTIMES = Resource(_VERSION, "TrainingRuntime", "trainingruntimes")
CLUSTER_RUNTIMES = Resource(_VERSION, "ClusterTrainingRuntime", "clustertrainingruntimes")
STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
# Whose entry in `runtimePatches` is gpuplan's.
MANAGER = "gpuplan/planner"


class TrainJob(Suspendable):
    """A job of Kubeflow Trainer 2.2 or later. Submit it with `spec.suspend: true`.

    It is planned as the JobSet that it makes, so it holds its GPUs while its initializers run. gpuplan adds
    its gate through an entry in `runtimePatches`, which an older Trainer refuses.
    """

    name, resource = "TrainJob", Resource(_VERSION, "TrainJob", "trainjobs")
    parts, reads = (JOBSETS, JOBS), (RUNTIMES, CLUSTER_RUNTIMES)
    endings: ClassVar = {"Complete": "completed", "Failed": "failed"}

    @classmethod
    def rights(cls) -> tuple[Right, ...]:
        return (*super().rights(), *JOB_RIGHTS)

    def pod_sets(self) -> list[PodSet]:
        made = next((obj["spec"] for resource, obj in self.owned if resource is JOBSETS), None)
        return replicated_pod_sets(made or self._from_runtime(), self._statuses)

    @property
    def is_settled(self) -> bool:
        return not any(status["active"] for status in self._statuses)

    @property
    def is_gated(self) -> bool:
        return any(patch["manager"] == MANAGER for patch in self.obj["spec"].get("runtimePatches", ()))

    def set_gate(self, gated: bool) -> None:
        patches = [p for p in self.obj["spec"].pop("runtimePatches", ()) if p["manager"] != MANAGER]
        if gated:
            template = {"spec": {"template": {"spec": {"schedulingGates": [{"name": GATE}]}}}}
            jobs = [{"name": each.name, "template": template} for each, _ in self.gpu_sets]
            patches.append(
                {"manager": MANAGER, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}
            )
        if patches:
            self.obj["spec"]["runtimePatches"] = patches

    @property
    def _statuses(self) -> list[Object]:
        return status_of(self.obj).get("jobsStatus") or []

    def _from_runtime(self) -> Object:
        """The JobSet that the operator is yet to make: the runtime's, at the size that the job asks for."""
        reference, trainer = self.obj["spec"]["runtimeRef"], self.obj["spec"].get("trainer", {})
        if reference.get("kind") == RUNTIMES.kind:
            runtime = self.inventory.get(RUNTIMES, f"{self.namespace}/{reference['name']}")
        else:
            runtime = self.inventory.get(CLUSTER_RUNTIMES, f"/{reference['name']}")
        if runtime is None:
            raise LookupError(f"there is no runtime {reference['name']}")
        jobset: Object = deepcopy(runtime["spec"]["template"]["spec"])
        nodes = trainer.get("numNodes") or runtime["spec"].get("mlPolicy", {}).get("numNodes", 1)
        for job in (job["template"] for job in jobset["replicatedJobs"]):
            if labels(job).get(STEP) == "trainer":
                job["spec"] |= {"parallelism": nodes, "completions": nodes}
                for container in job["spec"]["template"]["spec"]["containers"]:
                    if container["name"] == "node" and "resourcesPerNode" in trainer:
                        container["resources"] = trainer["resourcesPerNode"]
        return jobset
