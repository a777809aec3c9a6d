"""The RayJob of KubeRay, which makes a Ray cluster for each run."""

from gpuplan.integrations.kubernetes.objects import instant, status_of
from gpuplan.integrations.kubernetes.resources import JOBS, Resource
from gpuplan.integrations.kubernetes.workloads.interface import Ending, PodSet
from gpuplan.integrations.kubernetes.workloads.suspendable import Suspendable

RAY_CLUSTERS = Resource("ray.io/v1", "RayCluster", "rayclusters")


class RayJob(Suspendable):
    """A Ray head and its workers. Submit it with `spec.suspend: true` and `shutdownAfterJobFinishes: true`.

    A stop deletes its cluster, and Ray gives the job no notice. With autoscaling, it is planned at the size
    that it starts with, and further workers are not pinned.
    """

    name, resource, parts = "RayJob", Resource("ray.io/v1", "RayJob", "rayjobs"), (RAY_CLUSTERS, JOBS)

    def pod_sets(self) -> list[PodSet]:
        if not (cluster := self.obj["spec"].get("rayClusterSpec")):
            return []
        sets = [PodSet("head", cluster["headGroupSpec"]["template"]["spec"], 1)]
        for group in cluster.get("workerGroupSpecs") or ():
            least, hosts = group.get("minReplicas", 0), group.get("numOfHosts", 1)
            replicas = 0 if group.get("suspend") else max(group.get("replicas", 0), least)
            optional = max(replicas - least, 0) if cluster.get("enableInTreeAutoscaling") else 0
            sets.append(
                PodSet(group["groupName"], group["template"]["spec"], replicas * hosts, optional * hosts)
            )
        return sets

    def ending(self) -> Ending | None:
        status = status_of(self.obj)
        if self._state not in ("Complete", "Failed", "ValidationFailed"):
            return None
        time = instant(status["endTime"]) if "endTime" in status else self.resumed or self.submitted
        if status.get("reason") == "DeadlineExceeded":
            return Ending(time, "timeout")
        if status.get("jobStatus") == "STOPPED":
            return Ending(time, "cancelled")
        return Ending(
            time,
            "completed" if self._state == "Complete" and status.get("jobStatus") != "FAILED" else "failed",
        )

    @property
    def fault(self) -> str | None:
        if self.obj["spec"].get("clusterSelector") or not self.obj["spec"].get("shutdownAfterJobFinishes"):
            return "cannot be suspended; it needs shutdownAfterJobFinishes: true, and no clusterSelector"
        return super().fault

    @property
    def is_settled(self) -> bool:
        """While its cluster exists, the operator ignores edits to the templates."""
        return not any(resource is RAY_CLUSTERS for resource, _ in self.owned)

    @property
    def _state(self) -> str:
        return str(status_of(self.obj).get("jobDeploymentStatus", ""))
