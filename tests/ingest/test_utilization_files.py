from pathlib import Path
from zoneinfo import ZoneInfo

import pandas as pd
import pytest

from gpuplan.ingest.utilization import completed
from gpuplan.integrations.kubernetes.pod_names import with_owners
from gpuplan.model.errors import InputError
from tests.ingest.series_files import START, read_text

HEADER = "timestamp, index, utilization.gpu [%], memory.used [MiB]\n"


@pytest.fixture
def export(tmp_path):
    def exported(text, zone="Europe/Berlin", node="n", **options):
        return read_text(tmp_path, text, time_zone=zone and ZoneInfo(zone), node=node, **options)

    return exported


@pytest.fixture
def read(export):
    def samples(text, **options):
        (found := export(text, **options)).refuse_bad_rows(Path("samples"))
        return found.table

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


def test_a_plain_table_may_give_cpu_and_step_time(read):
    table = read("time,job,busy,cpu,step_seconds\n2026-03-04T09:30:00Z,007,0.5,0.9,1.25\n", node=None)
    assert table.loc[0, ["job", "busy", "cpu", "step_seconds"]].tolist() == ["007", 0.5, 0.9, 1.25]


@pytest.mark.parametrize(
    ("text", "options", "fix"),
    [
        (HEADER + "2026/07/03 08:00:00.000, 0, 1, 1", {"zone": None}, "--time-zone"),
        (HEADER + "2026/07/03 08:00:00.000, 0, 1, 1", {"node": None}, "--node"),
        (HEADER + "2026/07/03 08:00:00.000, 0, 140 %, 1", {}, "line 2: column utilization.gpu"),
        (HEADER + "2026/07/03 08:00:00.000, 0, 1, 1\nnoon, 0, 1, 1", {}, "line 3: column timestamp"),
        ("index, utilization.gpu [%]\n0, 1 %", {}, "--origin"),
        ("index, utilization.gpu [%]\n0, 1 %\n0, 2 %", {}, "Record it with"),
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


def test_only_the_gpu_tables_of_a_capture_are_read_and_bad_rows_keep_their_lines(export):
    found = export(
        f'# $ nvidia-smi --help-query-gpu\n"utilization.gpu"\n# $ nvidia-smi --query-gpu\n{HEADER}'
        "2026/07/03 08:00:00.000, 0, 5 %, 1 MiB\n# $ nvidia-smi --query-compute-apps\ntimestamp, pid\n"
        f"2026/07/03 08:00:00.000, 7\n# $ nvidia-smi --query-gpu\n{HEADER}"
        "2026/07/03 08:00:09.000, 0, 90 %, 1 MiB\n# a remark\n2026/07/03 08:00:10.000, 0, x, 1 MiB\n"
    )
    assert found.table["busy"].tolist() == [0.05, 0.9]
    assert [row.place for row in found.bad_rows] == ["line 13"]


def test_one_reading_with_no_timestamp_is_taken_at_the_origin(read):
    table = read("index, utilization.gpu [%]\n0, 1 %\n1, 2 %", origin=START)
    assert table["time"].tolist() == [START, START]


@pytest.mark.parametrize(
    "text",
    [
        "time,Hostname,gpu,job,DCGM_FI_DEV_GPU_UTIL,DCGM_FI_DEV_FB_USED\n2026-03-02T00:00Z,n1,3,dcgm,40,2048",
        'Time,"DCGM_FI_DEV_GPU_UTIL{Hostname=""n1"",gpu=""3""}","DCGM_FI_DEV_FB_USED{Hostname=""n1"",gpu=""3""}"'
        "\n2026-03-02T00:00Z,40,2048",
    ],
)
def test_dcgm_s_names_may_head_a_table(read, text):
    row = read(text).loc[0, ["time", "node", "gpu", "job", "busy", "memory_gb"]]
    assert row.tolist() == [START, "n1", "3", "", 0.4, 2]


def test_a_table_of_dcgm_s_series_accounts_for_every_row(export):
    rows = "00:00Z,40", "00:00Z,40", "00:00Z,50", "00:01Z,2147483632"
    found = export('Time,"DCGM_FI_DEV_GPU_UTIL{gpu=""3""}"\n' + "".join(f"2026-03-02T{r}\n" for r in rows))
    assert (found.table["busy"].tolist(), [row.place for row in found.bad_rows]) == ([0.4], ["line 4"])
    assert found.left_out == {"repeats": 1, "values that DCGM marks as unknown": 1}
