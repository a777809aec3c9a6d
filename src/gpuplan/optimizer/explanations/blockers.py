"""What stands between a job and its GPUs in one step.

Who holds what in one step of a plan.

Why a job could not start even if no other job ran.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby

from gpuplan.model.cluster import Node, by_pool
from gpuplan.model.placement import asks, cheapest_block, eligible, lacks, shape_of
from gpuplan.model.plan import Plan, PlannedRun
from gpuplan.model.problem import Job, MaintenanceSteps, Problem
from gpuplan.model.wording import gpu_count, listed, named

MOST_FRAGMENTS = 6


class StepOccupancy:
    def __init__(self, problem: Problem, plan: Plan, runs: Iterable[PlannedRun], step: int) -> None:
        self.step = step
        self.on_node: dict[str, list[PlannedRun]] = defaultdict(list)
        self.of_team: dict[str, list[PlannedRun]] = defaultdict(list)
        self._run: dict[str, PlannedRun] = {}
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


class Blockers:
    def __init__(self, problem: Problem, moment: StepOccupancy) -> None:
        self._problem, self._moment = problem, moment
        self._most_gpus = {team.name: team.most_gpus for team in problem.teams}
        self._speeds = {node.pool: problem.pool(node.pool).speed for node in problem.nodes}
        self._windows = defaultdict(list)
        for window in problem.maintenance:
            for node in window.nodes:
                self._windows[node].append(window)
        self._told: dict[object, str] = {}

    def of(self, job: Job, nodes: list[Node], run: PlannedRun | None) -> str:
        """Empty if nothing does. `nodes` are those that it may use, and `run` its place in the plan."""
        if run:
            size, names = len(run.gpus), set(run.nodes())
            own = [node for node in nodes if node.name in names]
            return self._quota(job, size) or self._on_block(job, size, nodes, own, list(run.gpus))
        key = shape_of(job), job.team, (job.hours, job.speedup) if self._windows else None
        if key not in self._told:
            self._told[key] = self._on_nearest_block(job, nodes)
        return self._told[key]

    def _on_nearest_block(self, job: Job, nodes: list[Node]) -> str:
        def distance(node: Node, gpus: int) -> float:
            is_barred = self._window(job, size, node) or self._moment.lacks(node, job)
            return self._moment.missing_gpus(node, job, gpus) + 0.5 * bool(is_barred)

        up = [node for node in nodes if node.state == "up"]
        for size in job.sizes():
            if block := cheapest_block(up, job, size, distance):
                short = [node for node in block.nodes if self._is_short(node, job, size)]
                gpus = [gpu for node in short for gpu in node.gpu_names()]
                return self._quota(job, size) or self._on_block(job, size, nodes, block.nodes, gpus)
        return ""

    def _quota(self, job: Job, size: int) -> str:
        if job.team not in self._most_gpus:
            return ""
        most, runs = self._most_gpus[job.team], self._moment.of_team[job.team]
        held = sum(len(run.gpus) for run in runs)
        if held + size <= most:
            return ""
        jobs = named("job", (run.job.id for run in sorted(runs, key=lambda run: run.end)))
        return f"It needs {gpu_count(size)}, and team {job.team} has {held} of its quota of {most} in {jobs}."

    def _on_block(self, job: Job, size: int, nodes: list[Node], block: list[Node], gpus: list[str]) -> str:
        for node in block:
            if window := self._window(job, size, node):
                return (
                    f"It would overlap maintenance window {window.name} on node {node.name}, "
                    f"from step {window.start_step} to step {window.end_step}."
                )
        is_short = any(self._is_short(node, job, size) for node in block)
        for node in () if is_short else block:
            if lack := self._moment.lacks(node, job):
                field = "cpus" if lack == "CPUs" else "memory_gb"
                users = (s.job.id for s in self._moment.on_node[node.name] if getattr(s.job, field))
                need = f"{job.cpus:g} CPUs" if lack == "CPUs" else f"{job.memory_gb:g} GB of memory"
                return f"Node {node.name} has the GPUs, but not {need} beside {named('job', users)}."
        if holders := self._moment.holders(gpus):
            return f"{self._elsewhere(job, size, nodes)}The GPUs that it needs are {holders}."
        return ""

    def _is_short(self, node: Node, job: Job, size: int) -> bool:
        return bool(self._moment.missing_gpus(node, job, min(job.gpus_per_node or size, size, node.gpus)))

    def _elsewhere(self, job: Job, size: int, nodes: list[Node]) -> str:
        """Why it cannot use the GPUs that are free, if there are enough of them."""
        moment = self._moment
        idle = [node for node in nodes if moment.free[node.name]]
        if sum(moment.free[node.name] for node in idle) < size:
            return ""

        def cost(node: Node, gpus: int) -> float:
            return moment.missing_gpus(node, job, gpus) + 0.5 * (node.state != "up")

        block = cheapest_block(idle, job, size, cost)
        if block and block.cost < 1:
            return f"There would be room, but {_down_nodes(block.nodes)}. " if block.cost else ""
        up = [node for node in idle if node.state == "up"]
        free = [moment.free[node.name] for node in up]
        if sum(free) < size:
            return ""
        if len(up) == 1:
            parts = f"all on node {up[0].name}" if job.gpus_per_node else "not side by side"
        else:
            parts = f"as {listed(map(str, free), MOST_FRAGMENTS)} on separate nodes"
        if job.gpus_per_node:
            shape = f"at {min(job.gpus_per_node, size)} on each node"
        else:
            shape = "side by side in one node" if any(n.gpus >= size for n in nodes) else "in whole nodes"
        if len({(node.pool, node.island) for node in up}) > 1:
            shape += ", in one pool and island"
        return (
            f"In step {moment.step}, {sum(free):,} GPUs are free, but {parts}, and it needs {size} {shape}. "
        )

    def _window(self, job: Job, size: int, node: Node) -> MaintenanceSteps | None:
        if node.name not in self._windows:
            return None
        start = self._moment.step
        end = start + self._problem.run_steps(job, size, self._speeds[node.pool])
        return next((window for window in self._windows[node.name] if window.overlaps(start, end)), None)


def misfit(problem: Problem, job: Job, floors: Mapping[str, int]) -> str | None:
    """None if it could. `floors` are the GPUs of each pool that services never give back."""
    nodes = eligible(problem, job)
    if not _fits(nodes, job):
        return f"It can never fit: {_hardware(problem, job)}."
    up = by_pool(node for node in nodes if node.state == "up")
    sizes = {pool: size for pool in up if (size := _fits(up[pool], job))}
    if not sizes:
        return f"It cannot fit while {_down_nodes(nodes)}."
    gpus = {pool: sum(n.gpus for n in problem.nodes if (n.pool, n.state) == (pool, "up")) for pool in sizes}
    left = {pool: gpus[pool] - floors[pool] for pool in sizes}
    possible = [size for pool, size in sizes.items() if size <= left[pool]]
    if not possible:
        services = named("service", (s.name for s in problem.services if s.pool in sizes and s.min_gpus))
        return (
            f"It can never fit: it needs {gpu_count(min(sizes.values()))}, and the minimum of {services} "
            f"leaves {max(left.values())}."
        )
    for team in problem.teams:
        if team.name == job.team and team.most_gpus < min(possible):
            return (
                f"It can never fit: it needs {gpu_count(min(possible))}, and the quota of team {team.name} "
                f"allows {team.most_gpus}{' with borrowing' * bool(team.borrow)}."
            )
    return None


def _down_nodes(nodes: list[Node]) -> str:
    states = {state: [node.name for node in nodes if node.state == state] for state in ("drained", "failed")}
    verbs = {"drained": ("is", "are"), "failed": ("has", "have")}
    return listed(
        f"{named('node', names)} {verbs[state][len(names) > 1]} {state}"
        for state, names in states.items()
        if names
    )


def _fits(nodes: list[Node], job: Job) -> int:
    """The smallest size that does, or 0."""
    return next((size for size in job.sizes() if cheapest_block(nodes, job, size)), 0)


def _hardware(problem: Problem, job: Job) -> str:
    """Apply the job's demands one by one, and name the first that leaves it no block."""
    nodes = [node for node in problem.nodes if job.may_use(node.pool)]
    if not nodes:
        return f"no node is in pool {' or '.join(job.pools)}" if job.pools else "there are no nodes"
    size = job.sizes()[0]
    if not _fits([replace(node, island="") for node in nodes], job):
        return _shape(problem, job, size, nodes)
    if not _fits(nodes, job):
        return f"it needs {gpu_count(size)} in one island of fabric, and no island has such a block"
    if not _fits(nodes := [node for node in nodes if problem.suits(job, node.pool)], job):
        return f"it needs {job.gpu_memory_gb:g} GB of GPU memory, and no pool with room for it has that"
    if not _fits(nodes := [node for node in nodes if not job.nodes or node.name in job.nodes], job):
        return f"it may use only {named('node', job.nodes)}, where it has no block of {gpu_count(size)}"
    if not _fits([node for node in nodes if not lacks(node, job.cpus, 0)], job):
        return f"it needs {job.cpus:g} CPUs on each of its nodes, and too few nodes have that"
    return f"it needs {job.memory_gb:g} GB of memory on each of its nodes, and too few nodes have that"


def _shape(problem: Problem, job: Job, size: int, nodes: list[Node]) -> str:
    largest = max(sum(node.gpus for node in pool) for pool in by_pool(nodes).values())
    if size > largest:
        where = "the cluster" if len(by_pool(problem.nodes)) == 1 else "the largest pool that it may use"
        return f"it needs {gpu_count(size)}, and {where} has {largest:,}"
    if job.gpus_per_node:
        return f"no set of nodes gives {size} GPUs at {job.gpus_per_node} on each"
    return f"no node has {size} GPUs, and no whole nodes add up to {size}"
