"""The JobSet: several Jobs, which may start one after another."""

from collections.abc import Sequence
from typing import ClassVar

from gpuplan.integrations.kubernetes.objects import Object, status_of
from gpuplan.integrations.kubernetes.resources import JOBS, Resource, Right
from gpuplan.integrations.kubernetes.workloads.interface import PodSet
from gpuplan.integrations.kubernetes.workloads.job import pod_count
from gpuplan.integrations.kubernetes.workloads.suspendable import JOB_RIGHTS, Suspendable

JOBSETS = Resource("jobset.x-k8s.io/v1alpha2", "JobSet", "jobsets")


class JobSet(Suspendable):
    """Several Jobs, which may start in stages. Submit it with `spec.suspend: true`.

    A Job that depends on another's completion reuses that Job's GPUs. So a JobSet is as large as its largest
    stage, and holds those GPUs from its start until its last stage with GPUs.
    """

    name, resource, parts = "JobSet", JOBSETS, (JOBS,)
    endings: ClassVar = {"Completed": "completed", "Failed": "failed"}

    @classmethod
    def rights(cls) -> tuple[Right, ...]:
        return (*super().rights(), *JOB_RIGHTS)

    def pod_sets(self) -> list[PodSet]:
        return replicated_pod_sets(self.obj["spec"], status_of(self.obj).get("replicatedJobsStatus") or ())

    @property
    def is_settled(self) -> bool:
        return not any(status_of(job).get("active") for resource, job in self.owned if resource is JOBS)


def replicated_pod_sets(jobset_spec: Object, statuses: Sequence[Object]) -> list[PodSet]:
    """A Job that depends on another's completion is in a later stage. With any dependency, it is late."""
    succeeded = {status["name"]: status.get("succeeded", 0) for status in statuses}
    in_order = jobset_spec.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder"
    sets: dict[str, PodSet] = {}
    for job in jobset_spec.get("replicatedJobs", ()):
        name, spec, needs = job["name"], job["template"]["spec"], job.get("dependsOn", ())
        stage = max((sets[need["name"]].stage + (need["status"] == "Complete") for need in needs), default=0)
        count, finished = (
            jobs * pod_count(spec) for jobs in (job.get("replicas", 1), succeeded.get(name, 0))
        )
        sets[name] = PodSet(
            name, spec["template"]["spec"], count, finished, stage, bool(needs or (in_order and sets))
        )
    return list(sets.values())
