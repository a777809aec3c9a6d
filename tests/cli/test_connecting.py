"""The first configuration, from discoveries written by hand, and the doctor without a cluster."""

import socket

import pytest

from gpuplan.config.settings import Settings
from gpuplan.integrations.first_config import first_config, write_first_config
from gpuplan.integrations.interface import Discovery, FoundNode, FoundService
from gpuplan.model.errors import GpuplanError
from gpuplan.storage.state_folder import operating_modes
from tests.harness import forked, write_config


def loaded(folder, text):
    (folder / "gpuplan.yaml").write_text(text, encoding="utf-8")
    return Settings.load(folder / "gpuplan.yaml")


def test_names_stay_text(tmp_path):
    names = ["007", "no", "null", "a: b # c", 'x"\nslurm: 1', "{{ 1 }}", "größe🙂\u2028"]
    text, _ = first_config({"slurm": Discovery([FoundNode(n, 8, n) for n in names], names, names)})
    settings = loaded(tmp_path, text.replace("# teams:", "teams:").replace("#   - {name", "  - {name"))
    for entries in (settings.cluster_nodes(), settings.queues, settings.teams):
        assert [entry.name for entry in entries] == names
    assert [pool.gpu_type for pool in settings.pools] == names


def test_two_managers_get_pools_of_their_own_and_services_that_fit(tmp_path):
    slurm = Discovery([FoundNode("s1", 8, "a100"), FoundNode("both", 4, "A100")], ["batch"])
    nodes = [FoundNode("k1", 8, "a100"), FoundNode("k2", 4), FoundNode("both", 4)]
    services = [
        FoundService("prod/chat", 2, 3, ["k2", "k2"], "llama"),
        FoundService("test/chat", 1, 1),
        FoundService("prod/huge", 16, 1),
        FoundService("prod/off", 1, 0),
    ]
    text, notes = first_config({"slurm": slurm, "kubernetes": Discovery(nodes, ["batch"], (), services)})
    settings = loaded(tmp_path, text)
    assert settings.pools_of("slurm") == ("slurm-a100",)
    assert [(s.name, s.pool, s.max_gpus, s.metrics.model) for s in settings.services] == [
        ("chat", "kubernetes-default", 4, "llama"),
        ("chat-2", "kubernetes-a100", 1, "chat"),
    ]
    assert all(word in note for word, note in zip(["node both", "prod/huge", "prod/off"], notes, strict=True))
    assert operating_modes(settings) == ("shadow",)


def test_a_cluster_without_gpus_is_explained():
    with pytest.raises(GpuplanError, match="device plugin"):
        first_config({"kubernetes": Discovery([FoundNode("cpu", 0)])})


def test_a_machine_without_slurms_commands_is_told_where_to_run_init(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GpuplanError, match=r"cannot run sinfo .*\n.* on the PATH"):
        write_first_config(tmp_path / "gpuplan.yaml", ["slurm"], None, None)


def test_a_file_is_never_overwritten(tmp_path):
    (path := tmp_path / "gpuplan.yaml").write_text("mine")
    with pytest.raises(GpuplanError, match="exists already"):
        write_first_config(path, ["kubernetes"], tmp_path / "kubeconfig", None)
    assert path.read_text() == "mine"


def test_the_doctor_reports_every_system_that_is_down(tmp_path):
    (tmp_path / "file").touch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = {"url": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        write_config(tmp_path, state_dir="file/state", prometheus=down, prefect=down, mlflow=down)
        result = forked(tmp_path, "doctor")
    for subject in ("State folder", "Database", "Prometheus", "Prefect", "MLflow"):
        assert f"{subject}\n  error" in result.stdout
    assert "The check failed" not in result.stdout
    assert result.returncode == 1
