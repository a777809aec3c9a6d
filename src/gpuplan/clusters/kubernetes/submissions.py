"""Jobs and lone pods as the planner sees them: whose they are, and where they may run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.clusters.kubernetes.pods import is_leaving
from gpuplan.clusters.kubernetes.view import View
from gpuplan.config.settings import Settings
from gpuplan.domain.cluster import Node
from gpuplan.domain.workloads import Submission
from gpuplan.history.description import described
from gpuplan.history.kubernetes.jobs import DESCRIPTION, QUEUE, as_described, submission_of
from gpuplan.history.kubernetes.objects import Object, annotations, controller_of, created, labels, requests
from gpuplan.history.kubernetes.runs import open_run

KUEUE = "kueue.x-k8s.io/queue-name"
# No nodes at all would mean any node.
NO_NODE = "(none matches its selector, affinity and tolerations)"


def is_applied(job: Object, settings: Settings) -> bool:
    queue = settings.queue(labels(job).get(QUEUE, ""))
    return queue is not None and queue.apply and is_managed(job, settings)


def is_managed(job: Object, settings: Settings) -> bool:
    queue = settings.queue(labels(job).get(QUEUE, ""))
    if queue is None or KUEUE in labels(job) or is_leaving(job):
        return False
    return not queue.apply or bool(job["spec"].get("suspend")) or open_run(job) is not None


def job_submission(job: Object, view: View) -> tuple[Submission | None, str | None]:
    """With a warning, if its description had to be ignored."""
    if (plain := submission_of(job)) is None:
        return None, None
    sited = _sited(
        replace(plain, managed=is_managed(job, view.settings)), job["spec"]["template"]["spec"], view
    )
    return as_described(job, sited, view.settings)


def pod_submission(pod: Object, view: View) -> Submission:
    about, asked = pod["metadata"], requests(pod["spec"])
    plain = Submission(
        id=f"{about['namespace']}/pod/{about['name']}",
        submitted=created(pod),
        gpus=asked.gpus,
        gpus_per_node=asked.gpus,
        cpus=asked.cpus,
        memory_gb=asked.memory_gb,
        limit_seconds=pod["spec"].get("activeDeadlineSeconds"),
        description={"user": about["namespace"], "name": controller_of(pod).get("name", about["name"])},
        manager="kubernetes",
        managed=False,
    )
    text = annotations(pod).get(DESCRIPTION, "")
    return described(_sited(plain, pod["spec"], view), about["namespace"], text, view.settings)[0]


def _sited(job: Submission, pod_spec: Object, view: View) -> Submission:
    if not (eligible := view.eligible(pod_spec)):
        return replace(job, pools=view.siting.pools, nodes=(NO_NODE,))
    pools = tuple(dict.fromkeys(node.pool for node in eligible))
    narrowed = len(eligible) < sum(node.pool in pools for node in view.sited.values())
    pod_gpus = job.gpus_per_node or job.gpus
    together = _pods_per_node(job.gpus // pod_gpus, pod_gpus, eligible)
    return replace(
        job,
        pools=pools,
        nodes=tuple(node.name for node in eligible) if narrowed else (),
        gpus_per_node=pod_gpus * together,
        cpus=job.cpus * together,
        memory_gb=job.memory_gb * together,
    )


def _pods_per_node(pods: int, pod_gpus: int, nodes: Sequence[Node]) -> int:
    """One, unless there are too few nodes for that. Then the fewest that share the pods out evenly."""
    most = min(pods, max(node.gpus for node in nodes) // pod_gpus) if pods > 1 else 0
    for together in (count for count in range(1, most + 1) if pods % count == 0):
        islands = Counter((node.pool, node.island) for node in nodes if node.gpus >= together * pod_gpus)
        if max(islands.values()) * together >= pods:
            return together
    return 1
