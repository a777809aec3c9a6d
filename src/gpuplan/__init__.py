"""Plans a shared GPU cluster, so that jobs fill inference's valleys without hurting it."""

from importlib import import_module
from typing import TYPE_CHECKING

from gpuplan import compat

if TYPE_CHECKING:
    from gpuplan.config.problem_file import load_problem
    from gpuplan.model.errors import GpuplanError, InputError
    from gpuplan.model.plan import Plan
    from gpuplan.model.problem import Problem
    from gpuplan.optimizer.planner import plan

__all__ = ["GpuplanError", "InputError", "Plan", "Problem", "load_problem", "plan"]

# Imported on first use, so that the command line starts without NumPy.
_HOMES = {
    "GpuplanError": "model.errors",
    "InputError": "model.errors",
    "Plan": "model.plan",
    "Problem": "model.problem",
    "load_problem": "config.problem_file",
    "plan": "optimizer.planner",
}

compat.install()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpuplan' has no attribute {name!r}")
    return getattr(import_module(f"gpuplan.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
