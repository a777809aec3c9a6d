"""Building the `Snapshot` of Slurm: who holds each GPU, and where and when each waiting job may start.

A job that someone else holds is left out. One that is heterogeneous, or that depends on a job which the
snapshot lacks, is left unplanned. A reservation counts as maintenance unless a job uses it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from gpuplan.config.connections import SlurmSettings
from gpuplan.config.settings import Settings
from gpuplan.ingest.description import described
from gpuplan.integrations.slurm import causes, fit
from gpuplan.integrations.slurm.commands import readable
from gpuplan.integrations.slurm.dependencies import Dependencies
from gpuplan.integrations.slurm.jobs import SlurmJob, tasks_of
from gpuplan.integrations.slurm.limits import Limits
from gpuplan.integrations.slurm.nodes import SlurmNode, SlurmReservation
from gpuplan.integrations.slurm.notation import MOST_TASKS_OF_AN_ARRAY, expand_hostlist, spread
from gpuplan.integrations.slurm.notes import HoldNote, Notes
from gpuplan.integrations.slurm.pool_nodes import PoolNodes
from gpuplan.integrations.slurm.site import Site
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.spot import kept_off_spot
from gpuplan.model.units import MINUTE, Instant
from gpuplan.model.wording import named

# An array's tasks are planned until they could fill every GPU this often. Each more only slows the cycle.
ROUNDS_PLANNED, FEWEST_TASKS = 4, 100


class SlurmSnapshotBuilder:
    """Turns Slurm's nodes, jobs and reservations into a snapshot, in which each array task is a job.

    `leaving` are the numbers of the held jobs that are about to be left to Slurm. `refused_on` has, by job or
    array, the nodes on which Slurm would not start it.
    """

    def __init__(
        self,
        settings: Settings,
        now: Instant,
        nodes: Sequence[SlurmNode],
        jobs: Sequence[SlurmJob],
        reservations: Sequence[SlurmReservation],
        site: Site | None = None,
        limits: Limits | None = None,
        leaving: Collection[int] = (),
        refused_on: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        self._settings, self._now, self._reservations = settings, now, reservations
        self._site, self._limits = site or Site(), limits or Limits()
        self._leaving, self._refused_on = leaving, refused_on or {}
        self._stuck: dict[str, str] = {}
        self._held_queues = settings.held_queues
        self._jobs = sorted(map(self._as_requeued, jobs), key=lambda job: job.submitted)
        self._nodes = PoolNodes(settings, nodes)
        self._pool_nodes, self._warnings = self._nodes.in_pools, list(self._nodes.warnings)
        self._working = self._nodes.working(self._jobs)
        self._free = {name: node.gpus for name, node in self._working.items()}
        self._most_tasks = min(
            max(ROUNDS_PLANNED * sum(self._free.values()), FEWEST_TASKS), MOST_TASKS_OF_AN_ARRAY
        )
        self._busy = {name for job in jobs for name in job.nodes}
        self._busy.update(
            name for job in self._jobs if self._is_pinned(job) for name in expand_hostlist(job.required)
        )

    def snapshot(self) -> Snapshot:
        running = [attempt for job in self._jobs if job.is_running and (attempt := self._running(job))]
        families = [(job, tasks_of(job, self._most_tasks)) for job in self._jobs]
        tasks = [task for _, each in families for task in each]
        dependencies, waiting, unlisted = Dependencies(tasks), list[JobSpec](), {}
        for job, each in families:
            if job.is_waiting and not job.is_held_by_others and (alike := self._waiting(job)):
                for task in each:
                    job_spec = replace(alike, id=task.id, after=(*dependencies.of(task), *alike.after))
                    if starting := self._starting(task, job_spec):
                        running.append(starting)
                    else:
                        waiting.append(job_spec)
                if len(each) == self._most_tasks < job.task_count:
                    unlisted[each[-1].id] = job.task_count - len(each)
        seen = {job.id for job in waiting} | {attempt.job.id for attempt in running}
        unseen = {task.id for task in tasks} - seen
        # A plan cannot tell when a job that it does not see will end.
        waiting = [job if unseen.isdisjoint(job.after) else replace(job, managed=False) for job in waiting]
        in_use = {job.reservation for job in self._jobs}
        windows = [
            replace(r.window, nodes=nodes)
            for r in self._reservations
            if (r.is_for_maintenance or r.window.name not in in_use) and r.window.end > self._now
            if (nodes := tuple(n for m in r.window.nodes for n in self._nodes.on(m) if n in self._working))
        ]
        self._warn_of_holds()
        snapshot = Snapshot(
            self._now,
            list(self._working.values()),
            waiting,
            running,
            holdings={},
            maintenance=windows,
            stuck=self._stuck,
            warnings=tuple(dict.fromkeys(self._warnings)),
            limits=self._limits.on(tasks, seen, self._site),
            unlisted=unlisted,
            same_cause=causes.same_cause(self._stuck, [task for task in tasks if task.id in seen]),
            interrupted=self._nodes.interrupted,
        )
        may_requeue = {task.id for task in tasks if task.may_requeue}

        def may_go_on_spot(job: JobSpec) -> bool:
            """Slurm itself places the jobs that gpuplan only ranks."""
            is_stoppable = job.id in may_requeue and self._settings.may_stop(job)
            return is_stoppable or job.queue in self._settings.ranked_queues

        return kept_off_spot(snapshot, self._nodes.spot, may_go_on_spot)

    def _as_requeued(self, job: SlurmJob) -> SlurmJob:
        """A job that is being stopped waits, and is not ready until it has gone. Its GPUs count as free.

        Were it shown as running, the job that it makes room for would be withdrawn, or would stop another.
        """
        if not (job.is_being_stopped and job.is_in(self._held_queues)):
            return job
        notes = Notes(hold=HoldNote("waits", job.attempt))
        held = replace(job, state="PENDING", reason="JobHeldUser", priority=0, notes=notes, mark=None)
        return replace(held, required=job.own_nodes, eligible=max(job.notice_ends or 0, self._now + MINUTE))

    def _running(self, job: SlurmJob) -> Attempt | None:
        """A job that suspends another shares its GPUs, which are counted once."""
        held = {name: min(gpus, self._free.get(name, 0)) for name, gpus in self._nodes.held_by(job).items()}
        beside = (name for machine in job.nodes for name in self._nodes.on(machine) if not held.get(name))
        for name in (name for name in beside if name in self._working):
            node = self._working[name]
            cpus = max(0.0, (node.cpus or 0) - job.cpus / job.node_count)
            memory_gb = max(0.0, (node.memory_gb or 0) - self._memory_gb(job) / job.node_count)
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
        """What the job asks for, or each task of the array, apart from Slurm's dependencies."""
        windows = [reservation.window for reservation in self._reservations]
        nodes, obstacle = fit.around_reservations(job, self._suitable(job), windows, self._now)
        if not nodes:
            if job.waits_for_gpuplan and job.is_in(self._held_queues) and job.number not in self._leaving:
                self._warn(job, "asks for no GPUs that a pool has, so gpuplan will not start it")
            return None
        takes_all_cpus = job.is_exclusive or self._site.gives_whole_nodes(job.partitions)
        takes_all_memory = job.takes_all_memory and self._site.counts_memory(job.partitions)
        if takes_all_cpus or takes_all_memory:
            nodes = fit.of_one_size(job, nodes, self._busy)
        names = tuple(map(self._nodes.name_of, nodes))
        job_spec = self._job_spec(job, names, fit.gpus_per_node(job, nodes))
        if obstacle and job_spec.managed:
            self._warn(job, f"waits for the reservation {obstacle.name}, which its time limit would overlap")
        if is_doomed := "(failed)" in job.dependency and "?" not in job.dependency:
            self._warn(job, "depends on a job that did not end as it requires; cancel it")
            if job_spec.queue in self._settings.ranked_queues:
                return None  # In time it would head the order, and stay there.
        if is_closed := all(map(self._site.is_closed, job.partitions)):
            self._warnings.append(f"Slurm starts no jobs of {job_spec.queue}, which is not up.")
        own = [window.start for window in windows if window.name == job.reservation]
        earliest = max(job.eligible, obstacle.end if obstacle else 0, *own)
        in_pools = sum(node.pool in job_spec.pools for node in self._pool_nodes.values())
        return replace(
            job_spec,
            nodes=names if len(nodes) < in_pools else (),
            cpus=min(node.cpus for node in nodes) if takes_all_cpus else job_spec.cpus,
            memory_gb=min(node.memory_gb for node in nodes) if takes_all_memory else job_spec.memory_gb,
            earliest=earliest if earliest > self._now else None,
            managed=job_spec.managed and not (is_doomed or is_closed or job.number in self._leaving),
        )

    def _suitable(self, job: SlurmJob) -> list[SlurmNode]:
        nodes = fit.suitable(job, self._nodes.of_slurm) if job.gpus else []
        if not (job.takes_all_memory or self._site.counts_memory(job.partitions)):
            nodes = [node for node in nodes if node.memory_gb >= job.memory_gb / job.node_count]
        untried = [node for node in nodes if node.name not in self._refused_on.get(job.family, ())]
        return untried if fit.are_enough(untried, job) and not job.own_nodes else nodes

    def _starting(self, job: SlurmJob, job_spec: JobSpec) -> Attempt | None:
        """A pinned job holds its nodes, unless they are no longer there to be held."""
        if not (self._is_pinned(job) and job.pin):
            return None
        pinned = tuple(self._nodes.for_job(job, machine) for machine in expand_hostlist(job.required))
        whole = {name: self._pool_nodes[name].gpus for name in pinned if name in self._pool_nodes}
        held = whole if sum(whole.values()) == job.gpus else spread(job.gpus, pinned)
        if job.attempt != job.pin.attempt:
            self._stuck[job.id] = "Slurm requeued it"
        elif not held or any(gpus > self._free.get(name, -1) for name, gpus in held.items()):
            self._stuck[job.id] = f"its GPUs on {job.required} are no longer free"
        else:
            grace = (self._settings.slurm or SlurmSettings()).start_grace_seconds
            if causes.will_last(job.reason) or abs(self._now - job.pin.time) > grace:
                self._stuck[job.id] = f"Slurm did not start it on {job.required} ({job.reason})"
            return self._claim(job, job_spec, held, job.pin.time)
        return None

    def _is_pinned(self, job: SlurmJob) -> bool:
        """Whether it is on its way to nodes. One that its owner has held and released since is not."""
        is_back = job.is_held and job.notes.hold is not None
        is_wanted = job.is_waiting and not (job.is_held_by_others or is_back)
        return job.pin is not None and is_wanted and job.is_in(self._held_queues)

    def _claim(self, job: SlurmJob, job_spec: JobSpec, held: Mapping[str, int], started: Instant) -> Attempt:
        for name, gpus in held.items():
            self._free[name] -= gpus
        return Attempt(job_spec, min(started, self._now), held, job.attempt)

    def _job_spec(self, job: SlurmJob, nodes: Iterable[str], share: int | None) -> JobSpec:
        listed = list(filter(None, map(self._settings.queue, job.partitions)))
        listed.sort(key=lambda queue: (not queue.apply, queue.control != "priority"))
        queue = (*(queue.name for queue in listed), *job.partitions, "")[0]
        is_ours = queue not in self._held_queues or job.waits_for_gpuplan or job.pin is not None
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
            memory_gb=self._memory_gb(job) / node_count,
            manager="slurm",
            managed=bool(listed) and is_ours and not job.is_heterogeneous,
        )
        job_spec, warning = described(plain, job.account, readable(job.comment), self._settings)
        self._warnings += [warning] if warning else []
        return job_spec if job.may_requeue else replace(job_spec, checkpointable=False)

    def _memory_gb(self, job: SlurmJob) -> float:
        return job.memory_gb if self._site.counts_memory(job.partitions) else 0.0

    def _warn_of_holds(self) -> None:
        held = [
            job.family
            for job in self._jobs
            if job.gpus and job.is_held_by_others and job.is_in(self._held_queues)
        ]
        if held:
            self._warnings.append(f"Someone else holds {named('job', held)}, which gpuplan leaves alone.")

    def _warn(self, job: SlurmJob, what: str) -> None:
        self._warnings.append(f"Job {job.family} {what}.")
