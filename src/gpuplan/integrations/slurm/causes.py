"""Slurm's reasons for not starting a job: which will last, and which other jobs each would stop too."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from gpuplan.integrations.slurm.jobs import SlurmJob

_OF_THE_OWNER = re.compile(r"Assoc|QOS|Max|AccountingPolicy|AccountNotAllowed|InvalidAccount|InvalidQOS")
_OF_THE_JOB = re.compile(r"BadConstraints|DependencyNeverSatisfied|Partition|.*Per(Job|Node)|QOSMin")
# Slurm finds less room on the nodes than the plan did.
OF_THE_NODES = ("Resources", "ReqNodeNotAvail")


def will_last(reason: str) -> bool:
    """Whether there is no point in leaving the job pinned, on GPUs that others could use."""
    return reason == "Licenses" or bool(_OF_THE_JOB.match(reason) or _OF_THE_OWNER.match(reason))


def same_cause(stuck: Collection[str], jobs: Sequence[SlurmJob]) -> dict[str, list[str]]:
    """By stuck job, the waiting jobs that its cause would stop. What befell one job alone stops no other."""
    found, alike = {}, dict[str, dict[Hashable, list[str]]]()
    for job in (job for job in jobs if job.id in stuck and will_last(job.reason)):
        if job.reason not in alike:
            alike[job.reason] = defaultdict(list)
            for other in (other for other in jobs if other.waits_for_gpuplan and other.id not in stuck):
                alike[job.reason][_sharers(job.reason, other)].append(other.id)
        found[job.id] = alike[job.reason][_sharers(job.reason, job)]
    return found


def _sharers(reason: str, job: SlurmJob) -> Hashable:
    """What jobs must have in common for the reason to apply to them all."""
    if reason == "Licenses":
        return job.licenses
    return job.family if _OF_THE_JOB.match(reason) else (job.user, job.account, job.qos)
