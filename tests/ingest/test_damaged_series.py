from contextlib import suppress
from zoneinfo import ZoneInfo

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gpuplan.ingest.capacity_advice import capacity_advice
from gpuplan.model.errors import InputError
from tests.ingest.series_files import CHAT, START, T0, read_text, reply, settings_with, timed

FILES = {
    "series": timed("time,service,requests,replicas", "chat,40,2", "chat,50,2", "embed,7,1"),
    "dated": "date,hour,rps\n2026-03-02,9,1.5\n2026-03-02,10,2",
    "wide": "day,hour,a,b,all\n0,0,6000,1,6001\n0,1,5,2,7\n0,2,9,0,9",
    "log": f"ts,model,input_tokens,output_tokens\n{T0},m,5,1\n{T0 + 7},m,9,2\n{T0 + 130},k,3,3",
    "counter": reply(({"__name__": "requests_total", "model": "m"}, [1, 5, 9])),
    "dcgm reply": reply(({"__name__": "DCGM_FI_DEV_GPU_UTIL", "gpu": "0"}, [1, 5])),
    "dcgm table": timed("time,Hostname,gpu,pod,DCGM_FI_DEV_GPU_UTIL", "n1,0,p,40", "n1,1,,50"),
    "dcgm series": timed('Time,"DCGM_FI_DEV_GPU_UTIL{gpu=""0""}"', 40, 50),
    "plain samples": timed("time,job,gpu,busy,cpu", "7,0,0.5,0.9", "7,1,0.4,"),
    "nvidia-smi": "# nvidia-smi\ntimestamp, index, utilization.gpu [%], memory.used [MiB]\n"
    "2026/07/03 08:00:00.000, 0, 37 %, 9 MiB\n2026/07/03 08:00:01.000, 0, [N/A], 9 MiB",
}
SCRAPS = [*',\n"#{}[]-.:;0 é', "", "NaN", "null", "1e999", "1e18", "9" * 25, "time", "gpus", "service"]
DAMAGE = st.lists(st.tuples(st.integers(0, 250), st.integers(0, 12), st.sampled_from(SCRAPS)), max_size=3)


@pytest.mark.parametrize("name", FILES)
@settings(derandomize=True, deadline=None, max_examples=20, database=None, phases=[Phase.generate])
@given(damage=DAMAGE)
def test_damage_gives_a_result_or_a_clear_error(tmp_path_factory, name, damage):
    text = FILES[name]
    for place, length, scrap in damage:
        at = place % (len(text) + 1)
        text = text[:at] + scrap + text[at + length :]
    with suppress(InputError if damage else ()):
        export = read_text(
            tmp_path_factory.getbasetemp(), text, origin=START, time_zone=ZoneInfo("UTC"), node="n"
        )
        assert export.table["time"].is_monotonic_increasing
        assert export.table["time"].notna().all()
        if export.kind == "demand":
            assert not export.table.duplicated(["time", "service"]).any()
            assert not (export.table.select_dtypes("number") < 0).any(axis=None)
            assert all(advice.fix for advice in capacity_advice(export.table, settings_with(CHAT).services))
