"""The usual marks of a spot node, and of its being about to be taken away."""

from gpuplan.integrations.kubernetes.objects import Object, condition, is_finished, labels

LABELS = {
    "karpenter.sh/capacity-type": "spot",
    "eks.amazonaws.com/capacityType": "spot",
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "kubernetes.azure.com/scalesetpriority": "spot",
}
# The keys of the taints that mean that a node is about to be taken away.
NOTICES = frozenset(
    {
        "karpenter.sh/disrupted",
        "karpenter.sh/disruption",
        "aws-node-termination-handler/spot-itn",
        "aws-node-termination-handler/rebalance-recommendation",
        "aws-node-termination-handler/scheduled-maintenance",
        "aws-node-termination-handler/asg-lifecycle-termination",
        "cloud.google.com/impending-node-termination",
        "ToBeDeletedByClusterAutoscaler",
    }
)


def is_labelled(node: Object) -> bool:
    return any(labels(node).get(key, "").lower() == value for key, value in LABELS.items())


def has_notice(node: Object) -> bool:
    return any(taint["key"] in NOTICES for taint in node["spec"].get("taints", ()))


def is_disrupted(pod: Object) -> bool:
    """Whether it is being driven off its node. One that only makes way for another pod is not."""
    target = condition(pod, "DisruptionTarget")
    return target is not None and target.get("reason") != "PreemptionByScheduler" and not is_finished(pod)
