"""A record of the accounting as a job and its attempt, whether it is imported or read from a live cluster."""

from gpuplan.config.settings import Settings
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.history.description import described
from gpuplan.history.siting import Siting
from gpuplan.history.slurm.marks import unmarked
from gpuplan.history.slurm.notation import NO_LIMIT_SECONDS, hosts_in, spread
from gpuplan.history.slurm.records import Record


def submission_of(record: Record, siting: Siting, settings: Settings) -> Submission:
    assert record.submitted
    hosts = hosts_in(record.hostlist)
    count = len(hosts) or 1
    job = Submission(
        id=record.id,
        submitted=record.submitted,
        gpus=record.gpus,
        limit_seconds=None if record.limit_seconds == NO_LIMIT_SECONDS else record.limit_seconds,
        gpus_per_node=record.gpus // count if count > 1 and not record.gpus % count else None,
        pools=siting.pools_of(hosts[: record.gpus], record.gpu_type),
        description={key: text for key, text in (("user", record.user), ("name", record.name)) if text},
        queue=record.partition,
        cpus=record.cpus / count,
        memory_gb=record.memory_gb / count,
        manager="slurm",
        managed=settings.queue(record.partition) is not None,
    )
    return described(job, record.account, unmarked(record.comment)[0], settings)[0]


def attempt_of(record: Record, number: int, siting: Siting, settings: Settings) -> Attempt:
    """Of a job that ran partly in the pools, only that part counts."""
    assert record.started
    job = submission_of(record, siting, settings)
    held = {host: gpus for host, gpus in spread(record.gpus, hosts_in(record.hostlist)).items() if gpus}
    if job.pools and len(held) > 1:
        held = {host: gpus for host, gpus in held.items() if siting.node(host, 0, record.gpu_type)}
    started = max(record.started, job.submitted)
    return Attempt(job, started, held, number, record.ended and max(record.ended, started), record.outcome)
