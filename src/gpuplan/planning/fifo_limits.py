"""What the optional rules forbid FIFO, given the jobs that it has placed so far."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

from gpuplan.domain.cluster import Node
from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.runs import Run, running_now
from gpuplan.planning.layout import admits


def in_turn(jobs: Sequence[Job]) -> Iterator[Job]:
    """Waiting jobs in list order, but each after those that it depends on. A cycle's never come."""
    numbers = {job.id: number for number, job in enumerate(jobs) if not job.holding}
    needs = {number: numbers.keys() & jobs[number].after for number in numbers.values()}
    followers = defaultdict(list)
    for number, earlier in needs.items():
        for name in earlier:
            followers[name].append(number)
    ready = [number for number, earlier in needs.items() if not earlier]
    while ready:
        job = jobs[heappop(ready)]
        yield job
        for number in followers[job.id]:
            needs[number].remove(job.id)
            if not needs[number]:
                heappush(ready, number)


class Limits:
    def __init__(self, problem: Problem) -> None:
        self._problem, horizon = problem, problem.horizon_steps
        self._ends = dict.fromkeys((job.id for job in problem.jobs), horizon)
        self._room = {team.name: [team.most_gpus] * horizon for team in problem.teams}
        self._needy: dict[str, list[Run]] = defaultdict(list)
        self._closures = bool(problem.maintenance) or any(node.state != "up" for node in problem.nodes)
        for run in running_now(problem):
            self.add(run)

    def add(self, run: Run) -> None:
        self._ends[run.job.id] = run.end
        if room := self._room.get(run.job.team):
            room[run.start : run.end] = [gpus - len(run.gpus) for gpus in room[run.start : run.end]]
        for node in run.nodes() if run.job.cpus or run.job.memory_gb else ():
            self._needy[node].append(run)

    def release(self, job: Job) -> int:
        return max(0, job.release_step, *(self._ends.get(earlier, 0) for earlier in job.after))

    def team_has_room(self, job: Job, size: int, start: int, end: int) -> bool:
        return job.team not in self._room or min(self._room[job.team][start:end]) >= size

    def closed_nodes(self, job: Job, start: int, end: int) -> set[str]:
        if not (self._closures or job.nodes or job.cpus or job.memory_gb):
            return set()
        problem = self._problem
        closed = {node for w in problem.maintenance if w.overlaps(start, end) for node in w.nodes}
        unfit = (n for n in problem.nodes if not (admits(n, job) and self._has_room(n, job, start, end)))
        return closed | {node.name for node in unfit}

    def _has_room(self, node: Node, job: Job, start: int, end: int) -> bool:
        others = [run for run in self._needy[node.name] if run.start < end and start < run.end]
        for step in {max(start, run.start) for run in others}:
            there = [job, *(run.job for run in others if run.start <= step < run.end)]
            if job.cpus and node.cpus is not None and sum(j.cpus for j in there) > node.cpus:
                return False
            if (
                job.memory_gb
                and node.memory_gb is not None
                and sum(j.memory_gb for j in there) > node.memory_gb
            ):
                return False
        return True
