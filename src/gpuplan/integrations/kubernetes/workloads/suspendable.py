"""What every kind with a `suspend` field shares, and the rules for editing a suspended Job."""

from typing import ClassVar

from gpuplan.integrations.kubernetes.api import ActionRefusedError, KubernetesApi
from gpuplan.integrations.kubernetes.objects import Object, condition, instant, is_gated, set_gate, status_of
from gpuplan.integrations.kubernetes.recorded_attempts import RecordedAttempt, close_attempt, write_attempt
from gpuplan.integrations.kubernetes.resources import JOBS
from gpuplan.integrations.kubernetes.workloads.interface import Ending, Workload
from gpuplan.model.jobs import Outcome
from gpuplan.model.units import Instant

# Several kinds make their pods through Jobs, which gpuplan must then be able to edit.
JOB_RIGHTS = (*JOBS.rights("get", "patch"), *JOBS.rights("patch", part="status"))


class Suspendable(Workload):
    """A workload with a `suspend` field, whose pod templates can be edited while that is true.

    It is started by resuming it with gpuplan's gate in the templates that have GPUs.
    """

    # The conditions that end it.
    endings: ClassVar[dict[str, Outcome]]

    @property
    def policy(self) -> Object:
        """The part of the object that has `suspend`."""
        spec: Object = self.obj["spec"]
        return spec

    @property
    def is_suspended(self) -> bool:
        return bool(self.policy.get("suspend"))

    @property
    def is_gated(self) -> bool:
        return any(is_gated(each.spec) for each in self.pod_sets())

    @property
    def depends_on_gpuplan(self) -> bool:
        return super().depends_on_gpuplan or self.is_gated

    def set_gate(self, gated: bool) -> None:
        """Change `obj`, so that its new pods with GPUs have gpuplan's gate, or so that none has."""
        for each in [each for each, _ in self.gpu_sets] if gated else self.pod_sets():
            set_gate(each.spec, gated)

    def prepare_for_edit(self, api: KubernetesApi) -> None:
        """Do what must come before a change to its templates."""

    def ending(self) -> Ending | None:
        for kind, outcome in self.endings.items():
            if found := condition(self.obj, kind):
                # A controller other than the usual one may give no time.
                time = found.get("lastTransitionTime")
                ended = instant(time) if time else self.resumed or self.submitted
                return Ending(ended, "timeout" if found.get("reason") == "DeadlineExceeded" else outcome)
        return None

    def start(self, api: KubernetesApi, run: RecordedAttempt) -> None:
        self._resume(api, run)

    def release(self, api: KubernetesApi) -> None:
        self.follow_up(api)
        self._resume(api, None)

    def stop(self, api: KubernetesApi, ended: Instant | None) -> None:
        def change(obj: Object) -> None:
            close_attempt(obj, ended)
            type(self)(obj, self.inventory).policy["suspend"] = True

        self.edit(api, change)

    def follow_up(self, api: KubernetesApi) -> None:
        """Take the gate out once it is suspended. Operators copy gates into their Jobs, and leave them."""

        def change(obj: Object) -> None:
            if (fresh := type(self)(obj, self.inventory)).is_suspended and fresh.is_settled:
                fresh.set_gate(False)

        if not (self.is_suspended and self.is_settled):
            return
        if self.is_gated:
            self.prepare_for_edit(api)
            self.edit(api, change)
        for resource, job in self.owned:
            if resource is JOBS and is_gated(job["spec"]["template"]["spec"]) and is_job_settled(job):
                api.edit(JOBS, without_start_time(api, job), _ungate_job)

    def _resume(self, api: KubernetesApi, run: RecordedAttempt | None) -> None:
        def change(obj: Object) -> None:
            if not (fresh := type(self)(obj, self.inventory)).is_suspended:
                return
            if (run or fresh.is_gated) and not fresh.is_settled:
                raise ActionRefusedError("it is still being suspended")
            write_attempt(obj, run)
            fresh.set_gate(run is not None)
            fresh.policy["suspend"] = False

        if run or self.is_gated:
            self.prepare_for_edit(api)
        self.edit(api, change)


def is_job_settled(job: Object) -> bool:
    """From Kubernetes 1.36, a suspended Job's template can be edited only once it has no active pod."""
    return bool(job["spec"].get("suspend")) and not status_of(job).get("active")


def without_start_time(api: KubernetesApi, job: Object) -> Object:
    """Up to Kubernetes 1.35, a suspended Job's template can be edited only if it has no start time."""

    def change(job: Object) -> None:
        if is_job_settled(job):
            status_of(job).pop("startTime", None)

    return api.edit(JOBS, job, change, "status")


def _ungate_job(job: Object) -> None:
    if is_job_settled(job):
        set_gate(job["spec"]["template"]["spec"], False)
