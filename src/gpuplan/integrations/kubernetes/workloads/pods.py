"""Pods that were made with gpuplan's gate: one alone, or a group that starts together."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Self

from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import (
    Object,
    annotations,
    created,
    is_finished,
    is_gated,
    is_staying,
    key_of,
    labels,
    set_gate,
)
from gpuplan.integrations.kubernetes.observed import ending_of
from gpuplan.integrations.kubernetes.recorded_attempts import (
    RecordedAttempt,
    close_attempt,
    open_attempt,
    recorded_attempts,
    update_attempt,
    write_attempt,
)
from gpuplan.integrations.kubernetes.resources import PODS, Resource, Right
from gpuplan.integrations.kubernetes.workloads.interface import QUEUE, Ending, PodSet, Workload, job_id
from gpuplan.model.units import Instant

GROUP = "gpuplan/pod-group"
"""A label that you put on plain pods which must start together. Kueue's `pod-group-name` is read too."""
GROUP_SIZE = "gpuplan/pod-group-size"
"""An annotation that you put on each pod of a group, to say how many pods the group has."""
GROUP_MARKS = {
    GROUP: GROUP_SIZE,
    "kueue.x-k8s.io/pod-group-name": "kueue.x-k8s.io/pod-group-total-count",
}


class PodGroup(Workload):
    """A pod, or a group of pods, created with the scheduling gate `gpuplan/placement` and a queue's label.

    gpuplan stops pods by deleting them, and never creates one. So call them checkpointable, or put them in a
    checkpointable queue, only if something makes them again. The new pods are a new job. A pin cannot be
    undone, so a pinned pod that fails to start is not withdrawn.
    """

    name, resource = "Pod", PODS
    owns_pods = remakes_pods = False

    def __init__(self, pods: Sequence[Object], inventory: Inventory) -> None:
        self._members = sorted(pods, key=lambda pod: (not recorded_attempts(pod), created(pod), key_of(pod)))
        super().__init__(self._members[0], inventory)

    @classmethod
    def find(cls, inventory: Inventory) -> Iterator[Self]:
        groups = defaultdict(list)
        for pod in inventory.items(PODS):
            if QUEUE in labels(pod):
                groups[pod["metadata"]["namespace"], _group_of(pod) or pod["metadata"]["uid"]].append(pod)
        for pods in groups.values():
            yield from (cls(generation, inventory) for generation in _generations(pods))

    @classmethod
    def rights(cls) -> tuple[Right, ...]:
        return PODS.rights("delete")

    @cached_property
    def id(self) -> str:
        group = _group_of(self.obj)
        return job_id(self.namespace, {"kind": "PodGroup", "name": group} if group else self.subject)

    @cached_property
    def owned(self) -> list[tuple[Resource, Object]]:
        return [(PODS, pod) for pod in self._members]

    @property
    def series(self) -> str:
        return _group_of(self.obj) or super().series

    @property
    def resumed(self) -> None:
        return None

    def pod_sets(self) -> list[PodSet]:
        """A pod that was lost and replaced does not count twice."""
        pods = sorted(self._members, key=is_staying, reverse=True)[: self._size]
        return [PodSet(pod["metadata"]["name"], pod["spec"], 1, int(not is_staying(pod))) for pod in pods]

    def ending(self) -> Ending | None:
        if self.pods or self.is_suspended or not any(map(is_finished, self._members)):
            return None
        return ending_of(self._members)

    @cached_property
    def has_ended(self) -> bool:
        return not self.pods

    @property
    def is_suspended(self) -> bool:
        if recorded_attempts(self.obj):
            return open_attempt(self.obj) is None
        return bool(self.pods) and all(is_gated(pod["spec"]) for pod in self.pods)

    @property
    def fault(self) -> str | None:
        if self._size < 1:
            return f"needs the number of its group's pods in the annotation {GROUP_SIZE}"
        if self.is_suspended and len(self.pods) < self._size:
            return f"waits for the rest of its group, which has {len(self.pods)} of {self._size} pods"
        if self.is_suspended and len(self.pods) > self._size:
            return f"has {len(self.pods)} pods in its group, whose size is given as {self._size}"
        return super().fault

    @property
    def depends_on_gpuplan(self) -> bool:
        return any(is_gated(pod["spec"]) for pod in self.pods)

    def start(self, api: KubernetesApi, run: RecordedAttempt) -> None:
        self._edit_each(api, partial(write_attempt, run=run))

    def update_attempt(self, api: KubernetesApi, **fields: bool) -> None:
        self._edit_each(api, lambda pod: update_attempt(pod, **fields))

    def stop(self, api: KubernetesApi, ended: Instant | None) -> None:
        self._edit_each(api, partial(close_attempt, ended=ended))
        for pod in self.pods if ended is not None else ():
            api.delete(PODS, pod)

    def follow_up(self, api: KubernetesApi) -> None:
        """Finish a stop that a crash cut short, and give the note to a pod that replaces another."""
        if runs := recorded_attempts(self.obj):
            for pod in self.pods:
                if runs[-1].ended is not None:
                    api.delete(PODS, pod)
                elif not recorded_attempts(pod):
                    api.edit(PODS, pod, partial(write_attempt, run=runs[-1]))

    def release(self, api: KubernetesApi) -> None:
        self._edit_each(api, lambda pod: set_gate(pod["spec"], False))

    def _edit_each(self, api: KubernetesApi, change: Callable[[Object], None]) -> None:
        """Every pod carries the record of the attempt, since any of them may be lost."""
        for pod in self._members:
            api.edit(PODS, pod, change)

    @cached_property
    def _size(self) -> int:
        """How many pods it has when it is whole, or 0 if it does not say."""
        if not _group_of(self.obj):
            return 1
        sizes = (annotations(self.obj).get(key, "") for key in GROUP_MARKS.values())
        return next((int(size) for size in sizes if size.isdecimal() and len(size) < 10), 0)


def _group_of(pod: Object) -> str | None:
    return next(filter(None, map(labels(pod).get, GROUP_MARKS)), None)


def _generations(pods: Sequence[Object]) -> Iterator[list[Object]]:
    """A group's pods, by attempt. Those with no note join the attempt that is under way, or wait together."""
    by_start: dict[Instant | None, list[Object]] = defaultdict(list)
    for pod in pods:
        runs = recorded_attempts(pod)
        by_start[runs[-1].started if runs else None].append(pod)
    new = by_start.pop(None, [])
    for generation in by_start.values():
        if any(is_staying(pod) and open_attempt(pod) for pod in generation):
            generation, new = [*generation, *new], []
        yield generation
    if new:
        yield new
