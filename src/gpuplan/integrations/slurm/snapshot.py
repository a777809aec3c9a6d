"""Building the `Snapshot` of Slurm: who holds each GPU, and where and when each waiting job may start."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from gpuplan.config.connections import SlurmSettings
from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.ingest.description import described
from gpuplan.integrations.slurm.commands import SlurmJob, SlurmNode, SlurmReservation, readable
from gpuplan.integrations.slurm.notation import NO_LIMIT_SECONDS, expand_hostlist, spread
from gpuplan.model.cluster import Maintenance, Node
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import MINUTE, Instant

FATAL_REASONS = ("BadConstraints", "DependencyNeverSatisfied", "PartitionTimeLimit", "JobHeldAdmin")


class SlurmSnapshotBuilder:
    """Turns Slurm's nodes, jobs and reservations into a snapshot. `jobs` has each array task by itself."""

    def __init__(
        self,
        settings: Settings,
        now: Instant,
        nodes: Sequence[SlurmNode],
        jobs: Sequence[SlurmJob],
        reservations: Sequence[SlurmReservation],
    ) -> None:
        self._settings, self._now, self._reservations = settings, now, reservations
        self._warnings: list[str] = []
        self._stuck: dict[str, str] = {}
        self._applied = settings.applied_queues
        self._jobs = [self._as_requeued(job) for job in jobs]
        self._pool_nodes = dict(self._in_pools(nodes))
        self._slurm_nodes = [node for node in nodes if node.name in self._pool_nodes]
        self._working = {name: node for name, node in self._pool_nodes.items() if node.state != "failed"}
        self._free = {name: node.gpus for name, node in self._working.items()}
        self._dependencies = Dependencies(self._jobs)

    def snapshot(self) -> Snapshot:
        running = [attempt for job in self._jobs if job.is_running and (attempt := self._running(job))]
        waiting = []
        for job in sorted((job for job in self._jobs if job.is_waiting), key=lambda job: job.submitted):
            if job_spec := self._waiting(job):
                if starting := self._starting(job, job_spec):
                    running.append(starting)
                else:
                    waiting.append(job_spec)
        seen = {job.id for job in waiting} | {attempt.job.id for attempt in running}
        unseen = {job.id for job in self._jobs} - seen
        # A plan cannot tell when a job that it does not see will end.
        waiting = [job if unseen.isdisjoint(job.after) else replace(job, managed=False) for job in waiting]
        in_use = {job.reservation for job in self._jobs}
        windows = [
            replace(r.window, nodes=nodes)
            for r in self._reservations
            if (r.is_for_maintenance or r.window.name not in in_use) and r.window.end > self._now
            if (nodes := tuple(node for node in r.window.nodes if node in self._working))
        ]
        working, warnings = list(self._working.values()), tuple(dict.fromkeys(self._warnings))
        return Snapshot(self._now, working, waiting, running, {}, {}, windows, self._stuck, warnings=warnings)

    def _as_requeued(self, job: SlurmJob) -> SlurmJob:
        """A job that is being stopped waits, and is not ready until it has gone. Its GPUs count as free.

        Were it shown as running, the job that it makes room for would be withdrawn, or would stop another.
        """
        if not (job.is_being_stopped and self._is_applied(job)):
            return job
        held = replace(job, state="PENDING", reason="JobHeldUser", priority=0, pin_note=None)
        return replace(held, required=job.own_nodes, eligible=max(job.notice_ends or 0, self._now + MINUTE))

    def _in_pools(self, nodes: Iterable[SlurmNode]) -> Iterable[tuple[str, Node]]:
        node_pools = NodePools(self._settings, "slurm")
        for node in (node for node in nodes if node.gpus):
            if pooled := node_pools.node(node.name, node.gpus, node.gpu_type):
                yield node.name, replace(pooled, cpus=node.cpus, memory_gb=node.memory_gb, state=node.state)
            else:
                self._warnings.append(f"Slurm's node {node.name} is in no pool; add it to nodes.")

    def _running(self, job: SlurmJob) -> Attempt | None:
        """A job that suspends another shares its GPUs, which are counted once."""
        held = {name: min(gpus, self._free.get(name, 0)) for name, gpus in job.nodes.items()}
        for name in (name for name, gpus in held.items() if not gpus and name in self._working):
            node = self._working[name]
            cpus = max(0.0, (node.cpus or 0) - job.cpus / job.node_count)
            memory_gb = max(0.0, (node.memory_gb or 0) - job.memory_gb / job.node_count)
            self._working[name] = replace(node, cpus=cpus, memory_gb=memory_gb)
        if not (held := {name: gpus for name, gpus in held.items() if gpus}):
            return None
        shares = set(job.nodes.values())
        share = min(shares) if len(shares) == 1 and job.node_count > 1 else None
        job_spec = self._job_spec(job, held, share)
        if not job.may_requeue and self._settings.may_stop(job_spec):
            # Its queue is checkpointable, but Slurm would refuse the stop.
            job_spec = replace(job_spec, managed=False)
        return self._claim(job, job_spec, held, job.started)

    def _waiting(self, job: SlurmJob) -> JobSpec | None:
        nodes = _suitable(job, self._slurm_nodes) if job.gpus else []
        windows = [reservation.window for reservation in self._reservations]
        nodes, obstacle = _around_reservations(job, nodes, windows, self._now)
        if job.is_held and self._is_applied(job) and (not nodes or job.is_heterogeneous):
            why = "is heterogeneous" if nodes else "asks for no GPUs that a pool has"
            self._warn(job, f"is held, but {why}, so gpuplan will not start it; use scontrol release")
        if not nodes:
            return None
        job_spec = self._job_spec(job, [node.name for node in nodes], _gpus_per_node(job, nodes))
        if obstacle and job_spec.managed:
            self._warn(job, f"waits for the reservation {obstacle.name}, which its time limit would overlap")
        if is_doomed := "(failed)" in job.dependency and "?" not in job.dependency:
            self._warn(job, "depends on a job that did not end as it requires; cancel it")
        own = [window.start for window in windows if window.name == job.reservation]
        earliest = max(job.eligible, obstacle.end if obstacle else 0, *own)
        in_pools = sum(node.pool in job_spec.pools for node in self._pool_nodes.values())
        return replace(
            job_spec,
            nodes=tuple(node.name for node in nodes) if len(nodes) < in_pools else (),
            cpus=min(node.cpus for node in nodes) if job.is_exclusive else job_spec.cpus,
            earliest=earliest if earliest > self._now else None,
            after=(*self._dependencies.of(job), *job_spec.after),
            managed=job_spec.managed and not is_doomed,
        )

    def _starting(self, job: SlurmJob, job_spec: JobSpec) -> Attempt | None:
        """A pinned job holds its nodes, unless they are no longer there to be held."""
        if job.pin_note is None or not self._is_applied(job):
            return None
        pinned = expand_hostlist(job.required)
        whole = {name: self._pool_nodes[name].gpus for name in pinned if name in self._pool_nodes}
        held = whole if sum(whole.values()) == job.gpus else spread(job.gpus, pinned)
        if job.attempt != job.pin_note.attempt:
            self._stuck[job.id] = "Slurm requeued it"
        elif not held or any(gpus > self._free.get(name, -1) for name, gpus in held.items()):
            self._stuck[job.id] = f"its GPUs on {job.required} are no longer free"
        else:
            grace = (self._settings.slurm or SlurmSettings()).start_grace_seconds
            if job.reason in FATAL_REASONS or abs(self._now - job.pin_note.time) > grace:
                self._stuck[job.id] = f"Slurm did not start it on {job.required} ({job.reason})"
            return self._claim(job, job_spec, held, job.pin_note.time)
        return None

    def _claim(self, job: SlurmJob, job_spec: JobSpec, held: Mapping[str, int], started: Instant) -> Attempt:
        for name, gpus in held.items():
            self._free[name] -= gpus
        return Attempt(job_spec, min(started, self._now), held, job.attempt)

    def _job_spec(self, job: SlurmJob, nodes: Iterable[str], share: int | None) -> JobSpec:
        listed = [name for name in job.partitions if self._settings.queue(name)]
        queue = next((name for name in listed if name in self._applied), (*listed, *job.partitions, "")[0])
        is_ours = queue not in self._applied or job.is_held or job.pin_note is not None
        node_count = job.gpus // share if share else job.node_count
        plain = JobSpec(
            id=job.id,
            submitted=job.submitted,
            gpus=job.gpus,
            limit_seconds=job.limit_seconds,
            gpus_per_node=share,
            pools=tuple(dict.fromkeys(self._pool_nodes[name].pool for name in nodes)),
            description={"user": readable(job.user), "name": readable(job.name)},
            queue=queue,
            cpus=job.cpus / node_count,
            memory_gb=job.memory_gb / node_count,
            manager="slurm",
            managed=bool(listed) and is_ours and not job.is_heterogeneous,
        )
        job_spec, warning = described(plain, job.account, readable(job.comment), self._settings)
        self._warnings += [warning] if warning else []
        return job_spec if job.may_requeue else replace(job_spec, checkpointable=False)

    def _is_applied(self, job: SlurmJob) -> bool:
        return not self._applied.isdisjoint(job.partitions)

    def _warn(self, job: SlurmJob, what: str) -> None:
        self._warnings.append(f"Job {job.id.partition('_')[0]} {what}.")


def _suitable(job: SlurmJob, nodes: Iterable[SlurmNode]) -> list[SlurmNode]:
    """The nodes on which Slurm would let the job start."""
    excluded, own = set(expand_hostlist(job.excluded)), set(expand_hostlist(job.own_nodes))
    fitting = [
        node
        for node in nodes
        if node.name not in excluded
        and not node.partitions.isdisjoint(job.partitions)
        and (job.gpu_type is None or node.gpu_type in (None, job.gpu_type))
        and has_features(job.features, node.features)
    ]
    if not own:
        return fitting
    # A plan can keep a job to some nodes, but cannot insist on one. So it gets just enough others.
    others = [node for node in fitting if node.name not in own and node.state == "up"]
    return [node for node in fitting if node.name in own] + others[: max(0, job.node_count - len(own))]


def has_features(constraint: str, features: Collection[str]) -> bool:
    """Whether a node's features meet a `--constraint`.

    Slurm reads `&` and `|` from left to right. A count, as in `a100*2`, binds no single node.
    """
    if not constraint or "*" in constraint:
        return True
    stack, value, operator = list[tuple[bool, str]](), True, "&"
    for token in re.findall(r"[^&|,()\[\]]+|.", constraint):
        if token in ("&", ",", "|"):
            operator = token
        elif token in ("(", "["):
            stack.append((value, operator))
            value, operator = True, "&"
        else:
            operand = token in features
            if token in (")", "]") and stack:
                operand, (value, operator) = value, stack.pop()
            value = (value or operand) if operator == "|" else (value and operand)
    return value


def _gpus_per_node(job: SlurmJob, nodes: Sequence[SlurmNode]) -> int | None:
    """Its GPUs on each node, if it needs several."""
    if job.gpus_per_node and job.gpus % job.gpus_per_node == 0:
        return job.gpus_per_node if job.gpus > job.gpus_per_node else None
    largest = max((node.gpus for node in nodes), default=job.gpus)
    fewest = max(job.node_count, len(expand_hostlist(job.own_nodes)), math.ceil(job.gpus / largest))
    return job.gpus // fewest if fewest > 1 and job.gpus % fewest == 0 else None


def _around_reservations(
    job: SlurmJob, nodes: list[SlurmNode], windows: Sequence[Maintenance], now: Instant
) -> tuple[list[SlurmNode], Maintenance | None]:
    """The nodes that its whole time limit leaves clear. If too few, all, and the window that it waits for."""
    if own := next((window for window in windows if window.name == job.reservation), None):
        return [node for node in nodes if node.name in own.nodes], None
    end, names = now + (job.limit_seconds or NO_LIMIT_SECONDS), {node.name for node in nodes}
    in_the_way = [w for w in windows if w.overlaps(now, end) and not names.isdisjoint(w.nodes)]
    taken = {name for window in in_the_way for name in window.nodes}
    clear = [node for node in nodes if node.name not in taken]
    if not in_the_way or (len(clear) >= job.node_count and sum(node.gpus for node in clear) >= job.gpus):
        return clear, None
    return nodes, min(in_the_way, key=lambda window: window.end)


class Dependencies:
    """Which unfinished jobs each job waits for. Slurm does not keep this up to date for a held one."""

    def __init__(self, jobs: Sequence[SlurmJob]) -> None:
        self._by_id = defaultdict[str, list[SlurmJob]](list)
        self._by_name = defaultdict[object, list[SlurmJob]](list)
        self._throttled: dict[str, SlurmJob] = {}
        for job in sorted(jobs, key=lambda job: (job.is_waiting, not job.pin_note, _id_numbers(job))):
            whole = str(_id_numbers(job)[0])
            family = self._by_id[whole]
            if job.most_tasks and len(family) >= job.most_tasks:
                self._throttled[job.id] = family[-job.most_tasks]
            for key in {job.id, whole, str(job.number) if "_" not in job.id else whole}:
                self._by_id[key].append(job)
            self._by_name[job.user, job.name].append(job)

    def of(self, job: SlurmJob) -> tuple[str, ...]:
        """Of alternatives (`?`), the one with the least left to wait for."""
        text = re.sub(r"\(\w+\)|\+\d+|_\*", "", job.dependency)
        ways = ([j for term in way.split(",") for j in self._awaited(job, term)] for way in text.split("?"))
        turn = [self._throttled[job.id]] if job.id in self._throttled else []
        return tuple(dict.fromkeys(other.id for other in (*min(ways, key=len), *turn)))

    def _awaited(self, job: SlurmJob, term: str) -> list[SlurmJob]:
        kind, *ids = term.split(":")
        if kind == "singleton":
            namesakes = self._by_name[job.user, job.name]
            return [other for other in namesakes if _id_numbers(other) < _id_numbers(job)]
        if kind == "aftercorr" and "_" in job.id:
            ids = [f"{array}_{_id_numbers(job)[1]}" for array in ids]
        others = [other for job_id in ids for other in self._by_id.get(job_id, ())]
        return [other for other in others if other.is_waiting or kind != "after"]


def _id_numbers(job: SlurmJob) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", job.id)))
