"""A plan as a grid of cells, for drawing."""

from dataclasses import dataclass

import numpy as np

from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Problem
from gpuplan.domain.runs import runs_of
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
    runs = runs_of(problem, plan.jobs)
    workloads = [*(entry.id for entry in plan.jobs), *(entry.name for entry in plan.services), ""]
    kinds = [*(run.job.kind or "job" for run in runs), *(SERVICE for _ in plan.services), IDLE]
    holder = np.full((len(gpus), problem.horizon_steps), len(workloads) - 1)
    for number, run in enumerate(runs):
        holder[[row[gpu] for gpu in run.gpus if gpu in row], run.start : run.end] = number
    for number, service in enumerate(plan.services, len(plan.jobs)):
        for step, held in enumerate(service.gpus):
            holder[[row[gpu] for gpu in held], step] = number
    return PlanGrid(gpus, workloads, holder, np.array([KINDS.index(kind) for kind in kinds])[holder])
