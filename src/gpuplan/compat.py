"""The old module paths that released programs and stored models still import. New code never uses them.

Each model that release 0.1 registered holds a copy of a script, which imports six internal modules of that
release. One of them, `gpuplan.config.services`, is still where it was. Models that are registered now import
only `gpuplan.pyfunc`. The manual of 0.1 also gave `python -m gpuplan.runtime.loop` as the way to run the
event loop.

Nothing may be removed from here. If one of these names moves, point its line at the new place.
"""

import sys
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec

# The source of each old module.
OLD_MODULES = {
    "gpuplan.forecasting": "from gpuplan.forecast import run_time",
    "gpuplan.forecasting.demand": "from gpuplan.forecast.demand import DemandModel, forecast",
    "gpuplan.forecasting.demand.backtesting": (
        "from gpuplan.forecast.demand.backtesting import QUANTILE_COLUMNS"
    ),
    "gpuplan.history": "",
    "gpuplan.history.demand": "from gpuplan.ingest.demand import DEMAND_COLUMNS",
    "gpuplan.history.jobs": (
        "from gpuplan.ingest.jobs import JOB_COLUMNS, TIME_COLUMNS, to_instants, to_times\n"
        "from gpuplan.ingest.jobs import job_specs as submissions"
    ),
    "gpuplan.history.tables": "",
    "gpuplan.history.tables.job_table": "from gpuplan.ingest.readers.jobs import JOB_DEFAULTS",
    "gpuplan.runtime": "",
    "gpuplan.runtime.loop": "from gpuplan.controller.loop import main\nif __name__ == '__main__': main()",
}


class _OldModules(MetaPathFinder, InspectLoader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname not in OLD_MODULES:
            return None
        return ModuleSpec(fullname, self, is_package=self.is_package(fullname))

    def is_package(self, fullname: str) -> bool:
        return any(name.startswith(f"{fullname}.") for name in OLD_MODULES)

    def get_source(self, fullname: str) -> str:
        return OLD_MODULES[fullname]


def install() -> None:
    """Make the old modules importable. They come first, or an upgrade's leftover folders would hide them."""
    sys.meta_path.insert(0, _OldModules())
