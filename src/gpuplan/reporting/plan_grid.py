"""A plan as a grid of cells, for drawing."""

from dataclasses import dataclass

import numpy as np

from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Problem
from gpuplan.domain.units import Ints

IDLE, SERVICE = "idle", "service"
KINDS = ("training", "batch_inference", "quantization", "job", SERVICE, IDLE)
NAMES = {
    "training": "training",
    "batch_inference": "batch inference",
    "quantization": "quantization",
    "job": "job of unknown kind",
    SERVICE: "real-time inference",
    IDLE: "idle",
}


@dataclass(frozen=True, slots=True)
class PlanGrid:
    """`holder[gpu, step]` indexes `workloads`, whose last entry is nobody. `kind` likewise indexes KINDS."""

    gpus: list[str]
    workloads: list[str]
    holder: Ints
    kind: Ints


def grid_of(problem: Problem, plan: Plan) -> PlanGrid:
    gpus = [gpu for node in problem.nodes for gpu in node.gpu_names()]
    row = {gpu: number for number, gpu in enumerate(gpus)}
    jobs = {job.id: job for job in problem.jobs}
    workloads = [*(entry.id for entry in plan.jobs), *(entry.name for entry in plan.services), ""]
    kinds = [*(jobs[entry.id].kind or "job" for entry in plan.jobs), *(SERVICE for _ in plan.services), IDLE]
    holder = np.full((len(gpus), problem.horizon_steps), len(workloads) - 1)
    for number, entry in enumerate(plan.jobs):
        end = entry.start + problem.run_steps(jobs[entry.id], len(entry.gpus))
        holder[[row[gpu] for gpu in entry.gpus if gpu in row], entry.start : end] = number
    for number, service in enumerate(plan.services, len(plan.jobs)):
        for step, held in enumerate(service.gpus):
            holder[[row[gpu] for gpu in held], step] = number
    return PlanGrid(gpus, workloads, holder, np.array([KINDS.index(kind) for kind in kinds])[holder])
