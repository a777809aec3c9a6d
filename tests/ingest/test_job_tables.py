import gzip
import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.model.errors import InputError
from tests.ingest.job_files import CONTAINERS, RECORDS, content_in, read
from tests.ingest.mutations import ODD, mutated

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def reading(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "export"

    def save_and_read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, **options)

    return save_and_read


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_jobs_and_names_stay_text(reading, container, pack):
    jobs = reading(pack(content_in(container, RECORDS))).table
    assert jobs[list(RECORDS[0])].to_dict("records") == [
        record | {"submitted": pd.Timestamp(record["submitted"])} for record in RECORDS
    ]


@pytest.mark.parametrize(
    ("container", "place"),
    [("csv", "line 4"), ("jsonl", "line 3"), ("json", "record 3"), ("parquet", "row 3"), ("xlsx", "row 4")],
)
def test_a_bad_row_has_its_place(reading, container, place):
    export = reading(content_in(container, [*RECORDS, RECORDS[0] | {"id": "c", "gpus": -1}]))
    assert ([row.place for row in export.bad_rows], len(export.table)) == ([place], 2)


@pytest.mark.parametrize(
    ("time", "duration"),
    [
        ("2 Mar 2026 12:00 PM UTC", "1h30m"),
        ("Mon, 02 Mar 2026 12:00:00 GMT", "01:30:00"),
        ("02.03.2026 13:00 CET", "0-01:30:00"),
        ("20260302T120000Z", "PT1H30M"),
        ("1772452800000", "1,5 hours"),
    ],
)
def test_spellings_of_times_and_durations(reading, time, duration):
    jobs = reading(f"job;submit;gpus;elapsed\na;{time};1;{duration}").table
    assert jobs.loc[0, ["submitted", "run_seconds"]].tolist() == [NOON, 5400]


@pytest.mark.parametrize(
    ("heading", "time", "duration", "option", "options"),
    [
        ("submit", "2026-03-02 13:00", "2m", "--time-zone", {"time_zone": ZoneInfo("Europe/Berlin")}),
        ("submit", "03/02/2026 12:00Z", "2m", "--dates", {"dates": "month-first"}),
        ("submit", "43200", "2m", "--origin", {"origin": NOON.replace(hour=0)}),
        ("submit", "2026-03-02T12:00Z", "2", "--duration-unit", {"duration_unit": "minutes"}),
        ("eingang", "2026-03-02T12:00Z", "2m", "--column", {"columns": {"submitted": "Eingang"}}),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(reading, heading, time, duration, option, options):
    text = f"job,{heading},gpus,elapsed\na,{time},1,{duration}"
    with pytest.raises(InputError, match=option):
        reading(text)
    assert reading(text, **options).table.loc[0, ["submitted", "run_seconds"]].tolist() == [NOON, 120]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: gzip.compress((b"0" * 1023 + b"\n") * 70 * 2**10), "over 400 times"),
        (lambda: "id,gpus" + "\n" * 20_000_002, "over 20,000,000 rows"),
        (lambda: ",".join(f"c{n}" for n in range(1001)), "over 1,000 columns"),
        (lambda: "id,gpus\n1," + "x" * 131_073, "over 131,072 characters"),
        (lambda: "[" * 101 + "]" * 101, "nested over 100"),
        (lambda: "[" * 100_000, "nested over 100"),
    ],
)
def test_a_file_beyond_a_limit_is_refused(reading, content, message):
    with pytest.raises(InputError, match=message):
        reading(content())


def assert_valid_or_refused(reading, content):
    try:
        jobs = reading(content).table
    except InputError as error:
        assert "export" in str(error)
    else:
        assert jobs["gpus"].ge(1).all()


DAMAGE = st.binary(max_size=3) | st.sampled_from([b'"', b",", b";", b"\n", b"\r", b"e999", b"9" * 30, b"-"])


@pytest.mark.parametrize("container", CONTAINERS)
@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 4), DAMAGE), min_size=1, max_size=3))
def test_damaged_bytes_give_jobs_or_an_input_error(reading, container, edits):
    content = bytearray(content_in(container, RECORDS))
    for thousandths, length, damage in edits:
        position = len(content) * thousandths // 1000
        content[position : position + length] = damage
    assert_valid_or_refused(reading, bytes(content))


@pytest.mark.parametrize("container", CONTAINERS)
@settings(max_examples=15)
@given(st.sampled_from([*RECORDS[0], "started", "ended", "outcome", "attempt"]), st.sampled_from(ODD))
def test_an_odd_column_gives_jobs_or_an_input_error(reading, container, column, odd):
    value = str(odd) if odd in ({}, 10**30) else odd  # Parquet cannot hold these.
    assert_valid_or_refused(reading, content_in(container, [row | {column: value} for row in RECORDS]))


@settings(max_examples=30)
@given(mutated(RECORDS))
def test_damaged_records_give_jobs_or_an_input_error(reading, document):
    assert_valid_or_refused(reading, json.dumps(document))


@pytest.mark.parametrize(("container", "first"), [("json", "record 1"), ("xlsx", "row 2")])
def test_a_repeated_id_is_placed_as_its_format_counts(tmp_path, container, first):
    (path := tmp_path / "jobs").write_bytes(content_in(container, [RECORDS[0], RECORDS[0] | {"gpus": 4}]))
    [bad] = read(path).bad_rows
    assert f"is also on {first}, with other values" in bad.fault
