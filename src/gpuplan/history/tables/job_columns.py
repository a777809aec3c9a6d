"""The usual names of a job table's columns."""

from gpuplan.history.sheet import Sheet

JOB_HEADINGS = {"id", "submitted", "gpus", "run_seconds"}


def is_jobs(sheet: Sheet) -> bool:
    return "submitted" in sheet.cells
