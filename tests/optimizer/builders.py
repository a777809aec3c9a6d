"""Small problems, by hand and at random."""

import importlib.util
import json
import random
from dataclasses import asdict, replace
from pathlib import Path

from gpuplan.model.cluster import Node, Pool, Team
from gpuplan.model.problem import Job, MaintenanceSteps, Problem, Service

SCENARIOS = Path(__file__).parents[2] / "configs" / "scenarios"


def gpus(*indexes, node="n"):
    return tuple(f"{node}/{index}" for index in indexes)


def job(name, gpus, hours, **fields):
    return Job(name, gpus, hours, **fields)


def service(demand, name="chat", size=8, **fields):
    """It starts on the last GPUs of node `n`, holding its first step's demand."""
    defaults = {
        "min_gpus": 0,
        "max_gpus": size,
        "swap_cap": size,
        "holding": gpus(*range(size - int(demand[0]), size)),
    }
    return Service(name, tuple(demand), **(defaults | fields))


def cluster(nodes, *workloads, **fields):
    """Steps last an hour, and work is worth half for each hour that it is put off."""
    services = tuple(w for w in workloads if isinstance(w, Service))
    jobs = tuple(w for w in workloads if isinstance(w, Job))
    horizon = len(services[0].demand) if services else 4
    defaults = {"step_minutes": 60, "half_life_hours": 1, "horizon_steps": horizon}
    return Problem(tuple(nodes), services, jobs, **(defaults | fields))


def one_node(*workloads, size=8, **fields):
    return cluster([Node("n", size)], *workloads, **fields)


def random_problem(seed, most_nodes=4, most_gpus=8, most_jobs=10, most_steps=14):
    """What a problem file can say, from a legal state."""
    rng = random.Random(seed)
    nodes = [Node(f"n{i}", rng.randint(1, most_gpus)) for i in range(rng.randint(1, most_nodes))]
    horizon = rng.randint(1, most_steps)
    free = [gpu for node in nodes for gpu in node.gpu_names()]
    if rng.random() < 0.5:
        rng.shuffle(free)

    def take(most):
        return tuple(free.pop() for _ in range(rng.randint(0, min(most, len(free)))))

    services = []
    for index in range(rng.randint(0, min(3, most_nodes))):
        holding = take(most_gpus // 2)
        high = len(holding) + rng.randint(0, most_gpus)
        demand = tuple(rng.randint(0, high + 1) for _ in range(horizon))
        low, cap, priority = rng.randint(0, len(holding)), rng.randint(0, 4), rng.choice([0.1, 1, 5])
        services.append(Service(f"s{index}", demand, low, high, cap, priority, holding))
    jobs = []
    for index in range(rng.randint(0, most_jobs)):
        size = rng.choice([1, 1, 2, 2, 3, 4, most_gpus, sum(node.gpus for node in nodes[:2])])
        made = Job(f"j{index}", size, rng.randint(1, 2 * most_steps) / 4, priority=rng.randint(1, 5))
        if rng.random() < 0.2 and (holding := take(3)):
            jobs.append(replace(made, gpus=len(holding), holding=holding))
        else:
            release = rng.choice([0, rng.randint(0, horizon)])
            jobs.append(replace(made, max_gpus=size * rng.choice([1, 1, 2, 4]), release_step=release))
    return Problem(tuple(nodes), tuple(services), tuple(jobs), 30, horizon, 4, rng.choice([0.5, 8]))


def random_pooled_problem(seed, **limits):
    """Pools, shapes and replicas, from a state that may break the rules."""
    problem, rng = random_problem(seed, **limits), random.Random(-seed)
    nodes = tuple(replace(node, pool=rng.choice("aab")) for node in problem.nodes)
    names = [gpu for node in nodes for gpu in node.gpu_names()]
    services = tuple(
        replace(
            s,
            pool=rng.choice("aab"),
            demand=tuple(wanted * rng.random() for wanted in s.demand),
            replica_gpus=rng.choice([1, 1, 2, 3]),
            swaps_spent=rng.randint(0, 2),
            holding=s.holding + tuple(rng.sample([*names, "gone/0"], rng.choice([0, 0, 2]))),
            min_gpus=rng.choice([s.min_gpus, s.max_gpus]),
        )
        for s in problem.services
    )
    jobs = tuple(
        replace(
            j,
            pools=rng.choice([(), (), ("a",), ("b", "a")]),
            gpus_per_node=rng.choice([None, None, 1, 2, j.gpus]),
        )
        for j in problem.jobs
    )
    return replace(problem, nodes=nodes, services=services, jobs=jobs)


def random_ruled_problem(seed, **limits):
    """Every optional rule, from a state that may break them. Half of these are pooled problems."""
    rng = random.Random(f"rules {seed}")
    problem = rng.choice([random_problem, random_pooled_problem])(seed, **limits)
    horizon, names = problem.horizon_steps, [node.name for node in problem.nodes]

    def sometimes(value, otherwise=None, chance=0.3):
        return value if rng.random() < chance else otherwise

    nodes = tuple(
        replace(
            node,
            island=sometimes("far", ""),
            cpus=sometimes(4, chance=0.6),
            memory_gb=sometimes(16),
            state=sometimes(rng.choice(["drained", "failed"]), "up", 0.15),
        )
        for node in problem.nodes
    )
    jobs = tuple(
        replace(
            j,
            team=rng.choice(["", "red", "red", "blue"]),
            nodes=sometimes(tuple(rng.sample(names, rng.randint(1, len(names)))), (), 0.15),
            gpu_memory_gb=sometimes(40, 0, 0.15),
            cpus=rng.choice([0, 0, 2, 3]),
            memory_gb=rng.choice([0, 0, 8, 12]),
            deadline_step=sometimes(rng.randint(0, 2 * horizon)),
            after=sometimes((rng.choice(problem.jobs).id,), (), 0.25),
            checkpointable=rng.random() < 0.6,
            lost_hours=rng.choice([0, 0.5]),
        )
        for j in problem.jobs
    )
    pools = tuple(
        Pool(name, rng.choice([0.5, 1, 2]), sometimes(24), rng.choice([0, 1, 3]))
        for name in dict.fromkeys(node.pool for node in nodes)
    )
    teams = tuple(
        Team(
            name,
            sometimes(rng.randint(0, nodes[0].gpus), chance=0.7),
            rng.randint(0, 2),
            1,
            rng.randint(0, 3),
        )
        for name in ("red", "blue")
    )
    starts = [rng.randint(0, horizon + 1) for _ in range(rng.choice([0, 0, 1, 2]))]
    windows = tuple(
        MaintenanceSteps(f"w{index}", start, start + rng.randint(1, 3), (rng.choice(names),))
        for index, start in enumerate(starts)
    )
    return replace(problem, nodes=nodes, jobs=jobs, pools=pools, teams=teams, maintenance=windows)


def load_referee(reference_data):
    spec = importlib.util.spec_from_file_location("grid", reference_data / "referee" / "grid.py")
    referee = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(referee)
    return referee


def as_document(problem):
    return json.loads(json.dumps(asdict(problem)))
