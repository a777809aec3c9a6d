import runpy
import sys

import pytest

from gpuplan.forecast import boosting
from gpuplan.model.errors import GpuplanError


def test_a_missing_openmp_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "lightgbm.py").write_text("import ctypes; ctypes.CDLL('libgomp-that-is-absent.so.1')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm")
    with pytest.raises(GpuplanError, match="install libgomp1"):
        runpy.run_path(boosting.__file__)
