"""A Job that gpuplan has started: the places that its pods still need, and whether they will get them."""

from collections import Counter
from dataclasses import dataclass

from gpuplan.clusters.kubernetes.pods import HOSTNAME, is_gated, is_working, node_of, waiting_reasons
from gpuplan.clusters.kubernetes.view import View
from gpuplan.domain.units import Instant
from gpuplan.history.kubernetes.jobs import ending_of, pod_count
from gpuplan.history.kubernetes.objects import Object, created, requests
from gpuplan.history.kubernetes.runs import Run, open_run

HOPELESS = {"InvalidImageName", "ErrImageNeverPull"}


@dataclass(frozen=True, slots=True)
class Gang:
    job: Object
    run: Run
    view: View

    @property
    def pods(self) -> list[Object]:
        return self.view.pods_of(self.job)

    @property
    def pod_gpus(self) -> int:
        return requests(self.job["spec"]["template"]["spec"]).gpus

    @property
    def size(self) -> int:
        return pod_count(self.job, self.job["status"].get("succeeded", 0))

    @property
    def is_whole(self) -> bool:
        return sum(map(is_working, self.pods)) >= self.size

    def promised(self) -> list[str]:
        """A node for each pod that is yet to be scheduled."""
        bound = [node_of(pod) for pod in self.pods if node_of(pod)]
        return [*self._pinned(), *self.vacancies()][: max(0, self.size - len(bound))]

    def vacancies(self) -> list[str]:
        """The planned places on working nodes that no pod has, or is on its way to."""
        nodes = {n: gpus for n, gpus in sorted(self.run.nodes.items()) if n in self.view.nodes}
        planned = Counter({node: gpus // max(self.pod_gpus, 1) for node, gpus in nodes.items()})
        return list((planned - Counter(map(node_of, self.pods)) - Counter(self._pinned())).elements())

    def trouble(self, now: Instant, grace: float, has_room: bool) -> str | None:
        """Why it should return to the queue. Once it has begun, never while any of its pods works."""
        if self.is_whole or not self.run.pinned or (self.run.begun and any(map(is_working, self.pods))):
            return None
        if self.run.begun and not self.pods:  # It is about to end, or to replace them.
            return None
        reasons = sorted({reason for pod in self.pods for reason in waiting_reasons(pod)})
        if hopeless := HOPELESS.intersection(reasons):
            return f"Its image cannot be used: {min(hopeless)}."
        if not has_room:
            return "A node that it was given has failed, or other pods have taken its GPUs."
        since = max(map(created, self.pods)) if self.run.begun else self.run.started
        if now - since <= grace:
            return None
        if len(self.pods) < self.size:
            reasons.append(f"only {len(self.pods)} of {self.size} exist; see the Job's events")
        return (
            f"Its pods are not all running after {grace:g} s: {'; '.join(reasons) or 'no reason is given'}."
        )

    def _pinned(self) -> list[str]:
        by_hostname = {self.view.hostname(node): node for node in self.run.nodes if node in self.view.nodes}
        waiting = (pod["spec"] for pod in self.pods if not node_of(pod) and not is_gated(pod["spec"]))
        hosts = (spec.get("nodeSelector", {}).get(HOSTNAME) for spec in waiting)
        return [by_hostname[host] for host in hosts if host in by_hostname]


def gang_of(job: Object, view: View) -> Gang | None:
    run = open_run(job)
    return Gang(job, run, view) if run and not (job["spec"].get("suspend") or ending_of(job)) else None
