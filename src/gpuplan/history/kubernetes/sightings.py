"""What the series of kube-state-metrics say about each pod that asked for GPUs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpuplan.domain.units import Instant
from gpuplan.history.prometheus import Series

REQUESTS = "kube_pod_container_resource_requests"
CREATED = "kube_pod_created"
STARTED = "kube_pod_start_time"
COMPLETED = "kube_pod_completion_time"
OWNER = "kube_pod_owner"
PHASE = "kube_pod_status_phase"
JOB_CREATED = "kube_job_created"
GPU_RESOURCE = "nvidia_com_gpu"
FINAL_PHASES = ("Succeeded", "Failed")


@dataclass(slots=True)
class Pod:
    """`phase` is set once it is final. Until then, a time of completion may be a crashed container's."""

    namespace: str
    name: str
    requests: dict[str, float] = field(default_factory=dict)
    times: dict[str, Instant] = field(default_factory=dict)
    node: str = ""
    owner_kind: str = ""
    owner: str = ""
    phase: str = ""
    last_seen: Instant = 0.0

    @property
    def gpus(self) -> int:
        return round(sum(self.requests.values()))

    @property
    def created(self) -> Instant:
        return self.times[CREATED]

    @property
    def started(self) -> Instant | None:
        return self.times.get(STARTED)

    @property
    def completed(self) -> Instant | None:
        return self.times.get(COMPLETED) if self.phase else None


class Sightings:
    """Series may come in any order, in pieces, and from several copies of the exporter."""

    def __init__(self) -> None:
        self._pods: dict[tuple[str, ...], Pod] = {}
        self._jobs = defaultdict[tuple[str, str], set[Instant]](set)

    def add(self, many: Iterable[Series]) -> None:
        for series in many:
            # Where the scrape has labels of the same names, those are the exporter's own.
            namespace, pod = (
                series.labels.get(f"exported_{label}") or series.labels.get(label, "")
                for label in ("namespace", "pod")
            )
            if series.labels.get("__name__") == JOB_CREATED:
                self._jobs[namespace, series.labels.get("job_name", "")].update(series.values.values())
            elif pod:
                key = namespace, pod, series.labels.get("uid", "")
                _note(self._pods.setdefault(key, Pod(namespace, pod)), series)

    def gpu_pods(self) -> list[Pod]:
        return [pod for pod in self._pods.values() if pod.gpus > 0]

    def job_created(self, pod: Pod) -> Instant | None:
        """A Job's name may be used again, so the pod's is the last one before it."""
        return max((at for at in self._jobs[pod.namespace, pod.owner] if at <= pod.created), default=None)


def _note(pod: Pod, series: Series) -> None:
    label, latest = series.labels.get, max(series.values)
    metric, value = label("__name__", ""), series.values[latest]
    if metric == REQUESTS and label("resource") == GPU_RESOURCE:
        pod.requests[label("container", "")] = value
        pod.node = label("node") or pod.node
        pod.last_seen = max(pod.last_seen, latest)
    elif metric in (CREATED, STARTED, COMPLETED):
        pod.times[metric] = max(value, pod.times.get(metric, 0))
    elif metric == OWNER and label("owner_is_controller") == "true":
        pod.owner_kind, pod.owner = label("owner_kind", ""), label("owner_name", "")
    elif metric == PHASE and label("phase") in FINAL_PHASES and value == 1:
        pod.phase = label("phase", "")
