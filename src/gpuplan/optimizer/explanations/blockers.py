"""What stands between a job and its GPUs: in one step of a plan, or even on an empty cluster."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby

from gpuplan.model.cluster import Maintenance, Node, by_pool
from gpuplan.model.eligibility import OBSTACLES, Eligibility, Occupancy
from gpuplan.model.placement import cheapest_block
from gpuplan.model.plan import Plan
from gpuplan.model.problem import Job, Problem, shape_of
from gpuplan.model.runs import PlannedRun
from gpuplan.model.wording import NEVER, gpu_count, listed, named

MOST_FRAGMENTS = 6


class StepOccupancy(Occupancy):
    """Who holds which GPUs in one step of a plan."""

    def __init__(self, problem: Problem, plan: Plan, runs: Iterable[PlannedRun], step: int) -> None:
        super().__init__()
        self.step = step
        self.on_node: dict[str, list[PlannedRun]] = defaultdict(list)
        self.of_team: dict[str, list[PlannedRun]] = defaultdict(list)
        self._run: dict[str, PlannedRun] = {}
        self._service = {gpu: held.name for held in plan.services for gpu in held.gpus[step]}
        for run in runs:
            if run.start <= step < run.end:
                self.add(run.job, run.nodes(), len(run.gpus))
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
    """What keeps each job from starting in one step, in words."""

    def __init__(self, problem: Problem, occupancy: StepOccupancy) -> None:
        self._problem, self._occupancy = problem, occupancy
        self._rules = problem.eligibility()
        self._speeds = {node.pool: problem.pool(node.pool).speed for node in problem.nodes}
        self._closing = {node for window in problem.maintenance for node in window.nodes}
        self._told: dict[object, str] = {}

    def of(self, job: Job, nodes: list[Node], run: PlannedRun | None) -> str:
        """Empty if nothing does. `nodes` are those that it may use, and `run` its place in the plan."""
        if run:
            size, names = len(run.gpus), set(run.nodes())
            own = [node for node in nodes if node.name in names]
            return self._quota(job, size) or self._on_block(job, size, nodes, own, list(run.gpus))
        key = shape_of(job), job.team, (job.hours, job.speedup) if self._closing else None
        if key not in self._told:
            self._told[key] = self._on_nearest_block(job, nodes)
        return self._told[key]

    def _on_nearest_block(self, job: Job, nodes: list[Node]) -> str:
        def distance(node: Node, gpus: int) -> float:
            is_barred = self._window(job, size, node) or self._occupancy.shortage(job, node)
            return self._occupancy.missing_gpus(node, job, gpus) + 0.5 * bool(is_barred)

        up = [node for node in nodes if node.state == "up"]
        for size in job.sizes():
            if block := cheapest_block(up, size, job.gpus_per_node, distance):
                # Of whole nodes, the one that is furthest from ready is named first.
                chosen = block.nodes if job.gpus_per_node else block.nodes[::-1]
                short = [node for node in chosen if self._is_short(node, job, size)]
                gpus = [gpu for node in short for gpu in node.gpu_names()]
                return self._quota(job, size) or self._on_block(job, size, nodes, chosen, gpus)
        return ""

    def _quota(self, job: Job, size: int) -> str:
        """Its team has too little of its quota left.

        For example: It needs 4 GPUs, and team red has 4 of its quota of 6 in job train.
        """
        if self._rules.within_cap(job, size, self._occupancy):
            return ""
        held, most = self._occupancy.team_gpus[job.team], self._rules.team_cap(job)
        runs = self._occupancy.of_team[job.team]
        jobs = named("job", (run.job.id for run in sorted(runs, key=lambda run: run.end)))
        return f"It needs {gpu_count(size)}, and team {job.team} has {held} of its quota of {most} in {jobs}."

    def _on_block(self, job: Job, size: int, nodes: list[Node], block: list[Node], gpus: list[str]) -> str:
        return (
            self._maintenance(job, size, block)
            or self._crowding(job, size, block)
            or self._other_work(job, size, nodes, gpus)
        )

    def _maintenance(self, job: Job, size: int, block: list[Node]) -> str:
        """It would still be running when one of its nodes closes.

        For example: It would overlap maintenance window firmware on node n, from step 1 to step 2.
        """
        for node in block:
            if window := self._window(job, size, node):
                return (
                    f"It would overlap maintenance window {window.name} on node {node.name}, "
                    f"from step {window.start} to step {window.end}."
                )
        return ""

    def _crowding(self, job: Job, size: int, block: list[Node]) -> str:
        """Other jobs hold the CPUs or the memory that it needs.

        For example: Node n has the GPUs, but not 16 CPUs beside job train.
        """
        is_short = any(self._is_short(node, job, size) for node in block)
        for node in () if is_short else block:
            if field := self._occupancy.shortage(job, node):
                users = (s.job.id for s in self._occupancy.on_node[node.name] if getattr(s.job, field))
                need = f"{job.cpus:g} CPUs" if field == "cpus" else f"{job.memory_gb:g} GB of memory"
                return f"Node {node.name} has the GPUs, but not {need} beside {named('job', users)}."
        return ""

    def _other_work(self, job: Job, size: int, nodes: list[Node], gpus: list[str]) -> str:
        """Other jobs or services have its GPUs, or are to have them first.

        For example: The GPUs that it needs are held by job train and service chat.
        """
        holders = self._occupancy.holders(gpus)
        return holders and f"{self._elsewhere(job, size, nodes)}The GPUs that it needs are {holders}."

    def _is_short(self, node: Node, job: Job, size: int) -> bool:
        return bool(self._occupancy.missing_gpus(node, job, min(job.gpus_per_node or size, size, node.gpus)))

    def _elsewhere(self, job: Job, size: int, nodes: list[Node]) -> str:
        """Enough GPUs are free, but they lie apart, or are on a node that is down.

        For example: There would be room, but node m is drained.
        """
        occupancy = self._occupancy
        idle = [node for node in nodes if occupancy.free[node.name]]
        if sum(occupancy.free[node.name] for node in idle) < size:
            return ""

        def cost(node: Node, gpus: int) -> float:
            return occupancy.missing_gpus(node, job, gpus) + 0.5 * (node.state != "up")

        block = cheapest_block(idle, size, job.gpus_per_node, cost)
        if block and block.cost < 1:
            return f"There would be room, but {_down_nodes(block.nodes)}. " if block.cost else ""
        up = [node for node in idle if node.state == "up"]
        free = [occupancy.free[node.name] for node in up]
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
            f"In step {occupancy.step}, {sum(free):,} GPUs are free, but {parts}, "
            f"and it needs {size} {shape}. "
        )

    def _window(self, job: Job, size: int, node: Node) -> Maintenance | None:
        if node.name not in self._closing:
            return None
        start = self._occupancy.step
        end = start + self._problem.run_steps(job, size, self._speeds[node.pool])
        return next((window for window in self._rules.windows(start, end) if node.name in window.nodes), None)


def misfit(problem: Problem, job: Job, floors: Mapping[str, int]) -> str | None:
    """Why the job could not start even if no other ran, or None if it could.

    `floors` are the GPUs of each pool that services never give back.
    """
    rules = problem.eligibility()
    nodes = rules.suitable_nodes(job)
    if not _fits(nodes, job):
        return f"{NEVER} fit: {_hardware(problem, rules, job)}."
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
            f"{NEVER} fit: it needs {gpu_count(min(sizes.values()))}, and the minimum of {services} "
            f"leaves {max(left.values())}."
        )
    if not rules.within_cap(job, min(possible)):
        return (
            f"{NEVER} fit: it needs {gpu_count(min(possible))}, and the quota of team {job.team} "
            f"allows {rules.team_cap(job)}{' with borrowing' * bool(rules.teams[job.team].borrow)}."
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
    return next((size for size in job.sizes() if cheapest_block(nodes, size, job.gpus_per_node)), 0)


def _hardware(problem: Problem, rules: Eligibility, job: Job) -> str:
    """Apply the job's demands one by one, and name the first that leaves it no block."""
    nodes = [node for node in problem.nodes if job.may_use(node.pool)]
    if not nodes:
        return f"no node is in pool {' or '.join(job.pools)}" if job.pools else "there are no nodes"
    size = job.sizes()[0]
    if not _fits([replace(node, island="") for node in nodes], job):
        return _shape(problem, job, size, nodes)
    if not _fits(nodes, job):
        return f"it needs {gpu_count(size)} in one island of fabric, and no island has such a block"
    for obstacle in OBSTACLES:
        if not _fits(nodes := [node for node in nodes if rules.obstacle(job, node) != obstacle], job):
            break
    too_few = "on each of its nodes, and too few nodes have that"
    return {
        "gpu_memory_gb": (
            f"it needs {job.gpu_memory_gb:g} GB of GPU memory, and no pool with room for it has that"
        ),
        "nodes": f"it may use only {named('node', job.nodes)}, where it has no block of {gpu_count(size)}",
        "cpus": f"it needs {job.cpus:g} CPUs {too_few}",
        "memory_gb": f"it needs {job.memory_gb:g} GB of memory {too_few}",
    }[obstacle]


def _shape(problem: Problem, job: Job, size: int, nodes: list[Node]) -> str:
    largest = max(sum(node.gpus for node in pool) for pool in by_pool(nodes).values())
    if size > largest:
        where = "the cluster" if len(by_pool(problem.nodes)) == 1 else "the largest pool that it may use"
        return f"it needs {gpu_count(size)}, and {where} has {largest:,}"
    if job.gpus_per_node:
        return f"no set of nodes gives {size} GPUs at {job.gpus_per_node} on each"
    return f"no node has {size} GPUs, and no whole nodes add up to {size}"
