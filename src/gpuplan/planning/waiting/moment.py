"""Who holds what in one step of a plan."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby

from gpuplan.domain.cluster import Node
from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.runs import Run
from gpuplan.planning.waiting.fit import asks, lacks
from gpuplan.planning.waiting.wording import listed, named


class Moment:
    def __init__(self, problem: Problem, plan: Plan, runs: Iterable[Run], step: int) -> None:
        self.step = step
        self.on_node: dict[str, list[Run]] = defaultdict(list)
        self.of_team: dict[str, list[Run]] = defaultdict(list)
        self._run: dict[str, Run] = {}
        self._service = {gpu: held.name for held in plan.services for gpu in held.gpus[step]}
        for run in runs:
            if run.start <= step < run.end:
                self._run.update(dict.fromkeys(run.gpus, run))
                self.of_team[run.job.team].append(run)
                for name in run.nodes():
                    self.on_node[name].append(run)
        self.free: dict[str, int] = {}
        self.side_by_side: dict[str, int] = {}
        for node in problem.nodes:
            taken = [gpu in self._run or gpu in self._service for gpu in node.gpu_names()]
            gaps = [len(list(gap)) for is_taken, gap in groupby(taken) if not is_taken]
            self.free[node.name], self.side_by_side[node.name] = sum(gaps), max(gaps, default=0)

    def missing_gpus(self, node: Node, job: Job, gpus: int) -> int:
        """A job that states no shape needs its GPUs side by side."""
        return max(0, gpus - (self.free if job.gpus_per_node else self.side_by_side)[node.name])

    def lacks(self, node: Node, job: Job) -> str:
        if not asks(job):
            return ""
        jobs = [job, *(run.job for run in self.on_node[node.name])]
        cpus, memory_gb = sum(j.cpus for j in jobs), sum(j.memory_gb for j in jobs)
        return lacks(node, job.cpus and cpus, job.memory_gb and memory_gb)

    def holders(self, gpus: list[str]) -> str:
        """Such as "held by job a and service chat, and planned for job b". Empty if all are free."""
        counts = Counter(self._run[gpu].job.id for gpu in gpus if gpu in self._run)
        starts = {self._run[gpu].job.id: self._run[gpu].start for gpu in gpus if gpu in self._run}
        now = [job for job, _ in counts.most_common() if not starts[job]]
        later = [job for job, _ in counts.most_common() if starts[job]]
        services = [self._service[gpu] for gpu in gpus if gpu in self._service]
        held = listed(named(noun, names) for noun, names in (("job", now), ("service", services)) if names)
        parts = held and f"held by {held}", later and f"planned for {named('job', later)}"
        return ", and ".join(part for part in parts if part)
