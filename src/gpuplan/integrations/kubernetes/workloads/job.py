"""The Job of Kubernetes itself."""

from typing import ClassVar

from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.objects import (
    Object,
    annotations,
    is_terminating,
    pod_end,
    status_of,
    uid_of,
)
from gpuplan.integrations.kubernetes.resources import JOBS, Right
from gpuplan.integrations.kubernetes.workloads.interface import Ending, PodSet
from gpuplan.integrations.kubernetes.workloads.suspendable import JOB_RIGHTS, Suspendable, without_start_time

INDEX = "batch.kubernetes.io/job-completion-index"


class Job(Suspendable):
    """Kubernetes' own Job, whose `parallelism` pods start together. Submit it with `spec.suspend: true`."""

    name, resource = "Job", JOBS
    endings: ClassVar = {"Complete": "completed", "Failed": "failed"}

    @classmethod
    def rights(cls) -> tuple[Right, ...]:
        return JOB_RIGHTS

    def pod_sets(self) -> list[PodSet]:
        spec, succeeded = self.obj["spec"], status_of(self.obj).get("succeeded", 0)
        count = pod_count(spec)
        return [PodSet("main", spec["template"]["spec"], count, count - pod_count(spec, succeeded))]

    def ending(self) -> Ending | None:
        """Its pods tell of its success a second or two before its controller does."""
        if (ending := super().ending()) or self.is_suspended or self.pods:
            return ending
        done = [
            pod
            for pod in self.all_pods
            if status_of(pod).get("phase") == "Succeeded" and not is_terminating(pod)
        ]
        indexes = {annotations(pod).get(INDEX, uid_of(pod)) for pod in done}
        if not done or len(indexes) < (self.obj["spec"].get("completions") or 1):
            return None
        return Ending(max(map(pod_end, done)), "completed")

    @property
    def is_settled(self) -> bool:
        return not status_of(self.obj).get("active")

    def prepare_for_edit(self, api: KubernetesApi) -> None:
        self.obj = without_start_time(api, self.obj)


def pod_count(job_spec: Object, succeeded: int = 0) -> int:
    """How many pods of a Job run together, once that many have succeeded."""
    parallelism: int = job_spec.get("parallelism", 1)
    completions: int | None = job_spec.get("completions")
    together = parallelism - succeeded if completions is None else min(parallelism, completions - succeeded)
    return max(0, together)
