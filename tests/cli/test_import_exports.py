"""Exports of Slurm through the real command, counted again here without the product's readers."""

import json
import re
from itertools import permutations
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.model.errors import InputError
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History

EXAMPLE = Path(__file__).parents[2] / "data" / "sacct.txt"
HEADER = "JobID|AllocTRES|Submit|Start|End|State\n"
WAITING_TASKS = {"14_[1-2,4-8%2]": 7}
REFUSED = {
    "sample-sacct-output-midnight-edge-case.txt": "lacks Submit, AllocTRES",
    "sample-sacct-output-with-invalid-lines.txt": "line 2: has .* fields",
}


def imported(folder, *arguments):
    """What was said, and what is stored. There is no configuration file."""
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.delenv("GPUPLAN_CONFIG", raising=False)
        said = CliRunner().invoke(app, ["import", *map(str, arguments)], catch_exceptions=False).stdout
    with open_database(Settings(nodes=[{"name": "n", "gpus": 8}], state_dir=folder / ".gpuplan")) as engine:
        return said, History(engine, "real").jobs()


def gpus_in_text(text):
    """Of each distinct row that is a job with GPUs, and was not cancelled while it waited."""
    header, _, body = text.partition("\n")
    delimiter = re.search(r"\W+", header)[0]
    body = body.replace("pipe|name", "pipe").replace("a|b\nline two", "a").replace("a|b\n", "a")
    names, rows, cells = header.split(delimiter), set(), []
    for line in body.split("\n"):
        more = line.split(delimiter)
        cells = [*cells, *more[1:]] if cells else more
        if len(cells) == len(names):
            rows.add(tuple(cells))
            cells = []
    for row in (dict(zip(names, cells, strict=True)) for cells in rows):
        gpus = re.search(r"gres/gpu=(\d+)", row["AllocTRES"] or row["ReqTRES"])
        if gpus and "." not in row["JobID"] and (row["AllocTRES"] or row["State"] == "PENDING"):
            yield from [int(gpus[1])] * (WAITING_TASKS[row["JobID"]] if "[" in row["JobID"] else 1)


def gpus_in_json(text):
    for job in json.loads(text)["jobs"]:
        tres = job["tres"]["allocated"] or job["tres"]["requested"] * ("PENDING" in job["state"]["current"])
        yield from [entry["count"] for entry in tres if entry["name"] == "gpu"]


def test_every_real_export_imports_with_the_right_counts(reference_data, tmp_path):
    formats = reference_data / "data" / "formats"
    paths = [*formats.glob("slurm-2*/sacct[._]*"), *formats.glob("gcm/*sacct*"), *formats.glob("sarc/*")]
    assert len(paths) == 27
    for number, path in enumerate(paths):
        if path.name in REFUSED:
            with pytest.raises(InputError, match=REFUSED[path.name]):
                imported(tmp_path / str(number), path, "--time-zone", "UTC")
            continue
        _, jobs = imported(tmp_path / str(number), path, "--time-zone", "UTC", "--strict")
        count = gpus_in_json if path.suffix == ".json" else gpus_in_text
        assert sorted(jobs["gpus"]) == sorted(count(path.read_text(errors="replace"))), path


def test_what_shows_only_the_present_is_refused(reference_data, tmp_path):
    formats = reference_data / "data" / "formats"
    paths = [
        *formats.glob("slurm-2*/s[qi]*"),
        *formats.glob("slurm-2*/scontrol*"),
        *formats.glob("slurm-web/*"),
    ]
    assert len(paths) > 40
    for path in paths:
        with pytest.raises(InputError, match="shows only the present"):
            imported(tmp_path, path)


def test_the_example_imports_once(tmp_path):
    imported(tmp_path, EXAMPLE, "--strict")
    said, jobs = imported(tmp_path, EXAMPLE)
    assert sorted(jobs["gpus"]) == sorted(gpus_in_text(EXAMPLE.read_text()))
    assert f"0 new, 0 updated, {len(jobs)} unchanged" in said


def test_overlapping_exports_of_a_requeued_job_agree_in_any_order(tmp_path):
    runs = ["1000|1100|5000|REQUEUED", "5000|6000|9000|PREEMPTED", "9000|12000|15000|COMPLETED"]
    windows = [runs[:2], [runs[1], "9000|Unknown|Unknown|PENDING"], [runs[2], "90000|90001|90002|FAILED"]]
    for number, rows in enumerate(windows):
        (tmp_path / f"{number}.txt").write_text(HEADER + "".join(f"5|gres/gpu=1|{row}\n" for row in rows))
    for order in permutations("012"):
        for window in (*order, order[0]):
            said, jobs = imported(tmp_path / "".join(order), tmp_path / f"{window}.txt")
        assert "0 new" in said
        assert [(job.submitted.timestamp(), job.attempt, job.outcome) for job in jobs.itertuples()] == [
            (1000, 0, "preempted"),
            (1000, 1, "preempted"),
            (1000, 2, "completed"),
            (90000, 0, "failed"),
        ], order


def test_a_later_export_ends_running_jobs_and_forgets_cancelled_ones(tmp_path):
    before, after = tmp_path / "before.txt", tmp_path / "after.txt"
    before.write_text(HEADER + "1|gres/gpu=1|10|20|Unknown|RUNNING\n2|gres/gpu=1|30|None|Unknown|PENDING\n")
    after.write_text(HEADER + "1|gres/gpu=1|10|20|90|TIMEOUT\n2|gres/gpu=1|30|None|40|CANCELLED\n")
    assert imported(tmp_path, before)[1]["outcome"].tolist() == ["running", "waiting"]
    assert imported(tmp_path, after)[1][["outcome", "run_seconds"]].to_numpy().tolist() == [["timeout", 70]]
