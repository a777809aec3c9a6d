from dataclasses import replace
from importlib.resources import files

from gpuplan.config.settings import Settings
from gpuplan.controller.sampling import keep_samples, worsened_count
from gpuplan.installation import open_installation
from gpuplan.model.units import HOUR
from gpuplan.reports.usage.generate import write_report
from gpuplan.storage.utilization import Utilization

NOW = 1_772_452_800


def test_a_simulated_history_gains_samples_and_keeps_what_its_jobs_said(tmp_path):
    settings = Settings(nodes=[{"name": "n", "count": 1, "gpus": 4}], state_dir=tmp_path)
    with open_installation(settings, lambda: NOW) as installation:
        installation.observe()
        before = installation.history.jobs().drop(columns=["ran_on", "started"]).set_index("id")
        assert worsened_count(installation.journal) is None
        keep_samples(installation)
        later = replace(installation, clock=lambda: NOW + HOUR)
        later.observe()
        keep_samples(later)
        after = installation.history.jobs().set_index("id")
        samples = Utilization(installation.engine, "synthetic").read()
        assert worsened_count(installation.journal) == 1
    assert after.loc[before.index, before.columns].compare(before).empty
    assert set(samples["job"]) >= set(before.index)
    assert after["project"].nunique() > 1
    assert after["ran_on"].notna().any()


def test_the_demos_history_has_every_kind_of_waste(tmp_path):
    config = tmp_path / "gpuplan.yaml"
    config.write_bytes((files("gpuplan.cli") / "demo.yaml").read_bytes())
    settings = Settings.load(config)
    with open_installation(settings, lambda: NOW) as installation:
        installation.observe()
        keep_samples(installation)
    waste = write_report(settings, tmp_path / "out", now=NOW).tables["waste"].rows

    assert list(waste.loc[~(waste["gpu_hours"] > 0), "kind"]) == []
