"""The cluster as a policy's decisions change it, one by one, and the actions that add up to them."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.model.cluster import by_pool
from gpuplan.model.jobs import Attempt, GpusByNode, JobSpec
from gpuplan.model.placement import find_block
from gpuplan.model.replicas import place_replicas, replicas_in
from gpuplan.model.snapshot import Action, PendingPod, Reason, ScaleService, Snapshot, StartJob, StopJob
from gpuplan.model.units import MINUTE
from gpuplan.scheduler.admission import Admission
from gpuplan.scheduler.contention import Contention, left_by
from gpuplan.scheduler.packing import empty_gpus_by_island
from gpuplan.scheduler.parameters import SchedulerParameters
from gpuplan.scheduler.state import Warming


class ClusterState:
    """A working copy of a snapshot, on which a policy starts and stops jobs and scales services.

    Nothing reaches the real cluster until `actions` gives the difference from the snapshot. `reclaimed` has,
    by job and node, the GPUs that have been taken from attempts that yield without a stop.
    """

    def __init__(
        self,
        settings: Settings,
        snapshot: Snapshot,
        swaps_spent: Mapping[str, int],
        warming: Mapping[str, Warming],
        parameters: SchedulerParameters,
    ) -> None:
        self.admission = Admission(settings, snapshot, parameters)
        self.contention = Contention(snapshot)
        self.free = snapshot.free_gpus()
        for node, gpus in self.contention.about_to_be_taken().items():
            self.free[node] -= gpus
        self.reclaimed = Counter[tuple[str, str]]()
        self.holdings = {name: dict(nodes) for name, nodes in snapshot.holdings.items()}
        self.started: dict[str, Attempt] = {}
        self.stopped: dict[str, Attempt] = {}
        self.pools, self.spot = by_pool(snapshot.nodes), snapshot.spot
        self.scaled_because: dict[str, Reason | None] = {}
        self._job_reasons: dict[str, Reason | None] = {}
        self._reason: Reason | None = None
        self._settings, self._observed, self._free_before = settings, snapshot, dict(self.free)
        self._spent_before = swaps_spent
        self._warming = {name: cold for name, cold in warming.items() if cold.until > snapshot.time}

    def copy(self) -> "ClusterState":
        """Another working copy, on which to try other decisions."""
        other = copy(self)
        other.admission = self.admission.copy()
        other.holdings = {name: dict(nodes) for name, nodes in self.holdings.items()}
        other.free, other.started, other.stopped = dict(self.free), dict(self.started), dict(self.stopped)
        other.scaled_because, other._job_reasons = dict(self.scaled_because), dict(self._job_reasons)
        other.reclaimed = self.reclaimed.copy()
        return other

    @contextmanager
    def because(self, reason: Reason | None) -> Iterator[None]:
        """Give this reason to all that is started, stopped or scaled inside."""
        outer, self._reason = self._reason, reason
        yield
        self._reason = outer

    def pools_for(self, job: JobSpec) -> list[str]:
        return [pool for pool in self.pools if job.may_use(pool)]

    def free_in(self, pool: str) -> int:
        return sum(self.free[node.name] for node in self.pools.get(pool, ()) if node.state == "up")

    def held(self, service: ServiceSettings) -> int:
        return sum(self.holdings.get(service.name, {}).values())

    def must_keep(self, service: ServiceSettings, floor: int) -> int:
        """Replicas that are warming up serve nothing yet, so they are no reason to give up others."""
        cold = self.warming(service)
        return min(max(self.held(service), floor), floor + cold.gpus) if cold else floor

    def warming(self, service: ServiceSettings) -> Warming | None:
        earlier = self._warming.get(service.name)
        if not service.warmup_minutes:
            return None
        before, after = self._observed.holdings.get(service.name, {}), self.holdings.get(service.name, {})
        if not (gained := sum(max(0, gpus - before.get(node, 0)) for node, gpus in after.items())):
            return earlier
        until = self._observed.time + service.warmup_minutes * MINUTE
        return Warming(gained + (earlier.gpus if earlier else 0), until)

    def swaps_left(self, service: ServiceSettings) -> int:
        return max(0, service.swap_cap - self._swaps(service.name))

    def can_grow(self, service: ServiceSettings, target: int) -> bool:
        """Whether it is a replica or more below `target`, and has the swaps to gain one."""
        return self.growth_to(service, target) >= service.replica_gpus

    def growth_to(self, service: ServiceSettings, target: int) -> int:
        """The GPUs that it may gain on its way to `target`."""
        held, state = self.held(service), self._observed.services.get(service.name)
        if state and state.most_gpus is not None:
            target = min(target, state.most_gpus)
        if service.has_ordinals and held < sum(self._observed.holdings.get(service.name, {}).values()):
            return 0  # The new replica would be the very one that has just been removed.
        return min(target - held, self.swaps_left(service))

    def is_contested(self, node: str, rivals: Iterable[PendingPod]) -> bool:
        """Whether one of these pods would fit into what has been freed there."""
        free = self.free[node]
        return free > self._free_before[node] and left_by(rivals, node, free) < free

    def swaps_spent(self) -> dict[str, int]:
        return {name: self._swaps(name) for name in (*self._spent_before, *self.holdings)}

    def start(self, job: JobSpec, nodes: GpusByNode) -> None:
        self.started[job.id] = Attempt(job, self._observed.time, nodes)
        self._job_reasons[job.id] = self._reason
        self.admission.count(self.started[job.id])
        for node, gpus in nodes.items():
            self.free[node] -= gpus

    def free_block(self, job: JobSpec, barred: Collection[str] = (), gpus: int = 0) -> GpusByNode | None:
        if not self.admission.allows(job, gpus or job.gpus):
            return None
        barred = self.admission.barred(job, job.limit_seconds or 0).union(barred)
        nodes = (node for pool in self.pools.values() for node in pool if node.name not in barred)
        return find_block(nodes, self.free, gpus or job.gpus, job.gpus_per_node)

    def try_to_start(self, job: JobSpec) -> bool:
        if block := self.free_block(job):
            self.start(job, block)
        return block is not None

    def start_what_fits(self, jobs: Iterable[JobSpec]) -> None:
        no_room, free = set(), sum(max(gpus, 0) for gpus in self.free.values())
        for job in jobs:
            if job.gpus > free or not self.admission.allows(job, job.gpus):
                continue
            if (shape := self.shape_of(job)) not in no_room and self.try_to_start(job):
                free -= job.gpus
            else:
                no_room.add(shape)

    def shape_of(self, job: JobSpec) -> Hashable:
        """If one job finds no free block, no other of its shape will."""
        barred = self.admission.barred(job, job.limit_seconds or 0)
        return job.gpus, job.gpus_per_node, barred, self.contention.priority_of(job)

    def stop(self, attempt: Attempt) -> None:
        self.stopped[attempt.job.id] = attempt
        self._job_reasons[attempt.job.id] = self._reason
        self.admission.count(attempt, -1)
        for node, gpus in attempt.nodes.items():
            self.free[node] += gpus

    def undo_stop(self, attempt: Attempt) -> None:
        """Take a stop back."""
        del self.stopped[attempt.job.id]
        self.admission.count(attempt)
        for node, gpus in attempt.nodes.items():
            self.free[node] -= gpus

    def move(self, service: ServiceSettings, node: str, gpus: int) -> None:
        """Give the service `gpus` more of a node, or fewer if negative."""
        holding = self.holdings.setdefault(service.name, {})
        holding[node] = holding.get(node, 0) + gpus
        self.scaled_because[service.name] = self._reason
        self.free[node] -= gpus
        if not holding[node]:
            del holding[node]

    def remove(self, service: ServiceSettings, replica: GpusByNode) -> None:
        for node, gpus in replica.items():
            self.move(service, node, -gpus)

    def grow(
        self,
        service: ServiceSettings,
        target: int,
        avoid: Collection[str] = (),
        yielding: Sequence[Attempt] = (),
    ) -> None:
        """Add replicas up to `target` GPUs, on free ones and those of the `yielding` attempts."""
        if (wanted := self.growth_to(service, target)) < service.replica_gpus:
            return
        for node, gpus in self.places_for(service, wanted, avoid, yielding).items():
            self.move(service, node, gpus)
            for attempt in yielding:
                if taken := min(max(-self.free[node], 0), self._left_of(attempt, node)):
                    self.reclaimed[attempt.job.id, node] += taken
                    self.free[node] += taken

    def places_for(
        self,
        service: ServiceSettings,
        gpus: int,
        avoid: Collection[str] = (),
        yielding: Sequence[Attempt] = (),
    ) -> GpusByNode:
        """Where new replicas would go, of up to that many GPUs in all."""
        room = {node: self.free[node] for node in self.nodes_to_grow_on(service, avoid)}
        for attempt in yielding:
            for node in room.keys() & attempt.nodes:
                room[node] += self._left_of(attempt, node)
        if rivals := self.contention.rivals_of_service(service.name):
            freed = [node for node in room if room[node] > self._free_before[node]]
            room |= {node: left_by(rivals, node, room[node]) for node in freed}
        pod_gpus = self._settings.pod_gpus(service, self._observed.services.get(service.name))
        return place_replicas(room, gpus, service.replica_gpus, pod_gpus)

    def must_wait_for_stops(self, service: ServiceSettings) -> bool:
        """Whether it may not have a replica pending, since its manager might then preempt the wrong job."""
        if service.name not in self._observed.services:
            return False
        nodes = {node.name for node in self.pools.get(service.pool, ())}
        return self.contention.endangers(service.name, self.outcome().running, nodes)

    def put_off_growth(self, service: ServiceSettings) -> None:
        """Take back its new replicas whose GPUs other pods have yet to leave. A later cycle adds them."""
        ready = Counter(self._free_before)
        for name, before in self._observed.holdings.items():
            gained = Counter(self.holdings[name]) - Counter(before)
            ready.update(before if name == service.name else {node: -n for node, n in gained.items()})
        for attempt in self.started.values():
            ready.subtract(attempt.nodes)
        yielding = self.contention.yielding_to(service.name)
        for attempt in (attempt for attempt in yielding if not attempt.terminating):
            ready.update({node: self.reclaimed[attempt.job.id, node] for node in attempt.nodes})
        ready |= Counter(self._observed.holdings[service.name])
        with self.because(self.scaled_because.get(service.name)):
            while early := Counter(self.holdings[service.name]) - ready:
                in_one_node = {next(iter(early)): service.replica_gpus}
                self.remove(service, self._replicas(service)[-1] if service.has_ordinals else in_one_node)
        self.return_unused(yielding)

    def displace(self, attempts: Iterable[Attempt], nodes: Collection[str]) -> None:
        """Count their GPUs on these nodes as free, for pods that will preempt them."""
        for attempt in attempts:
            for node in filter(nodes.__contains__, attempt.nodes):
                self.free[node] += (left := self._left_of(attempt, node))
                self.reclaimed[attempt.job.id, node] += left

    def return_unused(self, attempts: Iterable[Attempt]) -> None:
        """Give them back the reclaimed GPUs that are still free."""
        for attempt in attempts:
            for node in attempt.nodes:
                returned = min(max(self.free[node], 0), self.reclaimed[attempt.job.id, node])
                self.reclaimed[attempt.job.id, node] -= returned
                self.free[node] -= returned
        self.reclaimed = +self.reclaimed

    def is_restricted(self, service: ServiceSettings) -> bool:
        """Whether it cannot simply lose whichever replica is in the way."""
        return service.has_ordinals or not self._may_shrink(service)

    def spare_replicas(self, service: ServiceSettings, keep: int) -> list[GpusByNode]:
        """A restricted service's replicas above `keep` GPUs that it has the swaps to lose, first to last."""
        if not self._may_shrink(service):
            return []
        surplus = min(self.held(service) - max(keep, service.min_gpus), self.swaps_left(service))
        return self._replicas(service)[::-1][: max(surplus, 0) // service.replica_gpus]

    def nodes_to_grow_on(self, service: ServiceSettings, avoid: Collection[str] = ()) -> list[str]:
        """Its own nodes first, then the fullest, so that whole nodes and large islands stay free."""
        holding = self.holdings.get(service.name, {})
        closed, leaving = self.admission.drained | self.admission.in_maintenance(0), self.admission.leaving
        if state := self._observed.services.get(service.name):
            closed = closed | state.barred
        nodes = self.pools.get(service.pool, ())
        whole = empty_gpus_by_island(nodes, self.free)
        usable = {
            n.name: whole[n.island] for n in reversed(nodes) if n.name not in avoid and n.name not in closed
        }
        return sorted(usable, key=lambda n: (n in leaving, n not in holding, self.free[n], usable[n]))

    def shrink(self, service: ServiceSettings, target: int, among: Collection[str] | None = None) -> None:
        """Remove replicas down to `target` GPUs, first from the nodes that this leaves empty soonest."""
        surplus = min(self.held(service) - max(target, service.min_gpus), self.swaps_left(service))
        if surplus < service.replica_gpus:
            return
        if self.is_restricted(service):
            going = self.spare_replicas(service, target)
            while any(among is None or node in among for replica in going for node in replica):
                self.remove(service, going.pop(0))
            return
        holding = self.holdings[service.name]
        in_use = {node.name: node.gpus - self.free[node.name] for node in self.pools[service.pool]}
        nodes = [node for node in in_use if node in holding and (among is None or node in among)]
        for node in sorted(nodes, key=lambda node: (in_use[node] > holding[node], holding[node])):
            if gpus := whole_replicas(service, min(surplus, holding[node])):
                self.move(service, node, -gpus)
                surplus -= gpus

    def actions(self) -> tuple[Action, ...]:
        changed = {n: h for n, h in self.holdings.items() if h != self._observed.holdings.get(n, {})}
        return (
            *(StopJob(job_id, self._job_reasons[job_id]) for job_id in self.stopped),
            *(ScaleService(name, holding, self.scaled_because[name]) for name, holding in changed.items()),
            *(
                StartJob(job_id, attempt.nodes, self._job_reasons[job_id])
                for job_id, attempt in self.started.items()
            ),
        )

    def outcome(self) -> Snapshot:
        """The snapshot that the actions lead to."""
        observed = self._observed
        if not (self.started or self.stopped or self.reclaimed):
            return replace(observed, holdings=self.holdings)
        waiting = [job for job in observed.waiting if job.id not in self.started]
        waiting += [attempt.job for attempt in self.stopped.values()]
        running = [attempt for attempt in observed.running if attempt.job.id not in self.stopped]
        if self.reclaimed:
            left = ((a, {node: n for node in a.nodes if (n := self._left_of(a, node))}) for a in running)
            running = [replace(attempt, nodes=nodes) for attempt, nodes in left if nodes]
            observed = replace(observed, pending=self.contention.pending_after(self.reclaimed))
        return replace(
            observed, waiting=waiting, running=[*running, *self.started.values()], holdings=self.holdings
        )

    def _may_shrink(self, service: ServiceSettings) -> bool:
        return (state := self._observed.services.get(service.name)) is None or state.may_shrink

    def _replicas(self, service: ServiceSettings) -> list[GpusByNode]:
        state = self._observed.services.get(service.name)
        holding = self.holdings.get(service.name, {})
        return replicas_in(holding, service.replica_gpus, state.replicas if state else ())

    def _left_of(self, attempt: Attempt, node: str) -> int:
        return attempt.nodes.get(node, 0) - self.reclaimed[attempt.job.id, node]

    def _swaps(self, name: str) -> int:
        before, after = self._observed.holdings.get(name, {}), self.holdings.get(name, {})
        moved = sum(abs(after.get(node, 0) - before.get(node, 0)) for node in before.keys() | after.keys())
        return self._spent_before.get(name, 0) + moved


def whole_replicas(service: ServiceSettings, gpus: int) -> int:
    return gpus - gpus % service.replica_gpus
