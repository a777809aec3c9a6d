"""Solving the count model with HiGHS. This runs as a process of its own, which `solver_process` starts."""

import math
import pickle
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import highspy
import numpy as np
import pulp

from gpuplan.optimizer.milp.formulation import build
from gpuplan.optimizer.milp.solver_process import SolverInput, SolverResult

RELATIVE_GAP = 1e-4
# Presolve does not look at the clock, and takes seconds on a larger model.
MOST_COLUMNS_TO_PRESOLVE = 5_000
USABLE = (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kTimeLimit)


def solve(given: SolverInput, answer_file: Path) -> None:
    model = build(given.relaxation, given.first)
    presolve = "on" if len(model.starts) <= MOST_COLUMNS_TO_PRESOLVE else "off"
    solver = pulp.HiGHS(msg=False, threads=1, gapRel=RELATIVE_GAP, presolve=presolve)
    # PuLP's own solve ignores a warm start and misreports a time-out, so it only loads the model.
    solver.createAndConfigureSolver(model.lp)
    solver.buildSolverModel(model.lp)
    highs: Any = model.lp.solverModel
    start = highspy.HighsSolution()
    start.col_value = [model.values[v.name] for v in sorted(model.lp.variables(), key=lambda v: v.index)]
    highs.setSolution(start)
    highs.setOptionValue("time_limit", max(0.01, given.finish_by - time.time()))
    columns = [variable.index for variable in model.starts]

    def save(values: Sequence[float], bound: float = math.inf) -> None:
        is_taken = np.array(values) > 0.5
        stops = {
            one.job.id: step
            for one in given.relaxation.stoppables
            for step, stop in zip(one.steps.tolist(), model.stops[one.job.id], strict=True)
            if is_taken[stop.index]
        }
        draft = answer_file.with_suffix(".draft")
        draft.write_bytes(pickle.dumps(SolverResult(np.flatnonzero(is_taken[columns]), stops, bound)))
        draft.replace(answer_file)

    # HiGHS can overrun its limit and be killed, so each better solution is saved as it is found.
    highs.cbMipImprovingSolution.subscribe(lambda event: save(event.data_out.mip_solution))
    highs.run()

    status, info = highs.getModelStatus(), highs.getInfo()
    if status not in USABLE or info.primal_solution_status != highspy.kSolutionStatusFeasible:
        sys.exit(f"HiGHS ended with no solution: {highs.modelStatusToString(status)}")
    bound = given.relaxation.constant - info.mip_dual_bound
    save(highs.getSolution().col_value, bound if math.isfinite(bound) else math.inf)


if __name__ == "__main__":
    solve(pickle.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2]))
