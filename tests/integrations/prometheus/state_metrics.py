"""Synthetic series of kube-state-metrics over two days, with an hour in which nothing was scraped."""

import time

# Recent, since the command reads back from the present.
START = (int(time.time()) // 86_400 - 3) * 86_400
END = START + 48 * 3600
GAP = START + 40 * 3600, START + 41 * 3600


def hours(count):
    return None if count is None else START + round(count * 3600)


def points(value, since, until):
    times = range(max(since, START) // 300 * 300, min(until, END) + 1, 300)
    return [(at, value) for at in times if at >= since and not GAP[0] < at <= GAP[1]]


def pod(name, owner, gpus, created, started=None, ended=None, gone=48, phase="Succeeded", node="node-0"):
    """Times are hours from the start. `owner` is like `Job/train`."""
    created, started, ended, gone = map(hours, (created, started, ended, gone))
    own, (kind, _, owner) = {"namespace": "vision", "pod": name, "uid": f"uid-{name}"}, owner.partition("/")
    owned = {"owner_kind": kind, "owner_name": owner, "owner_is_controller": "true"} if kind else {}
    asked = own | {"container": "main", "resource": "nvidia_com_gpu" if gpus else "cpu"}
    yield "kube_pod_created", own, points(created, created, gone)
    yield "kube_pod_owner", own | owned, points(1, created, gone)
    yield "kube_pod_container_resource_requests", asked, points(gpus or 1, created, (started or gone + 1) - 1)
    if started:
        yield "kube_pod_container_resource_requests", asked | {"node": node}, points(gpus or 1, started, gone)
        yield "kube_pod_start_time", own, points(started, started, gone)
    finished = points(1, ended, gone) if ended else []
    unfinished = points(0, created, (ended or gone + 1) - 1)
    yield "kube_pod_status_phase", own | {"phase": phase}, unfinished + finished
    yield "kube_pod_completion_time", own, [(at, ended) for at, _ in finished]


def job(name, created):
    labels = {"namespace": "vision", "job_name": name}
    yield "kube_job_created", labels, points(hours(created), hours(created), END)


def cluster():
    parts = [
        pod("chat-1", "ReplicaSet/chat", 2, -100, -100),
        pod("tool", "Job/tool", 0, 1, 1, 2),
        job("gang", 20),
        pod("gang-0", "Job/gang", 8, 22, 23, 26, gone=30),
        pod("gang-1", "Job/gang", 8, 22, 23, 26.01, gone=30, node="node-1"),
        job("retried", 1),
        pod("retried-a", "Job/retried", 1, 1, 1, 2, phase="Failed"),
        pod("retried-b", "Job/retried", 1, 2.5, 2.5, 4),
        job("stopped", 5),
        pod("stopped-a", "Job/stopped", 4, 5, 5, gone=6),
        pod("stopped-b", "Job/stopped", 4, 8, 8, 9, phase="Failed"),
        pod("notebook", "", 1, 10, 10, gone=12),
        pod("never", "Job/never", 8, 13, gone=14),
        pod("running", "Job/running", 2, 38, 39),
        pod("waiting", "Job/waiting", 8, 47),
    ]
    return [series for part in parts for series in part if series[2]]


# id, attempt, submitted, GPUs, hours run, outcome, nodes
JOBS = [
    ("vision/retried", 0, 1, 1, 3, "completed", "node-0=1"),
    ("vision/stopped", 0, 5, 4, 1, "preempted", "node-0=4"),
    ("vision/stopped", 1, 5, 4, 1, "failed", "node-0=4"),
    ("vision/pod/notebook", 0, 10, 1, 2, "cancelled", "node-0=1"),
    ("vision/gang", 0, 20, 16, 3.01, "completed", "node-0=8 node-1=8"),
    ("vision/running", 0, 38, 2, 9, "running", "node-0=2"),
    ("vision/waiting", 0, 47, 8, 0, "waiting", ""),
]
COVERAGE = (
    "9 of 11 pods with GPUs became jobs, with 78.6 of their 174.",
    "2 of those pods' 7 ends are estimated",
    "98% of the period has data",
)


def summary(jobs):
    jobs = jobs.fillna({"run_seconds": 0, "ran_on": ""})
    times = [(time.timestamp() - START) / 3600 for time in jobs["submitted"]]
    columns = jobs["id"], jobs["attempt"], times, jobs["gpus"], jobs["run_seconds"] / 3600
    return list(zip(*columns, jobs["outcome"], jobs["ran_on"], strict=True))
