"""`gpuplan.Problem`, and the ways to get one: from a dict, from a file, or from a live cluster."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from gpuplan.api.arguments import as_document, as_path
from gpuplan.config import problem_file
from gpuplan.model import problem as model
from gpuplan.model.errors import InputError
from gpuplan.model.wording import counted


@dataclass(frozen=True, slots=True, repr=False)
class Problem(model.Problem):
    """A cluster, its services and its jobs, over a horizon of steps, with nothing uncertain.

    It cannot be changed: edit what `to_dict` gives, and pass that to `from_dict`.
    """

    notes: tuple[str, ...] = field(default=(), compare=False, kw_only=True)
    """What an exported problem leaves out."""

    def __post_init__(self) -> None:
        if not (isinstance(self.nodes, Sequence) and all(hasattr(node, "gpus") for node in self.nodes)):
            raise InputError("Problem: make one with Problem.from_dict({...}) or load_problem(path).")

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        """Make a problem from what a problem file would hold, with the same checks and limits.

        A list may also be a tuple, a NumPy array or a Series. A wrong field raises `InputError`.
        """
        return cls._of(problem_file.from_document(as_document("problem", content), "problem"))

    def to_dict(self) -> dict[str, Any]:
        """What its problem file would hold, with every default written out. It is a copy, free to edit."""
        return problem_file.to_document(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a problem file without the defaults: JSON if it is named `.json`, and otherwise YAML."""
        problem_file.save_problem(self, as_path("path", path), self.notes)

    @classmethod
    def _of(cls, problem: model.Problem, notes: tuple[str, ...] = ()) -> Self:
        return cls(**{each.name: getattr(problem, each.name) for each in fields(model.Problem)}, notes=notes)

    def __repr__(self) -> str:
        notes = f"; {counted(len(self.notes), 'note')}" if self.notes else ""
        return f"<Problem: {model.describe(self)}{notes}>"


def load_problem(path: str | os.PathLike[str]) -> Problem:
    """Read a problem from a JSON or YAML file. A wrong field raises InputError."""
    return Problem._of(problem_file.load_problem(as_path("path", path)))


def export_problem(config: str | os.PathLike[str]) -> Problem:
    """The cluster of a configuration file as it stands now, as `gpuplan export` writes it.

    It needs the same access as `gpuplan replan`, and works whether or not the planner runs. It brings the
    history up to date, and changes nothing on the cluster. With no manager configured, it exports the
    simulated cluster.

    - Step 0 is the current step. The first of the problem's `notes` gives its start.
    - The nodes are those that are up or drained. GPU indices are made up, since managers report only counts.
    - A job's `hours` are the median of its forecast, or of what is left of it. A waiting job asks for the
      smallest of its sizes that its model fits on. One that is being stopped holds its GPUs for one step.
    - A service's `demand` is the floor that gpuplan keeps for it, which is usually above its median forecast.
      Its `priority` times `penalty` is what an unmet GPU-hour now costs. A service that stays in shadow mode
      while others are applied has a `swap_cap` of 0.
    - Teams have their quotas, shares and past use. Operators' priorities, drains and demand events are
      included, and a drain becomes a maintenance window.

    The `notes` name what was left out or changed, such as held jobs, the later tasks of a long array, and the
    manager's own limits. These are always lost:

    - The spread of every forecast, and the jobs that have yet to arrive.
    - How long each job has waited, its time limit, and the nodes that are being emptied for an overdue job.
    - Swaps already spent in this step, replicas that are warming up, and the order in which replicas must go.
    - The risk of losing a spot node, and Kubernetes' pod priorities.
    """
    from gpuplan.config.settings import Settings

    settings = Settings.load(as_path("config", config))

    from gpuplan.controller.export import export_cluster

    return Problem._of(*export_cluster(settings))
