"""Kubernetes as a cluster manager."""

import time
from collections import defaultdict
from collections.abc import Sequence

from gpuplan.clusters.discovery import Finding
from gpuplan.clusters.kubernetes.api import Api
from gpuplan.clusters.kubernetes.applying import Applying
from gpuplan.clusters.kubernetes.census import Census
from gpuplan.clusters.kubernetes.checks import check
from gpuplan.clusters.kubernetes.releasing import release
from gpuplan.clusters.kubernetes.starting import tend
from gpuplan.clusters.kubernetes.submissions import NO_NODE, job_submission
from gpuplan.clusters.kubernetes.view import View, read_view
from gpuplan.clusters.protocol import Released
from gpuplan.config.kubernetes import KubernetesSettings
from gpuplan.config.settings import Settings
from gpuplan.domain.snapshot import Action, Refusal, Snapshot
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import Attempt
from gpuplan.history.kubernetes.jobs import attempts_of, ending_of
from gpuplan.history.kubernetes.objects import Object, controller_of
from gpuplan.history.kubernetes.runs import runs_of


class Kubernetes:
    def __init__(self, settings: Settings, read_only: bool = False) -> None:
        own = settings.kubernetes or KubernetesSettings()
        self._settings, self._api, self._grace = settings, Api(own), own.start_grace_seconds
        self._observed_at, self._read_only = 0.0, read_only

    def observe(self, now: Instant) -> Snapshot:
        """A writer also places new pods of the Jobs that it has started, which wait at their gates."""
        view, self._observed_at = read_view(self._api, self._settings), now
        if not self._read_only:
            view.warnings += tend(self._api, view, now, self._grace)
        return Census(view, now, self._grace).snapshot()

    def ended_since(self, since: Instant) -> Sequence[Attempt]:
        jobs = [job for job in self._api.items("jobs") if _last_end(job) >= int(since)]
        if not jobs:
            return []
        view, pods = View(self._settings, self._api.items("nodes"), jobs, ()), defaultdict(list)
        for pod in self._api.items("pods", labelSelector="job-name"):
            pods[controller_of(pod).get("uid")].append(pod)
        ended = []
        for job in jobs:
            if submission := job_submission(job, view)[0]:
                ended += attempts_of(job, submission, pods[job["metadata"]["uid"]])
        return [a for a in ended if a.ended is not None and a.ended >= int(since) and _ran_here(a, view)]

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        return Applying(self._api, self._settings, self._now(), self._grace).run(actions) if actions else []

    def release(self) -> Released:
        return release(self._api, read_view(self._api, self._settings), self._now())

    def check(self) -> list[Finding]:
        return check(self._api, self._settings)

    def _now(self) -> Instant:
        """Nothing is noted as done before the observation that it was decided on."""
        return max(time.time(), self._observed_at)


def _last_end(job: Object) -> Instant:
    ending = ending_of(job)
    return max([ending[0] if ending else -1, *(run.ended or -1 for run in runs_of(job))])


def _ran_here(attempt: Attempt, view: View) -> bool:
    """A node that no longer exists gets the benefit of the doubt."""
    return any(map(view.may_be_ours, attempt.nodes)) if attempt.nodes else NO_NODE not in attempt.job.nodes
