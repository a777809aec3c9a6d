"""The two ways to run the kernels, and when each is used."""

import shutil
from pathlib import Path

import pytest

import gpuplan
from gpuplan.optimizer.heuristic import kernels
from gpuplan.optimizer.heuristic.kernels.jit import interpreted
from tests.optimizer.builders import SCENARIOS, random_ruled_problem
from tests.optimizer.test_planner import python

OUTER = (
    "from toy.jit import entry_point\nfrom toy.inner import inner\n@entry_point\ndef outer(): return inner()"
)
CALL_OUTER = "from toy.outer import outer; print(outer())"


@pytest.fixture
def toy(tmp_path):
    """A package with a kernel that calls one in another file."""
    package = tmp_path / "toy"
    package.mkdir()
    shutil.copy(Path(kernels.__file__).with_name("jit.py"), package)
    (package / "outer.py").write_text(OUTER)
    (package / "inner.py").write_text("from toy.jit import kernel\n@kernel\ndef inner(): return 1")
    return package


def test_interpreted_kernels_give_the_same_plans_as_compiled_ones():
    problems = [gpuplan.load_problem(SCENARIOS / "large-mixed.json"), *map(random_ruled_problem, range(30))]
    with interpreted():
        plans = list(map(gpuplan.plan, problems))
    assert [plan.to_dict() for plan in plans] == [gpuplan.plan(problem).to_dict() for problem in problems]


def test_the_command_plans_and_explains_a_small_problem_without_numba():
    program = (
        "import sys; from gpuplan.cli.plan import plan; plan(sys.argv[1]); print('numba' in sys.modules)"
    )
    assert python("-c", program, SCENARIOS / "scale-test.json").endswith("\nFalse\n")


def test_explanations_import_no_part_of_the_heuristic():
    program = "import sys, gpuplan.optimizer.explanations.reasons; print(*sys.modules)"
    assert "gpuplan.optimizer.heuristic" not in python("-c", program).split()


def test_an_edit_to_a_kernel_in_another_file_is_not_hidden_by_the_cache(toy, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(toy / "cache"))
    assert python("-c", CALL_OUTER, cwd=toy.parent) == "1\n"
    assert list((toy / "cache").rglob("*.nbi"))
    (toy / "inner.py").write_text("from toy.jit import kernel\n@kernel\ndef inner(): return 22")
    assert python("-c", CALL_OUTER, cwd=toy.parent) == "22\n"


def test_kernels_compile_where_no_cache_can_be_written(toy, monkeypatch):
    (toy / "__pycache__").touch()  # Unlike a read-only folder, a file in its place stops root too.
    for variable in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.setenv(variable, str(toy / "__pycache__"))
    assert python("-c", CALL_OUTER, cwd=toy.parent) == "1\n"
