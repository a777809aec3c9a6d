"""Demand and utilization, through the real command."""

import csv
from collections import Counter

import pytest
import yaml

from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import REQUESTS, TOKENS
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from tests.harness import forked, write_config
from tests.ingest.series_files import T0

ORIGIN = "--origin", "2026-03-04T00:00Z"


@pytest.fixture
def run(tmp_path):
    write_config(tmp_path)

    def imported(*arguments):
        result = forked(tmp_path, "import", "--strict", *arguments)
        assert result.returncode == 0, result.stderr
        return result

    return imported


def stored(folder, read=History.demand_as_stored):
    settings = Settings.load(folder / "gpuplan.yaml")
    with open_database(settings) as engine:
        return read(History(engine, "real", settings.services))


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_overlapping_logs_become_gpus_once_the_suggested_capacity_is_confirmed(run, tmp_path):
    seconds = range(1, 600, 2)
    for name, part in {"a.csv": seconds[:200], "b.csv": seconds[100:]}.items():
        (tmp_path / name).write_text("time,status\n" + "".join(f"{T0 + s},200\n" for s in part))
    result = run("a.csv", "b.csv")
    assert "3 new, 0 updated, 2 unchanged" in result.stdout
    assert stored(tmp_path, History.demand).empty
    capacity = yaml.safe_load(result.stderr.partition("\n\n")[2])
    write_config(tmp_path, services=[{"name": "chat", "max_gpus": 8, "swap_cap": 2} | capacity])
    assert stored(tmp_path, History.demand)["gpus"].tolist() == [8] * 8


def test_azure_s_request_log(run, tmp_path, reference_data):
    path = reference_data / "data/demand/azure_llm_2023_conv_first_2000.csv"
    requests, tokens = Counter(), Counter()
    for row in rows_of(path):
        requests[minute := row["TIMESTAMP"][:16]] += 1
        tokens[minute] += int(row["ContextTokens"]) + int(row["GeneratedTokens"])
    first, *whole, last = sorted(requests)
    assert f"only in part ({requests[first] + requests[last]})" in run(path, "--time-zone", "UTC").stdout
    demand = stored(tmp_path)
    assert demand["time"].dt.strftime("%Y-%m-%d %H:%M").tolist() == whole
    for rate, counts in ((REQUESTS, requests), (TOKENS, tokens)):
        assert (demand[rate] * 60).tolist() == pytest.approx([counts[minute] for minute in whole])


def test_burstgpt_s_hourly_counts(run, tmp_path, reference_data):
    path = reference_data / "data/demand/burstgpt_hourly.csv"
    assert "0 new, 0 updated, 2,928 unchanged" in run(path, path, *ORIGIN).stdout
    counts = (stored(tmp_path).set_index("service")[REQUESTS] * 3600).round().groupby("service").agg(list)
    rows = rows_of(path)
    assert counts.to_dict() == {name: [int(row[name]) for row in rows] for name in ("api", "conversation")}


@pytest.mark.parametrize(("model", "gaps"), [("m-large", 0), ("m-small", 37)])
def test_servegen_s_rates(run, tmp_path, reference_data, model, gaps):
    path = reference_data / f"data/demand/servegen_{model}_10min.csv"
    receipt = run(path, *ORIGIN).stdout
    assert f"{2016 - gaps:,} new" in receipt
    assert (f"gaps in the record ({gaps})" in receipt) == bool(gaps)
    rates = [float(row["rate"]) for row in rows_of(path)]
    assert stored(tmp_path)[REQUESTS].tolist() == pytest.approx([rate for rate in rates if rate])


def test_captures_of_nvidia_smi(run, reference_data):
    captures = sorted((reference_data / "data/formats/nvidia-smi").iterdir())
    receipt = run(*captures, *captures, "--node", "n", "--time-zone", "UTC").stdout
    # Each has one GPU, read once idle and once under load. That under MIG has no utilization.
    assert receipt.count("2 new, 0 updated") == receipt.count("0 new, 0 updated, 2 unchanged") == 3
    assert receipt.count("Samples with no utilization: 2.") == 2


def test_replies_of_prometheus(run, reference_data):
    replies = reference_data / "data/formats/prometheus-2.42"
    receipt = run(replies / "vllm_rate.json", replies / "gpu_util.json").stdout
    assert "vllm_rate.json: 289 demand samples" in receipt
    assert f"gpu_util.json: {16 * 13} utilization samples" in receipt  # GPUs and times.
