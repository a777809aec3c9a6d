"""Keeping the utilization samples up to date. It is slow work, so a replan does it, never the event loop."""

import pandas as pd

from gpuplan.ingest.jobs import UNFINISHED, start_instants
from gpuplan.ingest.utilization import with_task_ids
from gpuplan.installation import Installation
from gpuplan.integrations.kubernetes.pod_names import with_owners
from gpuplan.integrations.prometheus.source import Prometheus
from gpuplan.integrations.real_cluster import OVERLAP, PAST
from gpuplan.model.units import DAY, HOUR, MINUTE, WEEK, Instant
from gpuplan.reports.usage.sections.triage import worsened
from gpuplan.simulation.synthetic import usage
from gpuplan.simulation.synthetic.demand import synthetic_demand
from gpuplan.storage.journal import Journal
from gpuplan.storage.utilization import Utilization

READ_AT_ONCE = HOUR
RECOUNTED_AFTER = 3 * HOUR
# A new installation reads this far back, and one that was stopped catches up by this much in each replan.
MOST_READ = DAY
# A larger simulated cluster starts with a shorter past of samples.
MOST_SYNTHETIC_GPU_SECONDS = 64 * PAST


def keep_samples(installation: Installation) -> None:
    """Store the utilization samples that are new since the last call.

    After an `OutageError`, the next call goes on from where reading stopped.
    """
    now = installation.clock()
    if installation.accounting:  # No event loop may be running to do it.
        installation.accounting.catch_up(most_seconds=MINUTE)
    if installation.origin == "synthetic":
        _simulate(installation, now)
    elif installation.settings.prometheus:
        _read(installation, now)
    _count_worsened(installation, now)


def worsened_count(journal: Journal) -> int | None:
    """How many recurring jobs had worsened when they were last counted, if they have been."""
    counted = journal.get("worsened")
    return int(counted["count"]) if counted else None


def _count_worsened(installation: Installation, now: Instant) -> None:
    counted = installation.journal.get("worsened")
    if counted and now - counted["time"] < RECOUNTED_AFTER:
        return
    means = Utilization(installation.engine, installation.origin).job_means(now - PAST)
    if counted or not means.empty:
        jobs = installation.history.jobs(now - PAST)
        count = len(worsened(jobs, with_task_ids(means, jobs).drop_duplicates("job")))
        installation.journal.put("worsened", {"time": now, "count": count})


def _read(installation: Installation, now: Instant) -> None:
    source, journal = Prometheus(installation.settings), installation.journal
    mark = journal.get("sampled") or now - MOST_READ
    since, last = mark - OVERLAP, min(mark + MOST_READ, now)
    snapshot = installation.record(installation.cluster.observe(now))
    job_ids = set(installation.jobs(snapshot, since - PAST)["id"])
    while since < last:
        until = min(since + READ_AT_ONCE, last)
        samples = with_owners(source.utilization(since, until), job_ids)
        Utilization(installation.engine, "real").add(samples)
        journal.put("sampled", since := until)


def _simulate(installation: Installation, now: Instant) -> None:
    """A simulated job gets its samples and its project once it has ended."""
    settings, journal = installation.settings, installation.journal
    seed = settings.simulation.seed
    past = min(PAST, MOST_SYNTHETIC_GPU_SECONDS / sum(node.gpus for node in settings.cluster_nodes()))
    mark = journal.get("sampled synthetic") or {"until": 0, "worse_from": now - 4 * DAY}
    since, until = max(mark["until"], now - past), (journal.get("marks") or {}).get("simulated", 0)
    if until <= since:
        return
    jobs = installation.history.jobs(since - 2 * WEEK)
    ends = start_instants(jobs) + jobs["run_seconds"]
    jobs = jobs[(ends > since) & ~jobs["outcome"].isin(UNFINISHED)]
    jobs = pd.concat([jobs, usage.habitual_jobs(since, until)], ignore_index=True)
    tables = [usage.replica_samples(settings, synthetic_demand(settings, since, until, seed))]
    if not jobs.empty:
        jobs = usage.with_projects(jobs.drop_duplicates(["id", "attempt"]))
        if not mark["until"]:  # Later, the nodes are the planner's to give.
            jobs = usage.placed(jobs, settings, until)
        installation.history.add_jobs(jobs)
        tables.append(usage.job_samples(jobs, seed, mark["worse_from"]))
    Utilization(installation.engine, "synthetic").add(pd.concat(tables, ignore_index=True))
    journal.put("sampled synthetic", mark | {"until": until})
