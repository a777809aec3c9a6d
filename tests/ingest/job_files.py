"""Job tables in every container."""

import io

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.ingest.export import ReadOptions
from gpuplan.integrations.exports import read_file

CONTAINERS = {
    "csv": lambda table, file: table.to_csv(file, index=False),
    "tsv": lambda table, file: table.to_csv(file, index=False, sep="\t"),
    "jsonl": lambda table, file: table.to_json(file, orient="records", lines=True),
    "json": lambda table, file: table.to_json(file, orient="records"),
    "parquet": lambda table, file: table.to_parquet(file),
    "xlsx": lambda table, file: table.to_excel(file, index=False),
}
RECORDS = [
    {"id": "007", "submitted": "2026-03-02T12:00Z", "gpus": 2, "run_seconds": 90.5, "team": "6214e9"},
    {"id": "NA", "submitted": "2026-03-02T13:00Z", "gpus": 1, "run_seconds": 86400, "team": "NA"},
]


def content_in(container, records):
    file = io.BytesIO()
    CONTAINERS[container](pd.DataFrame(records), file)
    return file.getvalue()


def read(path, **options):
    return read_file(path, Settings.model_construct(nodes=()), ReadOptions(**options))


def read_jobs(path):
    """A plain job table that needs no options and has no bad row."""
    export = read(path)
    export.refuse_bad_rows(path)
    return export.table
