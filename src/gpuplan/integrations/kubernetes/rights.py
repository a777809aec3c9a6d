"""The rights that gpuplan needs, for just what its settings switch on."""

from collections.abc import Sequence

from gpuplan.integrations.kubernetes.resources import EVENTS, NODES, PODS, Right
from gpuplan.integrations.kubernetes.workloads import owners_of
from gpuplan.integrations.kubernetes.workloads.interface import Workload


def to_observe(kinds: Sequence[type[Workload]]) -> set[Right]:
    resources = {NODES, PODS, *owners_of(kinds), *(r for kind in kinds for r in (kind.resource, *kind.reads))}
    return {right for resource in resources for right in resource.rights("list", "watch")}


def to_start(kinds: Sequence[type[Workload]]) -> set[Right]:
    return {*PODS.rights("get", "patch"), *(right for kind in kinds for right in kind.rights())}


TO_TELL = set(EVENTS.rights("create", "patch"))
