"""Searching the queue."""

from collections.abc import Iterable

from gpuplan.controller.status.views import JobView


def search(jobs: Iterable[JobView], query: str) -> list[JobView]:
    """The jobs that have every word of the query, in any case, with the closest match first.

    Among equals, those that wait come before those that run, and otherwise the order stays.
    """
    words = query.casefold().split()
    found = []
    for job in jobs:
        distances = [distance for word in words if (distance := _distance(job, word)) is not None]
        if len(distances) == len(words):
            found.append(((job.id != query.strip(), sum(distances), job.started is not None), job))
    return [job for _, job in sorted(found, key=lambda pair: pair[0])]


def _distance(job: JobView, word: str) -> int | None:
    """How far from the job itself the word is found, if it is. A reason often names other jobs."""
    # A job that was just told to start counts among those that run, as in every total.
    states = (job.state, "running") if job.state == "starting" else (job.state,)
    if word.startswith("state:"):
        return 0 if word.removeprefix("state:") in states else None
    job_id, name = job.id.casefold(), (job.name or "").casefold()
    facts = [
        fact.casefold() for fact in (job.kind, job.user, job.team, job.queue, *states, *job.nodes) if fact
    ]
    places = (
        word in (job_id, job_id.rpartition("/")[2]),
        word == name or word in facts,
        job_id.endswith(word),
        word in job_id,
        word in name,
        any(word in fact for fact in facts),
        word in (job.reason or "").casefold(),
    )
    return places.index(True) if any(places) else None
