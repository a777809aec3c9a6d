"""Jobs rebuilt from their pods, under the ids that a live cluster gives them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuplan.config.settings import Settings
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import Attempt, Outcome, Submission
from gpuplan.history.description import described
from gpuplan.history.kubernetes.sightings import Pod
from gpuplan.history.siting import Siting


def submission_of(pods: Sequence[Pod], created: Instant | None, settings: Settings) -> Submission:
    """`pods` are those of one Job, which was `created` then if that is known, or else one lone pod."""
    first = min(pods, key=lambda pod: pod.created)
    name = first.owner if first.owner_kind == "Job" else f"pod/{first.name}"
    plain = Submission(
        id=f"{first.namespace}/{name}",
        submitted=created or first.created,
        gpus=sum(pod.gpus for pod in pods),
        gpus_per_node=first.gpus,
        description={"user": first.namespace, "name": first.owner or first.name},
        manager="kubernetes",
    )
    return described(plain, first.namespace, "", settings)[0]


def end_of(pod: Pod, until: Instant) -> Instant:
    """Infinite if it was still running at `until`. A pod that vanished ended when it was last seen."""
    if pod.completed:
        return max(pod.completed, pod.started or 0)
    return math.inf if pod.last_seen >= until and not pod.phase else max(pod.last_seen, pod.started or 0)


def attempts_of(job: Submission, pods: Sequence[Pod], siting: Siting, until: Instant) -> list[Attempt]:
    runs = list(_runs(pods, until))
    attempts = []
    for number, run in enumerate(runs):
        together, last = _most_together(run, until), max(run, key=lambda pod: end_of(pod, until))
        nodes = Counter[str]()
        for pod in together:
            nodes[pod.node] += pod.gpus
        sized = replace(job, gpus=nodes.total(), pools=siting.pools_of(nodes))
        started = max(run[0].started or 0, job.submitted)
        attempt = Attempt(sized, started, {} if "" in nodes else dict(nodes), number)
        if (ended := end_of(last, until)) < math.inf:
            outcome = _outcome(last, is_resumed=run is not runs[-1])
            attempt = replace(attempt, ended=max(ended, started), outcome=outcome)
        attempts.append(attempt)
    return attempts


def _runs(pods: Sequence[Pod], until: Instant) -> Iterator[list[Pod]]:
    """A retry, or the next of a Job's completions, goes on with the run. Losing every pod ends it."""
    run, last = list[Pod](), None
    for pod in sorted((pod for pod in pods if pod.started), key=lambda pod: pod.started or 0):
        if last and not last.phase and end_of(last, until) < (pod.started or 0):
            yield run
            run, last = [], None
        run.append(pod)
        last = max(pod, last or pod, key=lambda pod: end_of(pod, until))
    if run:
        yield run


def _most_together(run: Sequence[Pod], until: Instant) -> list[Pod]:
    most, running = list[Pod](), list[Pod]()
    for pod in run:
        running = [p for p in running if p.started == pod.started or end_of(p, until) > (pod.started or 0)]
        running.append(pod)
        most = max(running, most, key=lambda pods: sum(pod.gpus for pod in pods))
    return most


def _outcome(last: Pod, is_resumed: bool) -> Outcome:
    if last.phase:
        return "completed" if last.phase == "Succeeded" else "failed"
    return "preempted" if is_resumed else "cancelled"
