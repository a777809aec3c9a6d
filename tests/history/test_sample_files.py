import pandas as pd
import pytest

from gpuplan.domain.errors import InputError
from gpuplan.history.reading import read_table
from gpuplan.history.sample_files import labelled
from gpuplan.history.utilization import completed, with_owners

HEADER = "timestamp, index, utilization.gpu [%], memory.used [MiB]\n"


@pytest.fixture
def read(tmp_path):
    def samples(text, zone="Europe/Berlin", node="n"):
        (path := tmp_path / "samples").write_text(text)
        return labelled(path, read_table(path, zone=zone).table, node, None)

    return samples


@pytest.mark.parametrize("cells", ["37 %, 2048 MiB", "37, 2048"])
def test_nvidia_smi_is_read_with_or_without_units(read, cells):
    table = read(f"{HEADER}2026/07/03 08:00:00.000, 0, {cells}\n2026/07/03 08:00:00.003, 1, [N/A], 0\n")
    expected = [pd.Timestamp("2026-07-03T06:00Z"), "n", "0", 0.37, 2]
    assert table.loc[0, ["time", "node", "gpu", "busy", "memory_gb"]].tolist() == expected
    assert table["busy"].isna().tolist() == [False, True]


def test_the_hour_that_the_clocks_repeat_stays_in_order(read):
    table = read(HEADER + "".join(f"2026/10/25 02:{minute}:00.000, 0, 1, 1\n" for minute in (10, 50, 10, 50)))
    assert table["time"].dt.strftime("%H:%M").tolist() == ["00:10", "00:50", "01:10", "01:50"]


def test_captured_output_and_replies_are_read(read, reference_data):
    formats = reference_data / "data/formats"
    captures = sorted((formats / "nvidia-smi").glob("*.txt"))
    assert captures
    for capture in captures:
        lines = capture.read_text().splitlines()
        at = max(number for number, line in enumerate(lines) if line.startswith("timestamp, driver_version"))
        assert read("\n".join(lines[at : at + 2]))["memory_gb"].count() == 1
    table = read((formats / "prometheus-2.42/gpu_util.json").read_text())
    assert table.loc[0, ["node", "busy"]].tolist() == ["n1", 0.37]


def test_a_plain_table_may_give_cpu_and_step_time(read):
    table = read("time,job,busy,cpu,step_seconds\n2026-03-04T09:30:00Z,007,0.5,0.9,1.25\n", node=None)
    assert table.loc[0, ["job", "busy", "cpu", "step_seconds"]].tolist() == ["007", 0.5, 0.9, 1.25]


@pytest.mark.parametrize(
    ("text", "options", "fix"),
    [
        (HEADER + "2026/07/03 08:00:00.000, 0, 1, 1", {"zone": None}, "--time-zone"),
        (HEADER + "2026/07/03 08:00:00.000, 0, 1, 1", {"zone": "Berlin"}, "not a time zone"),
        (HEADER + "2026/07/03 08:00:00.000, 0, 1, 1", {"node": None}, "--node"),
        (HEADER + "2026/07/03 08:00:00.000, 0, 140 %, 1", {}, "line 2, column utilization.gpu"),
        (HEADER + "noon, 0, 1, 1", {}, "line 2, column timestamp"),
        ("index, utilization.gpu [%]\n0, 1 %", {}, "Record it with"),
        ("time,busy\n2026-03-04T09:30:00Z,55", {}, "divide a percentage"),
        ('{"status": "success", "data": {"result": []}}', {}, "has no values"),
    ],
)
def test_a_bad_file_is_refused_with_its_fix(read, text, options, fix):
    with pytest.raises(InputError, match=fix):
        read(text, **options)


def test_pods_are_matched_to_their_jobs():
    pods = {"sft-x7k2p": "ml/sft", "sft-3-x7k2p": "ml/sft", "sft-2-b4n9q": "ml/sft-2", "lab": "ml/pod/lab"}
    table = pd.DataFrame({"time": pd.Timestamp(0, tz="UTC"), "namespace": "ml", "pod": [*pods, "chat-b4n9q"]})
    assert with_owners(completed(table), pods.values())["job"].tolist() == [*pods.values(), ""]
