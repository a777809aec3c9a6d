"""From Slurm's nodes, jobs and reservations to a snapshot."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gpuplan.clusters.slurm.commands import readable
from gpuplan.clusters.slurm.hosts import Host, Reservation
from gpuplan.clusters.slurm.jobs import Job
from gpuplan.clusters.slurm.needs import Dependencies, around_reservations, share_of, suitable
from gpuplan.config.settings import Settings
from gpuplan.config.slurm import SlurmSettings
from gpuplan.domain.cluster import Node
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.history.description import described
from gpuplan.history.siting import Siting
from gpuplan.history.slurm.notation import hosts_in, spread

HOPELESS = ("BadConstraints", "DependencyNeverSatisfied", "PartitionTimeLimit", "JobHeldAdmin")


class Survey:
    """One look at the cluster. `jobs` has each task of an array by itself."""

    def __init__(
        self,
        settings: Settings,
        now: Instant,
        hosts: Sequence[Host],
        jobs: Sequence[Job],
        reservations: Sequence[Reservation],
    ) -> None:
        self._settings, self._now, self._jobs, self._reservations = settings, now, jobs, reservations
        self._warnings: list[str] = []
        self._stuck: dict[str, str] = {}
        self._applied = {queue.name for queue in settings.queues if queue.apply}
        self._sited = dict(self._site(hosts))
        self._hosts = [host for host in hosts if host.name in self._sited]
        self._nodes = {name: node for name, node in self._sited.items() if node.state != "failed"}
        self._free = {name: node.gpus for name, node in self._nodes.items()}
        self._dependencies = Dependencies(jobs)

    def snapshot(self) -> Snapshot:
        running = [attempt for job in self._jobs if job.is_running and (attempt := self._running(job))]
        waiting = []
        for job in sorted((job for job in self._jobs if job.is_waiting), key=lambda job: job.submitted):
            if submission := self._waiting(job):
                if starting := self._starting(job, submission):
                    running.append(starting)
                else:
                    waiting.append(submission)
        seen = {job.id for job in waiting} | {attempt.job.id for attempt in running}
        unseen = {job.id for job in self._jobs} - seen
        # A plan cannot tell when a job that it does not see will end.
        waiting = [job if unseen.isdisjoint(job.after) else replace(job, managed=False) for job in waiting]
        in_use = {job.reservation for job in self._jobs}
        windows = [
            replace(r.window, nodes=nodes)
            for r in self._reservations
            if (r.is_for_maintenance or r.window.name not in in_use) and r.window.end > self._now
            if (nodes := tuple(node for node in r.window.nodes if node in self._nodes))
        ]
        nodes_now, warnings = list(self._nodes.values()), tuple(dict.fromkeys(self._warnings))
        return Snapshot(
            self._now, nodes_now, waiting, running, {}, {}, windows, self._stuck, warnings=warnings
        )

    def _site(self, hosts: Iterable[Host]) -> Iterable[tuple[str, Node]]:
        siting = Siting(self._settings, "slurm")
        for host in (host for host in hosts if host.gpus):
            if node := siting.node(host.name, host.gpus, host.gpu_type):
                yield host.name, replace(node, cpus=host.cpus, memory_gb=host.memory_gb, state=host.state)
            else:
                self._warnings.append(f"Slurm's node {host.name} is in no pool; add it to nodes.")

    def _running(self, job: Job) -> Attempt | None:
        """A job that suspends another shares its GPUs, which are counted once."""
        held = {name: min(gpus, self._free.get(name, 0)) for name, gpus in job.nodes.items()}
        for name in (name for name, gpus in held.items() if not gpus and name in self._nodes):
            node = self._nodes[name]
            cpus = max(0.0, (node.cpus or 0) - job.cpus / job.node_count)
            memory_gb = max(0.0, (node.memory_gb or 0) - job.memory_gb / job.node_count)
            self._nodes[name] = replace(node, cpus=cpus, memory_gb=memory_gb)
        if not (held := {name: gpus for name, gpus in held.items() if gpus}):
            return None
        shares = set(job.nodes.values())
        share = min(shares) if len(shares) == 1 and job.node_count > 1 else None
        return self._take(job, self._submission(job, held, share), held, job.started)

    def _waiting(self, job: Job) -> Submission | None:
        hosts = suitable(job, self._hosts) if job.gpus else []
        windows = [reservation.window for reservation in self._reservations]
        hosts, obstacle = around_reservations(job, hosts, windows, self._now)
        if job.is_held and self._is_applied(job) and (not hosts or job.is_heterogeneous):
            why = "is heterogeneous" if hosts else "asks for no GPUs that a pool has"
            self._warn(job, f"is held, but {why}, so gpuplan will not start it; use scontrol release")
        if not hosts:
            return None
        submission = self._submission(job, [host.name for host in hosts], share_of(job, hosts))
        if obstacle and submission.managed:
            self._warn(job, f"waits for the reservation {obstacle.name}, which its time limit would overlap")
        if is_doomed := "(failed)" in job.dependency and "?" not in job.dependency:
            self._warn(job, "depends on a job that did not end as it requires; cancel it")
        own = [window.start for window in windows if window.name == job.reservation]
        earliest = max(job.eligible, obstacle.end if obstacle else 0, *own)
        in_pools = sum(node.pool in submission.pools for node in self._sited.values())
        return replace(
            submission,
            nodes=tuple(host.name for host in hosts) if len(hosts) < in_pools else (),
            cpus=min(host.cpus for host in hosts) if job.is_exclusive else submission.cpus,
            earliest=earliest if earliest > self._now else None,
            after=(*self._dependencies.of(job), *submission.after),
            managed=submission.managed and not is_doomed,
        )

    def _starting(self, job: Job, submission: Submission) -> Attempt | None:
        """A pinned job holds its nodes, unless they are no longer there to be held."""
        if job.mark is None or not self._is_applied(job):
            return None
        pinned = hosts_in(job.required)
        whole = {name: self._sited[name].gpus for name in pinned if name in self._sited}
        held = whole if sum(whole.values()) == job.gpus else spread(job.gpus, pinned)
        if job.attempt != job.mark.attempt:
            self._stuck[job.id] = "Slurm requeued it"
        elif not held or any(gpus > self._free.get(name, -1) for name, gpus in held.items()):
            self._stuck[job.id] = f"its GPUs on {job.required} are no longer free"
        else:
            grace = (self._settings.slurm or SlurmSettings()).start_grace_seconds
            if job.reason in HOPELESS or abs(self._now - job.mark.time) > grace:
                self._stuck[job.id] = f"Slurm did not start it on {job.required} ({job.reason})"
            return self._take(job, submission, held, job.mark.time)
        return None

    def _take(self, job: Job, submission: Submission, held: Mapping[str, int], started: Instant) -> Attempt:
        for name, gpus in held.items():
            self._free[name] -= gpus
        return Attempt(submission, min(started, self._now), held, job.attempt)

    def _submission(self, job: Job, nodes: Iterable[str], share: int | None) -> Submission:
        listed = [name for name in job.partitions if self._settings.queue(name)]
        queue = next((name for name in listed if name in self._applied), (*listed, *job.partitions, "")[0])
        is_ours = queue not in self._applied or job.is_held or job.mark is not None
        node_count = job.gpus // share if share else job.node_count
        plain = Submission(
            id=job.id,
            submitted=job.submitted,
            gpus=job.gpus,
            limit_seconds=job.limit_seconds,
            gpus_per_node=share,
            pools=tuple(dict.fromkeys(self._sited[name].pool for name in nodes)),
            description={"user": readable(job.user), "name": readable(job.name)},
            queue=queue,
            cpus=job.cpus / node_count,
            memory_gb=job.memory_gb / node_count,
            manager="slurm",
            managed=bool(listed) and is_ours and not job.is_heterogeneous,
        )
        submission, warning = described(plain, job.account, readable(job.comment), self._settings)
        self._warnings += [warning] if warning else []
        return submission if job.may_requeue else replace(submission, checkpointable=False)

    def _is_applied(self, job: Job) -> bool:
        return not self._applied.isdisjoint(job.partitions)

    def _warn(self, job: Job, what: str) -> None:
        self._warnings.append(f"Job {job.id.partition('_')[0]} {what}.")
