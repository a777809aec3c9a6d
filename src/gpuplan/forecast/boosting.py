"""LightGBM, with an error that says what to install, and the settings that make a fit repeatable."""

from gpuplan.model.errors import GpuplanError

try:
    import lightgbm
except OSError as error:
    raise GpuplanError(
        f"LightGBM cannot start ({error}). It needs the system's OpenMP library: install libgomp1 on Debian "
        "or Ubuntu, libgomp on Fedora or RHEL, or run `brew install libomp` on macOS."
    ) from None

REPEATABLE = {"seed": 0, "num_threads": 1, "deterministic": True, "force_col_wise": True, "verbosity": -1}

__all__ = ["REPEATABLE", "lightgbm"]
