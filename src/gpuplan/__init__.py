"""Plans a shared GPU cluster, so that jobs fill inference's valleys without hurting it.

    problem = gpuplan.Problem.from_dict({...})
    plan = gpuplan.plan(problem); plan.to_frame(); plan.plot()
    result = gpuplan.replay(gpuplan.load_case(folder), policies=["fast", "first-fit"]); result.to_frame()

The names in `__all__` are permanent. Every submodule is internal. A script needs no `__main__` guard. The
package is typed, and mypy needs `pandas-stubs` to check what you do with its tables.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from gpuplan import compat

if TYPE_CHECKING:
    from gpuplan.api.cases import Case, load_case
    from gpuplan.api.estimates import Estimate, estimate
    from gpuplan.api.plans import Chart, Plan, plan
    from gpuplan.api.policies import Policy, QueuedJob
    from gpuplan.api.problems import Problem, export_problem, load_problem
    from gpuplan.api.replays import ReplayResult, replay
    from gpuplan.model.errors import GpuplanError, InputError

__all__ = [
    "Case",
    "Chart",
    "Estimate",
    "GpuplanError",
    "InputError",
    "Plan",
    "Policy",
    "Problem",
    "QueuedJob",
    "ReplayResult",
    "estimate",
    "export_problem",
    "load_case",
    "load_problem",
    "plan",
    "replay",
]

# Imported on first use, so that the command line starts without NumPy.
_HOMES = {
    "Case": "api.cases",
    "Chart": "api.plans",
    "Estimate": "api.estimates",
    "GpuplanError": "model.errors",
    "InputError": "model.errors",
    "Plan": "api.plans",
    "Policy": "api.policies",
    "Problem": "api.problems",
    "QueuedJob": "api.policies",
    "ReplayResult": "api.replays",
    "estimate": "api.estimates",
    "export_problem": "api.problems",
    "load_case": "api.cases",
    "load_problem": "api.problems",
    "plan": "api.plans",
    "replay": "api.replays",
}


class _Package(ModuleType):
    """This module's behaviour. Type checkers do not see it, so they still report a misspelt name."""

    def __getattr__(self, name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'gpuplan' has no attribute {name!r}", name=name, obj=self)
        return getattr(import_module(f"gpuplan.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: object) -> None:
        """Importing a folder that an upgrade left behind, such as 0.1's `replay/`, must hide no function."""
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = _Package
compat.install()
