"""Telling what a user's table or JSON document holds, and handing it to that kind's reader."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from gpuplan.config.settings import Settings
from gpuplan.ingest.export import Export, MissingOptionError, ReadOptions
from gpuplan.ingest.readers import utilization
from gpuplan.ingest.readers.demand import DEMAND_HEADINGS, demand_export
from gpuplan.ingest.readers.job_columns import JOB_HEADINGS, is_jobs
from gpuplan.ingest.readers.jobs import jobs_export
from gpuplan.ingest.readers.mapping import confirm, map_columns
from gpuplan.ingest.readers.traces import is_philly_log, read_philly_log
from gpuplan.ingest.sheets.binary_formats import read_parquet, read_workbook
from gpuplan.ingest.sheets.sheet import Sheet, letters_of
from gpuplan.ingest.sheets.text_formats import read_delimited, read_records
from gpuplan.ingest.sheets.times import has_times
from gpuplan.integrations.kubernetes import kubectl_export as kubernetes
from gpuplan.integrations.prometheus import dcgm, pod_metrics
from gpuplan.integrations.prometheus.saved_reply import is_reply, reply_export
from gpuplan.integrations.slurm import sacct_export as slurm
from gpuplan.integrations.slurm.sacct_text import COLUMNS_READ
from gpuplan.model.errors import InputError

# The header is the early row that has the most of these.
HEADINGS = {*JOB_HEADINGS, *DEMAND_HEADINGS, *utilization.SAMPLE_HEADINGS, *map(str.lower, dcgm.DCGM_METRICS)}
# Only to read on, and find what else a refused file needs.
STAND_INS: dict[str, Any] = {
    "time_zone": ZoneInfo("UTC"), "dates": "day-first", "origin": datetime(2000, 1, 1, tzinfo=UTC),
    "duration_unit": "seconds", "service": "?", "node": "?",
}  # fmt: skip


def binary_export(path: Path, content: bytes, settings: Settings, options: ReadOptions) -> Export:
    is_parquet = content.startswith(b"PAR1")
    sheet = read_parquet(path, content) if is_parquet else read_workbook(path, content, _known(options))
    return sheet_export(sheet, settings, options)


def delimited_export(path: Path, text: str, settings: Settings, options: ReadOptions) -> Export:
    utilization.refuse_headless(path, text)
    sheet = read_delimited(path, utilization.gpu_sections(text), _known(options))
    return sheet_export(sheet, settings, options)


def document_export(path: Path, document: Any, settings: Settings, options: ReadOptions) -> Export:
    """Read parsed JSON. JSON Lines come as a list of their values."""
    if slurm.is_slurm_json(document):
        return slurm.json_export(path, document, settings)
    if kubernetes.is_kubernetes(document):
        return kubernetes.jobs_export(path, document, settings)
    if pod_metrics.is_state_metrics(document):
        return pod_metrics.reply_export(path, document, settings)
    if is_reply(document):
        return reply_export(path, document, settings, options)
    if is_philly_log(document):
        return jobs_export(read_philly_log(path, document, options), "Philly's job log")
    return sheet_export(read_records(path, document), settings, options)


def sheet_export(sheet: Sheet, settings: Settings, options: ReadOptions) -> Export:
    """Read a sheet. If it needs options, the refusal names them all."""
    sheet.options = options
    columns, absent = map_columns(sheet, options.columns)
    needs: dict[str, str] = {}
    while True:
        assumed = replace(options, columns=columns, **{option: STAND_INS[option] for option in needs})
        try:
            export = _recognised(sheet.copy(assumed), settings)
            if not needs:
                return export
        except InputError as error:
            if isinstance(error, MissingOptionError) and error.option not in needs:
                needs[error.option] = str(error)
                continue
            if not needs:
                raise InputError("\n".join([*absent, str(error)])) from None
        raise InputError("\n".join([*absent, *needs.values()]))


def _known(options: ReadOptions) -> set[str]:
    return {letters_of(heading) for heading in (*HEADINGS, *options.columns.values())} - {""}


def _recognised(sheet: Sheet, settings: Settings) -> Export:
    if slurm.is_sacct_sheet(sheet):
        read = [column for column in sheet.cells.columns if letters_of(column) in COLUMNS_READ]
        confirm(sheet, "sacct's output", read, COLUMNS_READ)
        return slurm.sheet_export(sheet, settings)
    if is_jobs(sheet):
        return jobs_export(sheet, nodes=settings.nodes)
    if dcgm.is_dcgm_sheet(sheet):
        return dcgm.sheet_export(sheet)
    if utilization.is_samples(sheet):
        return utilization.samples_export(sheet)
    if has_times(sheet):
        return demand_export(sheet, settings.services)
    raise InputError(
        f"{sheet.path}: is not a table of jobs (submitted, gpus, run_seconds), of demand (time, service, "
        f"gpus) or of utilization (time, busy). {sheet.list_headings()} If that is its header, say which "
        "column is which, like --column submitted=THEIRS."
    )
