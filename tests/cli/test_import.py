import pytest

from gpuplan.config.settings import Settings
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from tests.flows.harness import gpuplan, write_config

JOBS = "id,submitted,gpus,run_seconds\na,2026-01-05T09:00:00Z,2,600\nb,2026-01-06T10:30:00Z,1,90\n"


@pytest.fixture
def folder(tmp_path):
    write_config(tmp_path)
    (tmp_path / "jobs.csv").write_text(JOBS)
    return tmp_path


def stored_jobs(folder):
    with open_database(Settings.load(folder / "gpuplan.yaml")) as engine:
        return History(engine, "real").jobs()["id"].tolist()


def test_importing_twice_duplicates_nothing(folder):
    assert gpuplan(folder, "import", "jobs.csv").stdout == (
        "jobs.csv: 2 jobs, from 2026-01-05 09:00 to 2026-01-06 10:30 UTC. 2 new, 0 already stored.\n"
    )
    assert "0 new, 2 already stored" in gpuplan(folder, "import", "jobs.csv").stdout
    assert stored_jobs(folder) == ["a", "b"]


def test_a_bad_row_is_named_and_nothing_is_stored_or_lost(folder):
    gpuplan(folder, "import", "jobs.csv")
    (folder / "more.csv").write_text(JOBS + "c,2026-01-07T00:00:00Z,1,5\nd,2026-01-07T00:00:00Z,many,5\n")
    result = gpuplan(folder, "import", "more.csv")
    assert result.returncode == 1
    assert all(part in result.stderr for part in ("more.csv", "line 5", "gpus", "many"))
    assert stored_jobs(folder) == ["a", "b"]


def test_demand_of_an_unknown_service_is_kept_with_a_warning(folder):
    (folder / "demand.csv").write_text("time,service,gpus\n2026-01-05T09:00:00Z,[b]chta,3\n")
    result = gpuplan(folder, "import", "demand.csv")
    assert "1 new" in result.stdout
    assert "has no service '[b]chta'" in result.stderr


def test_the_state_lies_beside_the_configuration_that_the_environment_names(folder, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    gpuplan(elsewhere, "import", folder / "jobs.csv", GPUPLAN_CONFIG=str(folder / "gpuplan.yaml"))
    assert stored_jobs(folder) == ["a", "b"]
    assert not list(elsewhere.iterdir())


def test_a_column_that_a_later_export_lacks_keeps_its_values(folder):
    (folder / "rich.csv").write_text(
        "id,submitted,gpus,run_seconds,priority,outcome\n"
        "a,2026-01-05T09:00:00Z,2,600,5,failed\n"
        "b,2026-01-06T10:30:00Z,1,30,3,running\n"
    )
    for name in ("rich.csv", "jobs.csv"):
        gpuplan(folder, "import", name)
    with open_database(Settings.load(folder / "gpuplan.yaml")) as engine:
        stored = History(engine, "real").jobs()[["priority", "outcome"]]
    assert stored.to_numpy().tolist() == [[5, "failed"], [3, "completed"]]


def test_a_name_that_the_terminal_cannot_show_is_escaped(folder):
    (folder / "jobs.csv").rename(folder / "zoë.csv")
    assert gpuplan(folder, "import", "zoë.csv", PYTHONIOENCODING="ascii").stdout.startswith(r"zo\xeb.csv: 2")
