import pandas as pd
import pytest

from gpuplan.simulation.case import load_case
from tests.simulation.builders import save_case, synthetic_case


@pytest.mark.parametrize("name", ["itp02", "itp04", "itp06", "philly"])
def test_a_public_case_is_read_as_plain_pandas_reads_it(reference_data, name):
    folder = reference_data / "replay" / name
    case = load_case(folder)
    for table, file, time in ((case.jobs, "jobs.csv", "submitted"), (case.demand, "demand.csv", "time")):
        plain = pd.read_csv(folder / file, dtype={"id": str, "team": str}, parse_dates=[time])
        plain = plain.sort_values(time, kind="stable", ignore_index=True)
        pd.testing.assert_frame_equal(table[plain.columns], plain, check_dtype=False, check_exact=True)


def test_a_cases_jobs_may_be_in_any_container_and_under_the_usual_names(tmp_path):
    save_case(synthetic_case(), tmp_path)
    expected, csv = load_case(tmp_path).jobs, tmp_path / "jobs.csv"
    pd.read_csv(csv).rename(columns={"id": "Job ID", "gpus": "num_gpus"}).to_parquet(
        tmp_path / "jobs.parquet"
    )
    csv.unlink()
    pd.testing.assert_frame_equal(load_case(tmp_path).jobs, expected)
