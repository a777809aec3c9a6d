"""First fit, worked out from known run times with no simulator. It obeys quotas, user limits and chains.

It gives the waits still to come when a replay ends, and the waits that no number of GPUs would remove.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import count

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import job_specs, to_instants
from gpuplan.model.eligibility import Occupancy, requirements_of
from gpuplan.model.jobs import Attempt, GpusByNode, JobSpec
from gpuplan.model.placement import block_for
from gpuplan.model.units import Instant
from gpuplan.scheduler.admission import eligibility_of
from gpuplan.simulation.case import Case
from gpuplan.simulation.metrics import Trace
from gpuplan.simulation.user_rules import Allowance, UserLimits


def late_attempts(trace: Trace, waiting: Iterable[JobSpec]) -> list[Attempt]:
    """How the jobs would run, if no more came, no more nodes failed and the services kept what they hold.

    A job that never starts is left out.
    """
    room = {node.name: node.gpus for node in trace.settings.cluster_nodes()}
    backlog = _Backlog(trace.settings, trace.end, room)
    for holdings in trace.holdings.values():
        backlog.hold(holdings[-1].nodes, math.inf)
    for outage in trace.outages:
        if outage.start < trace.end < outage.end:
            backlog.hold({outage.node: room[outage.node]}, outage.end)
    for attempt in trace.attempts:
        if attempt.ended and attempt.ended >= trace.end:
            backlog.run(attempt.job, attempt.nodes, attempt.ended)
    return backlog.drain(waiting, trace.queued_seconds)


def with_unlimited_gpus(case: Case) -> Trace:
    """The case as it would run if there were always room."""
    jobs = list(job_specs(case.arrivals))
    seconds = dict(zip(case.arrivals["id"], case.arrivals["run_seconds"], strict=True))
    backlog, attempts, waiting = _Backlog(case.settings, case.start, None), [], []
    for job, started in zip(jobs, to_instants(case.arrivals["started"]), strict=True):
        if job.id in case.carried and started <= case.start:
            attempts.append(Attempt(job, started, ended=started + seconds[job.id], outcome="completed"))
            backlog.run(job, {}, started + seconds[job.id])
        else:
            waiting.append(job)
    attempts += backlog.drain(waiting, seconds)
    judged = [job for job in jobs if job.id not in case.carried]
    return Trace(case.settings, case.start, case.end, judged, attempts, {}, {}, {}, {}, seconds)


def shape_of(job: JobSpec) -> object:
    """Where one job of a shape does not fit, none does."""
    return job.gpus, job.gpus_per_node, requirements_of(job)


class _Backlog:
    """A queue that is run to its end. `room` is the free GPUs of each node, or None for no bound."""

    def __init__(self, settings: Settings, now: Instant, room: dict[str, int] | None) -> None:
        self._now, self._room = now, room
        self._limits, self._taken = UserLimits(settings.replay), Counter[Allowance]()
        self._rules, self._occupancy = eligibility_of(settings, settings.cluster_nodes()), Occupancy()
        self._order = count()
        self._running: set[str] = set()
        self._ends: list[tuple[Instant, int, GpusByNode, JobSpec | None]] = []
        # Jobs pass from `_followers`, while they wait for other jobs, to `_due`, and then to `_queues`.
        self._followers = defaultdict[str, list[JobSpec]](list)
        self._awaited = Counter[str]()
        self._due: list[tuple[Instant, int, JobSpec]] = []
        self._queues: dict[object, list[tuple[Instant, int, JobSpec]]] = {}

    def hold(self, block: GpusByNode, until: Instant, job: JobSpec | None = None) -> None:
        self._take(block, job, 1)
        if until < math.inf:
            heapq.heappush(self._ends, (until, next(self._order), dict(block), job))

    def run(self, job: JobSpec, block: GpusByNode, until: Instant) -> None:
        self._running.add(job.id)
        self.hold(block, until, job)

    def drain(self, jobs: Iterable[JobSpec], run_seconds: Mapping[str, float]) -> list[Attempt]:
        waiting = {job.id: job for job in jobs}
        for job in waiting.values():
            for before in set(job.after):
                if before in self._running or (before in waiting and waiting[before].submitted <= job.ready):
                    self._followers[before].append(job)
                    self._awaited[job.id] += 1
            self._release(job)
        attempts = []
        while True:
            self._catch_up()
            if found := self._first_that_fits():
                job, block = found
                end = self._now + run_seconds[job.id]
                self.run(job, block, end)
                attempts.append(Attempt(job, self._now, block, ended=end, outcome="completed"))
            elif (self._queues or self._due or self._followers) and (self._ends or self._due):
                self._now = min(events[0][0] for events in (self._ends, self._due) if events)
            else:
                return attempts

    def _take(self, block: GpusByNode, job: JobSpec | None, times: int) -> None:
        if self._room is not None:
            self._room.update({node: self._room[node] - times * gpus for node, gpus in block.items()})
        if job:
            self._occupancy.add(job, (), sum(block.values()) or job.gpus, times)
            for allowance in self._limits.allowances(job):
                self._taken[allowance] += times * allowance.taken_by(job)

    def _release(self, job: JobSpec) -> None:
        if not self._awaited[job.id]:
            heapq.heappush(self._due, (job.ready, next(self._order), job))

    def _catch_up(self) -> None:
        """End and queue all that is due by now."""
        while self._ends and self._ends[0][0] <= self._now:
            _, _, block, ended = heapq.heappop(self._ends)
            self._take(block, ended, -1)
            for job in self._followers.pop(ended.id, ()) if ended else ():
                self._awaited[job.id] -= 1
                self._release(job)
        while self._due and self._due[0][0] <= self._now:
            _, order, job = heapq.heappop(self._due)
            alike = shape_of(job), self._limits_key(job)
            heapq.heappush(self._queues.setdefault(alike, []), (job.submitted, order, job))

    def _limits_key(self, job: JobSpec) -> object:
        """Jobs of one shape that agree on this are held back together."""
        return job.team in self._rules.teams and job.team, self._limits.allowances(job)

    def _is_allowed(self, job: JobSpec) -> bool:
        return self._rules.within_cap(job, job.gpus, self._occupancy) and all(
            self._taken[each] + each.taken_by(job) <= each.most for each in self._limits.allowances(job)
        )

    def _first_that_fits(self) -> tuple[JobSpec, GpusByNode] | None:
        no_room = set()
        for alike, queue in sorted(self._queues.items(), key=lambda item: item[1][0][:2]):
            job = queue[0][2]
            if shape_of(job) in no_room or not self._is_allowed(job):
                continue
            block = {} if self._room is None else block_for(job, self._rules, self._room)
            if block is None:
                no_room.add(shape_of(job))
                continue
            heapq.heappop(queue)
            if not queue:
                del self._queues[alike]
            return job, block
        return None
