"""LightGBM, with an error that says what to install, repeatable settings, and a checked way to load."""

from hashlib import sha256
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Floats

try:
    import lightgbm
except OSError as error:
    raise GpuplanError(
        f"LightGBM cannot start ({error}). It needs the system's OpenMP library: install libgomp1 on Debian "
        "or Ubuntu, libgomp on Fedora or RHEL, or run `brew install libomp` on macOS."
    ) from None

REPEATABLE = {"seed": 0, "num_threads": 1, "deterministic": True, "force_col_wise": True, "verbosity": -1}

__all__ = ["REPEATABLE", "lightgbm", "raw_scores", "read_booster"]


def raw_scores(booster: lightgbm.Booster, rows: NDArray[np.floating]) -> Floats:
    return np.asarray(booster.predict(rows, raw_score=True, num_threads=1))


def read_booster(path: Path, digest: str) -> lightgbm.Booster:
    text = path.read_bytes()
    # LightGBM can abort the whole process on a damaged file, so it must never see one.
    if sha256(text).hexdigest() != digest:
        raise ValueError(f"{path.name} has changed since it was saved")
    return lightgbm.Booster(model_str=text.decode())
