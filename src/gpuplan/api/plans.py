"""`gpuplan.plan`, and its `Plan` as tables and as a chart."""

import os
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Literal, get_args

from gpuplan.api.arguments import as_number, as_path, described, require_choice, wrong
from gpuplan.api.problems import Problem
from gpuplan.model import plan as model
from gpuplan.model import problem as problems
from gpuplan.model.errors import InputError
from gpuplan.model.plan import Mode
from gpuplan.model.runs import runs_of
from gpuplan.model.score import score, serving_gpus
from gpuplan.model.wording import counted
from gpuplan.optimizer import planner

if TYPE_CHECKING:
    import pandas as pd

JOB_COLUMNS = {
    "id": "str",
    "state": "str",
    "team": "str",
    "priority": "float64",
    "gpus": "int64",
    "start_step": "Int64",
    "end_step": "Int64",
    "wait_hours": "float64",
    "nodes": "str",
    "reason": "str",
}
SERVICE_COLUMNS = {
    "service": "str",
    "step": "int64",
    "demand": "float64",
    "gpus": "int64",
    "unmet": "float64",
}


class _UnknownJobError(InputError, KeyError):
    """A plan has no job of that id. Release 0.1 raised a KeyError, which programs may catch."""

    __str__ = Exception.__str__


@dataclass(frozen=True, slots=True)
class Chart:
    """A drawing, which a notebook shows inline. It has no script, and needs no other file and no network."""

    svg: str
    """The image, as SVG text."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a file, which must be named .svg."""
        if (file := as_path("path", path)).suffix.lower() != ".svg":
            raise InputError(f"{file}: a chart is saved as SVG. End the name with .svg.")
        try:
            file.write_text(self.svg, encoding="utf-8")
        except OSError as error:
            raise InputError(f"{file}: cannot be written ({error.strerror}). Name another file.") from None

    def _repr_svg_(self) -> str:
        return self.svg

    def _repr_html_(self) -> str:
        """As an image, it shrinks to the cell's width, and its styles cannot reach the notebook's page."""
        source = f"data:image/svg+xml;base64,{b64encode(self.svg.encode()).decode()}"
        return f'<img src="{source}" alt="A chart of the plan" style="max-width: 100%; height: auto">'

    def __repr__(self) -> str:
        return "<Chart: a notebook shows it, and save('plan.svg') writes it>"


@dataclass(frozen=True, slots=True, repr=False)
class Plan(model.Plan):
    """The answer to a problem: when and where each job runs, and what each service holds.

    - `mode` is the planner that made it, and `objective` is its score.
    - `bound` is a score that no legal plan exceeds, and `gap` is how far the plan is below that, as a share.
      Both are None except in full mode.
    - `jobs` has the placed jobs, each with its `id`, `start`, `gpus` and `stop`.
    - `waiting` has the jobs that do not start within the horizon, each with its `id` and `reason`.
    - `waits` has every job that does not start at step 0, each with its `id`, `expected_start` and `reason`.
    - `services` has each service's `name`, and its `gpus` in each step.
    - `warnings` names missed deadlines, and rules that the cluster already broke.
    - `to_dict()` gives what `gpuplan plan --json` prints.
    """

    _made_for: problems.Problem | None = field(default=None, compare=False, kw_only=True)

    @property
    def _problem(self) -> problems.Problem:
        if self._made_for is None:
            raise InputError("Plan: this one knows no problem. Get one from gpuplan.plan(problem).")
        return self._made_for

    def start_of(self, job_id: str) -> int | None:
        """The step in which a job starts, or None if it is left waiting."""
        with suppress(KeyError, TypeError):
            return model.Plan.start_of(self, job_id)
        raise _UnknownJobError(f"job_id: the plan has no job {described(job_id)}. Give an id, as text.")

    def to_frame(self, by: Literal["job", "service"] = "job") -> "pd.DataFrame":
        """A table with a row for each job, in the problem's order.

        - `id`, `team` and `priority` are as in the problem.
        - `state` is running, stopped (it runs now, and the plan stops it), planned, or waiting (it does not
          start within the horizon).
        - `gpus` is how many it gets, and `nodes` has their nodes, with spaces between. A waiting job has the
          GPUs that it asked for.
        - `start_step` and `wait_hours` say when it starts. A waiting job has its expected start, or none if
          it can never start.
        - `end_step` is the step at whose start it gives up its GPUs, which may lie past the horizon.
        - `reason` says why it does not start sooner.

        With `by="service"`, there is a row for each `service` and `step`, with its `demand`, the `gpus` that
        it holds, and the GPUs that are `unmet`.
        """
        require_choice("by", by, "job", "service")
        import pandas as pd

        rows, columns = (self._jobs(), JOB_COLUMNS) if by == "job" else (self._services(), SERVICE_COLUMNS)
        return pd.DataFrame(rows, columns=list(columns)).astype(columns)

    def plot(self) -> Chart:
        """The plan as a chart, with GPUs down the side and time along the top.

        It has a row for each GPU up to 128 GPUs, then for each node up to 64 nodes, and then for each pool.
        """
        from gpuplan.reports.plan_chart import plan_svg

        return Chart(plan_svg(self._problem, self))

    def _jobs(self) -> list[tuple[object, ...]]:
        runs = {run.job.id: run for run in runs_of(self._problem, self.jobs)}
        rows: list[tuple[object, ...]] = []
        for job in self._problem.jobs:
            if run := runs.get(job.id):
                state = "stopped" if run.is_stopped else "running" if job.holding else "planned"
                gpus, end, nodes = len(run.gpus), run.end, " ".join(run.nodes())
            else:
                state, gpus, end, nodes = "waiting", job.gpus, None, ""
            start = run.start if run else self.explanation.starts[job.id]
            wait = None if start is None else start * self._problem.step_hours
            reason = self.explanation.reasons.get(job.id, "")
            rows.append((job.id, state, job.team, job.priority, gpus, start, end, wait, nodes, reason))
        return rows

    def _services(self) -> list[tuple[object, ...]]:
        demand = {service.name: service.demand for service in self._problem.services}
        return [
            (held.name, step, wanted, len(held.gpus[step]), max(wanted - serving, 0))
            for held in self.services
            for step, (wanted, serving) in enumerate(
                zip(demand[held.name], serving_gpus(self._problem, held), strict=True)
            )
        ]

    def __repr__(self) -> str:
        if self._made_for is None:
            return model.Plan.__repr__(self)
        parts = [
            f"{counted(len(self.jobs), 'job')} placed",
            f"{len(self.waiting):,} waiting",
            f"{score(self._problem, self).utilization:.0%} utilization",
            f"objective {self.objective:,.1f}",
            *([] if self.gap is None else [f"gap {self.gap:.1%}"]),
        ]
        warnings = f"; {counted(len(self.warnings), 'warning')}" if self.warnings else ""
        return f"<Plan ({self.mode}): {', '.join(parts)}{warnings}>"


def plan(problem: Problem, mode: Mode = "fast", *, time_limit: float = 30.0) -> Plan:
    """Plan a problem, and check the plan against the rules.

    `fast` searches a fixed number of moves, and always gives the same plan. `full` improves on that for up to
    `time_limit` seconds, and reports a bound on what any plan can score. `fifo` is the baseline.

    The first plan after installing also compiles the planner, which the time limit leaves out.
    """
    if not isinstance(problem, problems.Problem):
        fix = "Make one with Problem.from_dict({...}) or load_problem(path)."
        raise wrong("problem", "a Problem", problem, fix)
    if not isinstance(mode, str):
        require_choice("mode", mode, *get_args(Mode))
    made = planner.plan(problem, mode, time_limit=as_number("time_limit", time_limit))
    return Plan(**{each.name: getattr(made, each.name) for each in fields(made)}, _made_for=problem)
