import gzip
from pathlib import Path

import pandas as pd
import pytest

from gpuplan.ingest.jobs import JOB_COLUMNS, job_specs
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import JobSpec
from tests.ingest.job_files import read, read_jobs

EXAMPLES = Path(__file__).parents[2] / "data"
NOON = 1_772_452_800.0
HEADER = "id,submitted,gpus,run_seconds"
JOBS = f"{HEADER},team\na,2026-03-02T12:00:00Z,2,90.5,équipe\nb,2026-03-02T13:00:00Z,1,86400,vision\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def refusal(path):
    with pytest.raises(InputError) as error:
        read(path).refuse_bad_rows(path)
    return str(error.value)


def test_a_bare_job_gets_the_defaults(saved):
    jobs = read_jobs(saved(f"{HEADER}\na,2026-03-02T12:00:00Z,2,90\n"))
    assert jobs.dtypes.astype(str).to_dict() == JOB_COLUMNS
    assert list(job_specs(jobs)) == [JobSpec("a", submitted=NOON, gpus=2)]
    assert jobs.loc[0, ["attempt", "outcome", "run_seconds"]].tolist() == [0, "completed", 90]


def test_further_columns_describe_the_job_and_names_stay_text(saved):
    text = f"{HEADER},team,user,run_name,params_b,epochs,packed,rack,precision\n"
    text += "007,2026-03-02T12:00:00Z,1,5,6214e9,NA,1e3,0.5,3,TRUE,01,bf16\n"
    (job,) = job_specs(read_jobs(saved(text)))
    assert (job.id, job.team) == ("007", "6214e9")
    assert job.description == {
        "user": "NA", "run_name": "1e3", "params_b": 0.5, "epochs": 3.0,
        "packed": True, "rack": "01", "precision": "bf16",
    }  # fmt: skip


def test_jobs_come_in_order_of_submission_and_ties_keep_the_files_order(saved):
    rows = "late,2026-03-02T13:00Z,1,5\nz,2026-03-02T12:00Z,1,5\na,2026-03-02T12:00Z,1,5\n"
    assert read_jobs(saved(f"{HEADER}\n{rows}"))["id"].tolist() == ["z", "a", "late"]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(JOBS.replace(",", ";").replace("90.5", "90,5"), id="semicolons and decimal commas"),
        pytest.param(JOBS.replace(",", "\t").encode("utf-16"), id="tabs in UTF-16"),
        pytest.param(JOBS.encode("utf-16-be"), id="UTF-16 with no mark"),
        pytest.param(JOBS.replace(",", " | "), id="padded bars"),
        pytest.param(JOBS.replace("\n", "\r\n").encode("utf-8-sig"), id="Windows"),
        pytest.param(JOBS.replace(HEADER, '"ID", Submitted ,GPUs,Run Seconds'), id="header spelling"),
        pytest.param(JOBS.replace("\n", "\n\n,,,,\n"), id="empty rows"),
        pytest.param(JOBS.replace("\n", ",,\n"), id="empty columns"),
        pytest.param('GPU jobs, "March\n\nsep=,\n' + JOBS, id="title rows"),
        pytest.param(JOBS.encode("cp1252"), id="Excel's plain CSV"),
        pytest.param("sep=;\n" + JOBS.replace(",", ";"), id="a stated separator"),
        pytest.param(JOBS + "Total,,3,27861750000,\n(2 rows)\nExported by Ann on 2026-03-04\n", id="footers"),
        pytest.param(f"```csv\n{JOBS}```\n", id="copied from Markdown"),
        pytest.param(JOBS.replace(HEADER, "JobID,Submit time,num_gpus,Duration (s)"), id="usual names"),
        pytest.param(JOBS + JOBS, id="the same export twice"),
        pytest.param(JOBS.replace("86400", '"86,400"'), id="thousands beside a decimal point"),
        pytest.param(JOBS.replace("86400", "86\u202f400"), id="spaced thousands"),
        pytest.param(JOBS.replace("é", "e\u0301"), id="accents apart"),
        pytest.param(gzip.compress(JOBS.encode(), mtime=0), id="gzip"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, content):
    clean = read_jobs(saved(JOBS))
    assert clean["run_seconds"].tolist() == [90.5, 86400]
    pd.testing.assert_frame_equal(read_jobs(saved(content)), clean)


@pytest.mark.parametrize(
    "time",
    ["2026-03-02 13:00+01:00", "2026-03-02 07:00:00 -0500", "2026/03/02 12:00:00 UTC", "1772452800"],
)
def test_times_may_be_in_any_zone(saved, time):
    assert next(job_specs(read_jobs(saved(f"{HEADER}\na,{time},1,5")))).submitted == NOON


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,2026-02-30T12:00Z,1,5", "'2026-02-30T12:00Z' is not a time"),
        ("a,0026-03-02T12:00Z,1,5", "must lie between 1970 and 2200"),
        ("a,2026-03-02T12:00Z,1.5,5", "column gpus: '1.5' must be a whole number"),
        ("a,2026-03-02T12:00Z,1,-5", "column run_seconds: '-5' must be from 0 to ten years"),
        ('a,2026-03-02T12:00Z,1,"1,234"', "'1,234' could be thousands or a decimal"),
        ("a,2026-03-02T12:00Z,1,", "needs a value unless outcome is waiting"),
        (",2026-03-02T12:00Z,1,5", "column id: the empty cell needs a value"),
        ("a,2026-03-02T12:00Z,1,90,5", "the header has 4 columns and this row has 5"),
        ("a,2026-03-02T12:00Z,1", "the header has 4 columns and this row has 3"),
        ('"a,2026-03-02T12:00Z,1,5', "Check its quotes"),
        ("first,2026-03-02T12:00Z,1,6", "column id: 'first' is also on line 3, with other values"),
    ],
)
def test_a_bad_row_is_refused_with_its_line_and_fix(saved, row, message):
    path = saved(f"A title\n{HEADER}\nfirst,2026-03-02T12:00Z,1,5\n\n{row}\n")
    assert refusal(path).startswith(f"{path}, line 5")
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("started", "2026-03-02T11:00Z", "must not be before submitted"),
        ("outcome", "gone", "must be one of completed"),
        ("outcome", "waiting", "must be empty for a waiting job"),
        ("priority", "0", "must be above 0"),
        ("max_gpus", "1", "must be at least gpus"),
        ("params_b", "8B", "is not a number"),
    ],
)
def test_optional_columns_are_checked_too(saved, column, value, message):
    assert message in refusal(saved(f"{HEADER},{column}\na,2026-03-02T12:00Z,2,5,{value}"))


def test_attempts_and_unfinished_jobs_are_rows_of_their_own(saved):
    rows = [
        "a,2026-03-02T12:00Z,1,5,0,Preempted",
        "a,2026-03-02T12:00Z,1,9,1,running",
        "b,2026-03-02T12:00Z,1,,,waiting",
    ]
    jobs = read_jobs(saved("\n".join([f"{HEADER},attempt,outcome", *rows])))
    assert jobs["outcome"].tolist() == ["preempted", "running", "waiting"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2", "is not a table of jobs"),
        (f"{HEADER},GPUs\n", "names 'gpus' 2 times"),
        ("time,,service,gpus\n1772452800,x,chat,1", "column 2 has values but no name"),
        (gzip.compress(JOBS.encode(), mtime=0)[:-9], "damaged gzip"),
        (b"PK\x03\x04", "damaged xlsx"),
    ],
)
def test_an_unfit_file_is_refused_with_the_cause(saved, content, message):
    assert message in refusal(saved(content))


def test_a_missing_file_is_named(tmp_path):
    assert "absent.csv: cannot be read" in refusal(tmp_path / "absent.csv")


@pytest.mark.parametrize("name", ["jobs", "demand"])
def test_the_examples_are_told_apart_by_their_headers(name):
    path = EXAMPLES / f"{name}.csv"
    export = read(path)
    assert (export.kind, len(export.table)) == (name, len(path.read_text().splitlines()) - 1)


def test_a_real_trace_keeps_every_row_and_its_teams_names(reference_data):
    jobs = read_jobs(reference_data / "replay/philly/jobs.csv")
    assert len(jobs) == 61_709
    assert "6214e9" in set(jobs["team"])
