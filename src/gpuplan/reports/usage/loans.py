"""How many GPUs each service lends: at one instant, and from one cycle to the next.

The comparison is with a cluster on which each service always holds its `max_gpus`. Take a node of 8 GPUs, and
a service with a `max_gpus` of 4 that holds 1. If jobs hold 6, then 2 GPUs are lent and 1 is unused. If they
hold 4, none is lent. Each cycle stores what was lent since the one before, so a later change to the
configuration does not alter the past. Where the time between two cycles is in doubt, the figure errs low.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from gpuplan.config.settings import Settings
from gpuplan.model.cluster import Maintenance
from gpuplan.model.jobs import GpusByNode
from gpuplan.model.snapshot import Action, ScaleService, Snapshot, StartJob, StopJob, WithdrawJob
from gpuplan.model.units import Instant
from gpuplan.storage.control import Loan, RecordedRun
from gpuplan.storage.journal import Journal
from gpuplan.storage.state_folder import OperatingMode

# The journal's document of the loans as the last cycle left them.
LOANS = "loans"
# Two times that are this many seconds apart are the same one, rounded by the history or a cluster manager.
SAME_TIME = 1.0


@dataclass(frozen=True, slots=True)
class RunningJob:
    """A job that holds GPUs."""

    submitted: Instant
    started: Instant
    nodes: GpusByNode


@dataclass(frozen=True, slots=True)
class GpuHolders:
    """Who holds which GPUs at one instant: all that lending depends on.

    `nodes` has each node's pool and GPUs. `peaks` has, by pool, the `max_gpus` of the services that gpuplan
    scales.
    """

    time: Instant
    nodes: Mapping[str, tuple[str, int]]
    drained: Sequence[str]
    maintenance: Sequence[Maintenance]
    peaks: Mapping[str, Mapping[str, int]]
    holdings: Mapping[str, GpusByNode]
    jobs: Mapping[str, RunningJob]

    @classmethod
    def of(cls, settings: Settings, snapshot: Snapshot, mode: OperatingMode) -> "GpuHolders":
        """`snapshot` is a stored cycle's, since only that has the operators' drains."""
        peaks: dict[str, dict[str, int]] = {}
        for service in settings.services if mode == "apply" else ():
            if service.name in snapshot.holdings and (service.apply or not settings.managers):
                peaks.setdefault(service.pool, {})[service.name] = service.max_gpus
        running = (a for a in snapshot.running if not (a.terminating or a.job.id in snapshot.stuck))
        return cls(
            snapshot.time,
            {node.name: (node.pool, node.gpus) for node in snapshot.nodes},
            [node.name for node in snapshot.nodes if node.state != "up"],
            [window.on_whole_machines(snapshot.nodes) for window in snapshot.maintenance],
            peaks,
            snapshot.holdings,
            {a.job.id: RunningJob(a.job.submitted, a.started, a.nodes) for a in running},
        )

    def after(self, actions: Iterable[Action], snapshot: Snapshot) -> "GpuHolders":
        """As these actions leave it. They were decided from `snapshot`."""
        jobs, holdings = dict(self.jobs), dict(self.holdings)
        submitted = {j.id: j.submitted for j in (*snapshot.waiting, *(a.job for a in snapshot.running))}
        for action in actions:
            match action:
                case StartJob(job_id, nodes):
                    jobs[job_id] = RunningJob(submitted[job_id], self.time, nodes)
                case StopJob(job_id) | WithdrawJob(job_id):
                    jobs.pop(job_id, None)
                case ScaleService(service, nodes):
                    holdings[service] = nodes
        return replace(self, jobs=jobs, holdings=holdings)

    def runs_on(self, earlier: "GpuHolders", job_id: str) -> bool:
        """Whether one attempt of the job has run ever since then."""
        return job_id in self.jobs and self.jobs[job_id].started <= earlier.time


def loans_of(settings: Settings, holders: GpuHolders, snapshot: Snapshot) -> dict[str, Loan]:
    """Each service's held, freed and lent GPUs. `snapshot` says which replicas have nodes."""
    pools = _Pools(holders, holders.time)
    for job in holders.jobs.values():
        pools.add(job.nodes)
    shares, loans = pools.freed_and_lent(), {}
    for service in settings.services:
        if (name := service.name) in holders.holdings:
            held, state = sum(holders.holdings[name].values()), snapshot.services.get(name)
            placed = state.placed_gpus if state else held
            loans[name] = Loan(name in shares, service.max_gpus, held, placed, *shares.get(name, (0, 0)))
    return loans


def lent_now(
    journal: Journal, settings: Settings, snapshot: Snapshot, mode: OperatingMode
) -> dict[str, Loan]:
    """The loans as the cycle of this stored snapshot left them, or as it found them until it has acted."""
    stored = journal.get(LOANS)
    if stored and (stored["time"], stored["mode"]) == (snapshot.time, mode):
        return {name: Loan(**loan) for name, loan in stored["loans"].items()}
    return loans_of(settings, GpuHolders.of(settings, snapshot, mode), snapshot)


def lent_between(left: GpuHolders, found: GpuHolders, records: Collection[RecordedRun]) -> dict[str, float]:
    """The GPU-seconds that each service lent, from how one cycle `left` things to how the next `found` them.

    Nobody saw when the nodes, the holdings or the peaks changed, so the one that gives less counts.
    """
    runs, lent = _runs(left, found, records), dict[str, float]()
    edges = (time for each in (left, found) for w in each.maintenance for time in (w.start, w.end))
    times = sorted({left.time, found.time, *(time for time in edges if left.time < time < found.time)})
    for start, end in pairwise(times):
        both, since = (_Pools(left, start), _Pools(found, start)), start
        changes = [
            (max(first, start), 1, nodes) for first, last, nodes in runs if first < end and start < last
        ]
        changes += [(last, -1, nodes) for _, last, nodes in runs if start < last < end]
        for time, sign, nodes in sorted([*changes, (end, 0, {})], key=lambda change: change[0]):
            if time > since:
                before, after = (pools.freed_and_lent() for pools in both)
                for name in before.keys() & after.keys():
                    lent[name] = lent.get(name, 0) + min(before[name][1], after[name][1]) * (time - since)
                since = time
            for pools in both:
                pools.add(nodes, sign)
    return lent


def _runs(
    left: GpuHolders, found: GpuHolders, records: Collection[RecordedRun]
) -> list[tuple[Instant, Instant, GpusByNode]]:
    """When jobs are known to have held which GPUs. One that is gone counts only by its record."""
    runs = []
    for job_id, job in found.jobs.items():
        if job.started > left.time:
            runs.append((job.started, found.time, job.nodes))
        elif earlier := left.jobs.get(job_id):
            runs.append((left.time, found.time, min(job.nodes, earlier.nodes, key=lambda n: sum(n.values()))))
    gone = {job_id: job for job_id, job in left.jobs.items() if not found.runs_on(left, job_id)}
    for record in sorted(records, key=lambda record: record.started):
        if record.id in gone and abs(record.submitted - gone[record.id].submitted) <= SAME_TIME:
            nodes, again = gone.pop(record.id).nodes, found.jobs.get(record.id)
            # A job that vanished is entered as cancelled when a cycle misses it, which is only a guess.
            if record.outcome != "cancelled" or record.ended < found.time - SAME_TIME:
                runs.append(
                    (record.started, min(record.ended, again.started if again else found.time), nodes)
                )
    return [run for run in runs if run[0] < run[1]]


class _Pools:
    """The GPUs of each pool that are idle and that jobs hold, as jobs are added.

    A drained node's idle GPUs are no room for jobs. They do count where a service has GPUs too, since it
    might have kept its peak there.
    """

    def __init__(self, holders: GpuHolders, time: Instant) -> None:
        self._nodes, self._idle, self._by_jobs = holders.nodes, Counter[str](), Counter[str]()
        by_services = sum(map(Counter, holders.holdings.values()), Counter[str]())
        in_windows = (node for w in holders.maintenance if w.start <= time < w.end for node in w.nodes)
        self._closed = {*holders.drained, *in_windows} - by_services.keys()
        for node, (pool, gpus) in self._nodes.items():
            self._idle[pool] += 0 if node in self._closed else gpus - by_services[node]
        self._below_peak = {
            pool: {name: max(peak - sum(holders.holdings[name].values()), 0) for name, peak in own.items()}
            for pool, own in holders.peaks.items()
        }

    def add(self, job: GpusByNode, sign: int = 1) -> None:
        for node, gpus in job.items():
            if node in self._nodes:
                pool = self._nodes[node][0]
                self._by_jobs[pool] += sign * gpus
                self._idle[pool] -= 0 if node in self._closed else sign * gpus

    def freed_and_lent(self) -> dict[str, tuple[int, int]]:
        """A freed GPU is lent only if its pool's jobs hold more than would fit beside the services' peaks.

        The pool's services share the credit in proportion to what they freed.
        """
        shares: dict[str, tuple[int, int]] = {}
        for pool, below_peak in self._below_peak.items():
            # Services' peaks may add up to more than their pool has.
            all_freed = min(sum(below_peak.values()), max(self._idle[pool] + self._by_jobs[pool], 0))
            freed = _shared_out(all_freed, below_peak)
            lent = _shared_out(max(all_freed - max(self._idle[pool], 0), 0), freed)
            shares |= {name: (freed[name], lent[name]) for name in freed}
        return shares


def _shared_out(gpus: int, weights: Mapping[str, int]) -> dict[str, int]:
    """Whole GPUs that add up to `gpus`, in proportion to the weights."""
    shares, weight_left = {}, sum(weights.values())
    for name, weight in weights.items():
        shares[name] = round(gpus * weight / weight_left) if weight else 0
        gpus, weight_left = gpus - shares[name], weight_left - weight
    return shares
