"""The LeaderWorkerSet, whose replicas are groups of pods, and so may span nodes."""

from gpuplan.integrations.kubernetes.objects import Object, labels
from gpuplan.integrations.kubernetes.resources import Resource
from gpuplan.integrations.kubernetes.services.statefulset import MOST_REPLICAS, StatefulSet

NAME, GROUP = "leaderworkerset.sigs.k8s.io/name", "leaderworkerset.sigs.k8s.io/group-index"


class LeaderWorkerSet(StatefulSet):
    """Each replica is a leader and its workers. The highest group goes first, and groups are never moved.

    `replica_gpus` is that of a whole group. Its pods must all ask for the same number of GPUs, though the
    leader may ask for none. A group that has only some of its pods counts as serving nothing.
    """

    resource = Resource("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "leaderworkersets")

    def pod_specs(self) -> list[Object]:
        group = self.obj["spec"]["leaderWorkerTemplate"]
        leader, worker = group.get("leaderTemplate") or group["workerTemplate"], group["workerTemplate"]
        return [leader["spec"], *[worker["spec"]] * (min(group.get("size", 1), MOST_REPLICAS) - 1)]

    def owns(self, pod: Object) -> bool:
        is_named = labels(pod).get(NAME) == self.obj["metadata"]["name"]
        return bool(is_named and pod["metadata"]["namespace"] == self.namespace)

    def index_of(self, pod: Object) -> int | None:
        return int(index) if (index := labels(pod).get(GROUP, "")).isdecimal() else None
