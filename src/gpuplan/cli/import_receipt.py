"""What `gpuplan import` says of each file."""

from pathlib import Path

from gpuplan.ingest.export import Export
from gpuplan.storage.history import Changes

NOUNS = {"jobs": "job", "demand": "demand sample", "utilization": "utilization sample"}


def receipt(path: Path, export: Export, changes: Changes) -> list[str]:
    """A heading, then its points."""
    unchanged = len(export.table) - changes.new - changes.updated
    lines = [
        f"{path}: {_contents(export)}",
        f"Read as {export.format}.",
        *export.understood,
        f"Stored: {changes.new:,} new, {changes.updated:,} updated, {unchanged:,} unchanged.",
    ]
    if reasons := [f"{reason} ({count:,})" for reason, count in export.left_out.items() if count]:
        lines.append(f"Left out: {', '.join(reasons)}.")
    if export.bad_rows:
        lines.append(
            f"Not stored: {_counted(len(export.bad_rows), 'bad row')}. Mend and import the file again."
        )
    return lines


def _contents(export: Export) -> str:
    table = export.table
    if table.empty:
        return f"no {NOUNS[export.kind]}s."
    if export.kind == "jobs":
        jobs, times = int((~table.duplicated(["id", "submitted"])).sum()), table["submitted"]
        attempts = f" in {len(table):,} attempts" if jobs < len(table) else ""
        what = f"{_counted(jobs, 'job')}{attempts}, submitted"
    else:
        what, times = f"{_counted(len(table), NOUNS[export.kind])},", table["time"]
    return f"{what} from {times.min():%Y-%m-%d %H:%M} to {times.max():%Y-%m-%d %H:%M} UTC."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
