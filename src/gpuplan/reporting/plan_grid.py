"""A plan as a grid of cells, for drawing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuplan.domain.cluster import Node
from gpuplan.domain.plan import Plan, ServiceHolding
from gpuplan.domain.problem import Problem, Window
from gpuplan.domain.runs import runs_of
from gpuplan.domain.units import Ints

IDLE, SERVICE = "idle", "service"
JOB_KINDS = ("training", "batch_inference", "quantization", "job")
CLOSED = ("drained", "maintenance", "failed")
KINDS = (*JOB_KINDS, SERVICE, IDLE, *CLOSED)
NAMES = {
    "training": "training",
    "batch_inference": "batch inference",
    "quantization": "quantization",
    "job": "job of unknown kind",
    SERVICE: "real-time inference",
    IDLE: "idle",
    **{kind: kind for kind in CLOSED},
}


@dataclass(frozen=True, slots=True)
class PlanGrid:
    """`holder[gpu, step]` indexes `workloads`, whose last entry is nobody. `kind` likewise indexes KINDS.

    A cell that nobody holds is idle if work could be put there, and otherwise says what closes it.
    """

    gpus: list[str]
    workloads: list[str]
    holder: Ints
    kind: Ints


class Stay(NamedTuple):
    """A job on its GPUs, from step `start` up to `end`."""

    id: str
    kind: str | None
    gpus: Sequence[str]
    start: int
    end: int


def grid_of(problem: Problem, plan: Plan) -> PlanGrid:
    stays = [Stay(r.job.id, r.job.kind, r.gpus, r.start, r.end) for r in runs_of(problem, plan.jobs)]
    return fill_grid(problem.nodes, problem.horizon_steps, stays, plan.services, problem.maintenance)


def fill_grid(
    nodes: Sequence[Node],
    steps: int,
    stays: Sequence[Stay],
    services: Sequence[ServiceHolding],
    maintenance: Iterable[Window],
) -> PlanGrid:
    gpus = [gpu for node in nodes for gpu in node.gpu_names()]
    row = {gpu: number for number, gpu in enumerate(gpus)}
    workloads = [*(stay.id for stay in stays), *(service.name for service in services), ""]
    kinds = [*(stay.kind or "job" for stay in stays), *(SERVICE for _ in services), IDLE]
    nobody = len(workloads) - 1
    holder = np.full((len(gpus), steps), nobody)
    for number, stay in enumerate(stays):
        holder[[row[gpu] for gpu in stay.gpus if gpu in row], stay.start : stay.end] = number
    for number, service in enumerate(services, len(stays)):
        for step, held in enumerate(service.gpus[:steps]):
            holder[[row[gpu] for gpu in held], step] = number
    used = np.array([KINDS.index(kind) for kind in kinds])[holder]
    kind = np.where(holder == nobody, _when_empty(nodes, steps, maintenance), used)
    return PlanGrid(gpus, workloads, holder, kind)


def _when_empty(nodes: Sequence[Node], steps: int, maintenance: Iterable[Window]) -> Ints:
    states = [KINDS.index(IDLE if node.state == "up" else node.state) for node in nodes]
    kind = np.repeat(np.array(states, dtype=np.int64)[:, None], steps, axis=1)
    for window in maintenance:
        named = set(window.nodes)
        rows = [row for row, node in enumerate(nodes) if node.name in named and node.state != "failed"]
        kind[rows, max(0, window.start_step) : max(0, window.end_step)] = KINDS.index("maintenance")
    return np.repeat(kind, [node.gpus for node in nodes], axis=0)
