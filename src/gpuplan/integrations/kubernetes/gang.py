"""The pods of a workload that gpuplan has started: the places that they still need, and whether they run."""

import math
from collections import Counter
from functools import cached_property

from gpuplan.integrations.kubernetes.layout import pack
from gpuplan.integrations.kubernetes.objects import (
    Object,
    created,
    is_bound,
    is_gated,
    is_working,
    key_of,
    pod_start,
    status_of,
)
from gpuplan.integrations.kubernetes.recorded_attempts import RecordedAttempt, open_attempt
from gpuplan.integrations.kubernetes.workloads.interface import Workload
from gpuplan.model.units import Instant

FATAL_REASONS = {"InvalidImageName", "ErrImageNeverPull"}


class Gang:
    """A workload in the attempt `run`. Its `pods` include those without GPUs, which are never pinned."""

    def __init__(self, workload: Workload, run: RecordedAttempt) -> None:
        self.workload, self.run, self.pods = workload, run, workload.pods
        self._nodes, self._gpus_of = workload.inventory.nodes, workload.inventory.gpus_of
        self._gpu_pods = sorted(filter(self._gpus_of, self.pods), key=key_of)

    @cached_property
    def size(self) -> int:
        """How many pods it should have by now."""
        return sum(each.wanted for each in self.workload.pod_sets() if not each.is_late)

    @property
    def is_whole(self) -> bool:
        """Whether all its pods work. Those that come late count once they exist."""
        return len(self.pods) >= max(self.size, 1) and all(map(is_working, self.pods))

    @property
    def has_gpu_pods(self) -> bool:
        """Whether all its pods with GPUs exist, apart from those that come late."""
        return len(self._gpu_pods) >= sum(
            each.wanted for each, _ in self.workload.gpu_sets if not each.is_late
        )

    def places(self) -> list[tuple[Object, str | None]]:
        """Each gated pod with GPUs, and its planned node if that works and has room."""
        placed = zip(self._unplaced, self._packed, strict=False)
        return [(pod, node) for pod, node in placed if is_gated(pod["spec"])]

    def reserved(self) -> Counter[str]:
        """The GPUs to keep for its pods that are yet to be scheduled, or to be made."""
        reserved = Counter[str]()
        if len(self._stages) > 1:
            return self._pinned + self._room
        for gpus, node in zip(self._needs, self._packed, strict=True):
            reserved += Counter({node: gpus} if node else {})
        return self._pinned + reserved

    def stuck_reason(self, now: Instant, grace: float, got: Counter[str]) -> str | None:
        """Why it should return to the queue, if it `got` these of its reserved GPUs.

        Once it has begun, it never does while any of its pods works.
        """
        if self.is_whole or not self.run.pinned or (self.run.begun and any(map(is_working, self.pods))):
            return None
        if self.run.begun and not self.pods:  # It is about to end, or to replace them.
            return None
        if not (self.workload.remakes_pods or all(pod["spec"].get("schedulingGates") for pod in self.pods)):
            return None
        reasons = sorted({reason for pod in self.pods for reason in waiting_reasons(pod)})
        if fatal := FATAL_REASONS.intersection(reasons):
            return f"Its image cannot be used: {min(fatal)}."
        if None in self._packed or got != self.reserved():
            return "A node that it was given has failed, or other pods have taken its GPUs."
        since = max(map(created, self.pods)) if self.run.begun else self._had_its_gpus()
        if now - since <= grace:
            return self.workload.start_failure(now - self.run.started)
        if len(self.pods) < self.size:
            reasons.append(f"only {len(self.pods)} of {self.size} exist; see its events")
        why = "; ".join(reasons) or "no reason is given"
        return f"Its pods are not all running after {grace:g} s: {why}."

    def _had_its_gpus(self) -> Instant:
        """The time that other pods took to terminate is no part of its own time to start."""
        have_nodes = self.has_gpu_pods and all(map(is_bound, self._gpu_pods))
        bound = max(map(pod_start, self._gpu_pods), default=math.inf) if have_nodes else math.inf
        return max(self.run.started, min(self.run.free_by, bound))

    @cached_property
    def _stages(self) -> list[Counter[int]]:
        """The pods that it still needs, by their GPUs. The first stage is the current one."""
        stages: dict[int, Counter[int]] = {}
        for each, asked in self.workload.gpu_sets:
            if each.wanted:
                stages.setdefault(each.stage, Counter())[asked.gpus] += each.wanted
        return [stages[stage] for stage in sorted(stages)]

    @cached_property
    def _unplaced(self) -> list[Object]:
        return [pod for pod in self._gpu_pods if not (is_bound(pod) or self._pin_of(pod))]

    @cached_property
    def _needs(self) -> list[int]:
        """The GPUs of each unplaced pod, and then of each that is yet to be made."""
        (stage, *later), made = self._stages or [Counter()], Counter(map(self._gpus_of, self._gpu_pods))
        # An operator makes the next stage's pods before it says that this one has ended.
        missing = Counter[int]() if later and made - stage else stage - made
        most = sum(self.run.nodes.values()) + 1  # Its user may since have asked for any number of pods.
        return [
            *map(self._gpus_of, self._unplaced),
            *(gpus for gpus, n in missing.items() for _ in range(min(n, most))),
        ]

    @cached_property
    def _packed(self) -> list[str | None]:
        return pack(self._needs, self._room)

    @cached_property
    def _room(self) -> Counter[str]:
        """The planned GPUs of working nodes that no pod has, or is on its way to."""
        room = Counter({node: gpus for node, gpus in self.run.nodes.items() if node in self._nodes.working})
        for pod in filter(is_bound, self._gpu_pods):
            room[self._nodes.of(pod)] -= self._gpus_of(pod)
        return room - self._pinned

    @cached_property
    def _pinned(self) -> Counter[str]:
        """The GPUs of its pods that are on their way to a node."""
        pinned = Counter[str]()
        for pod in self._gpu_pods:
            if not is_bound(pod) and (node := self._pin_of(pod)):
                pinned[node] += self._gpus_of(pod)
        return pinned

    def _pin_of(self, pod: Object) -> str | None:
        selector = {} if is_gated(pod["spec"]) else pod["spec"].get("nodeSelector", {})
        working = (node for node in self.run.nodes if node in self._nodes.working)
        return next(
            (node for node in working if self._nodes.selector(node).items() <= selector.items()), None
        )


def gang_of(workload: Workload) -> Gang | None:
    run = open_attempt(workload.obj)
    return Gang(workload, run) if run and not (workload.is_suspended or workload.has_ended) else None


def waiting_reasons(pod: Object) -> list[str]:
    status = status_of(pod)
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    reasons = [container.get("state", {}).get("waiting", {}).get("reason") for container in containers]
    reasons += [c.get("message") for c in status.get("conditions", ()) if c.get("reason") == "Unschedulable"]
    return list(filter(None, reasons))
