"""The one way in for a user's file. Its format is recognised by its content, never by its name."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from gpuplan.config.settings import Settings
from gpuplan.ingest.export import Export, MissingOptionError, ReadOptions
from gpuplan.ingest.readers.demand import DEMAND_HEADINGS, demand_export, is_demand
from gpuplan.ingest.readers.job_columns import JOB_HEADINGS, is_jobs, is_philly_log, read_philly_log
from gpuplan.ingest.readers.jobs import jobs_export
from gpuplan.ingest.readers.utilization import (
    SAMPLE_HEADINGS,
    gpu_sections,
    is_samples,
    refuse_headless,
    samples_export,
)
from gpuplan.ingest.sheets.containers import read_binary, read_records, read_text
from gpuplan.ingest.sheets.content import content_of, decode
from gpuplan.ingest.sheets.sheet import Sheet
from gpuplan.ingest.sheets.text_formats import json_in
from gpuplan.integrations.kubernetes import kubectl_export as kubernetes
from gpuplan.integrations.prometheus import dcgm, pod_metrics
from gpuplan.integrations.prometheus.export import is_reply, reply_export
from gpuplan.integrations.slurm import sacct_export as slurm
from gpuplan.model.errors import InputError

# The header is the early row that has the most of these.
HEADINGS = {*JOB_HEADINGS, *DEMAND_HEADINGS, *SAMPLE_HEADINGS, *map(str.lower, dcgm.DCGM_METRICS)}
# Only to read on, and find what else a refused file needs.
STAND_INS: dict[str, Any] = {
    "time_zone": ZoneInfo("UTC"), "dates": "day-first", "origin": datetime(2000, 1, 1, tzinfo=UTC),
    "duration_unit": "seconds", "service": "?", "node": "?",
}  # fmt: skip


def read_file(path: Path, settings: Settings, options: ReadOptions) -> Export:
    """Read any supported file as a table of jobs, of demand or of utilization."""
    if export := slurm.streamed_export(path, settings, options):
        return export
    content = content_of(path)
    if sheet := read_binary(path, content, HEADINGS, options):
        return _sheet_export(sheet, settings)
    text = decode(path, content)
    del content
    if (document := json_in(path, text)) is not None:
        del text
        return _document_export(path, document, settings, options)
    return _text_export(path, text, settings, options)


def _document_export(path: Path, document: Any, settings: Settings, options: ReadOptions) -> Export:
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
    return _sheet_export(read_records(path, document, options), settings)


def _text_export(path: Path, text: str, settings: Settings, options: ReadOptions) -> Export:
    if slurm.is_sacct_text(text):
        return slurm.text_export(path, text, settings, options)
    refuse_headless(path, text)
    return _sheet_export(read_text(path, gpu_sections(text), HEADINGS, options), settings)


def _sheet_export(sheet: Sheet, settings: Settings) -> Export:
    """Read a sheet. If it needs options, the refusal names them all."""
    needs: dict[str, str] = {}
    while True:
        options = replace(sheet.options, **{option: STAND_INS[option] for option in needs})
        try:
            export = _recognised(sheet.copy(options), settings)
            if not needs:
                return export
        except InputError as error:
            if isinstance(error, MissingOptionError) and error.option not in needs:
                needs[error.option] = str(error)
                continue
            if not needs:
                raise
        raise InputError("\n".join(needs.values()))


def _recognised(sheet: Sheet, settings: Settings) -> Export:
    if slurm.is_sacct_sheet(sheet):
        return slurm.sheet_export(sheet, settings)
    if is_jobs(sheet):
        return jobs_export(sheet)
    if dcgm.is_dcgm_sheet(sheet):
        return dcgm.sheet_export(sheet)
    if is_samples(sheet):
        return samples_export(sheet)
    if is_demand(sheet):
        return demand_export(sheet, settings.services)
    raise InputError(
        f"{sheet.path}: is not a table of jobs (submitted, gpus, run_seconds), of demand (time, service, "
        f"gpus) or of utilization (time, busy). {sheet.list_headings()} If that is its header, say which "
        "column is which, like --column submitted=THEIRS."
    )
