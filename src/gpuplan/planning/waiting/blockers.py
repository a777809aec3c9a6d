"""What stands between a job and its GPUs in one step."""

from collections import defaultdict

from gpuplan.domain.cluster import Node
from gpuplan.domain.problem import Job, Problem, Window
from gpuplan.domain.runs import Run
from gpuplan.planning.waiting.fit import cheapest_block, shape_of
from gpuplan.planning.waiting.misfits import down_nodes
from gpuplan.planning.waiting.moment import Moment
from gpuplan.planning.waiting.wording import gpu_count, listed, named

MOST_FRAGMENTS = 6


class Blockers:
    def __init__(self, problem: Problem, moment: Moment) -> None:
        self._problem, self._moment = problem, moment
        self._most_gpus = {team.name: team.most_gpus for team in problem.teams}
        self._speeds = {node.pool: problem.pool(node.pool).speed for node in problem.nodes}
        self._windows = defaultdict(list)
        for window in problem.maintenance:
            for node in window.nodes:
                self._windows[node].append(window)
        self._told: dict[object, str] = {}

    def of(self, job: Job, nodes: list[Node], run: Run | None) -> str:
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
            return f"There would be room, but {down_nodes(block.nodes)}. " if block.cost else ""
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

    def _window(self, job: Job, size: int, node: Node) -> Window | None:
        if node.name not in self._windows:
            return None
        start = self._moment.step
        end = start + self._problem.run_steps(job, size, self._speeds[node.pool])
        return next((window for window in self._windows[node.name] if window.overlaps(start, end)), None)
