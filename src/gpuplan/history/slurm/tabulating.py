"""The accounting as a job table, with a reason for each record that is left out."""

from collections import Counter
from dataclasses import replace

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.history.description import warning_about
from gpuplan.history.jobs import job_table
from gpuplan.history.siting import Siting
from gpuplan.history.slurm.accounting import Accounting, attempts
from gpuplan.history.slurm.marks import unmarked
from gpuplan.history.slurm.notation import tasks_in
from gpuplan.history.slurm.records import Record
from gpuplan.history.slurm.rows import Fault
from gpuplan.history.slurm.submissions import attempt_of, submission_of

# A table holds a job in a tenth of the memory that its objects take.
JOBS_AT_ONCE = 20_000


class Tabulation:
    """`withdrawn` has the id and the submission of each job that ended before it ran."""

    def __init__(self, accounting: Accounting, settings: Settings) -> None:
        self._settings, self._siting = settings, Siting(settings, "slurm")
        self.exported = max(map(_last_moment, accounting.records), default=0.0)
        self.clusters = sorted({record.cluster for record in accounting.records if record.gpus})
        self.left_out = Counter({"job steps": accounting.steps, "repeats": accounting.repeats})
        self.faults = list(accounting.faults)
        self.withdrawn: list[tuple[str, Instant]] = []
        self.warnings: list[str] = []
        self.unpooled = self.arrays = 0
        self._tables: list[pd.DataFrame] = []
        self._ran: list[Attempt] = []
        self._waiting: list[Submission] = []
        self._first_cluster: dict[tuple[str, Instant | None], str] = {}
        for record, number in attempts(accounting.records):
            try:
                self._add(record, number)
            except ValueError as error:
                self.faults.append(Fault(record.row, str(error)))
            if len(self._ran) + len(self._waiting) >= JOBS_AT_ONCE:
                self._flush()
        self._flush()

    def table(self) -> pd.DataFrame:
        return pd.concat(self._tables).sort_values("submitted", kind="stable", ignore_index=True)

    def _add(self, record: Record, number: int) -> None:
        if record.gpus and (warning := warning_about(record.id, unmarked(record.comment)[0])):
            self.warnings.append(warning)
        if not record.gpus:
            self.left_out["jobs without GPUs"] += 1
        elif not record.submitted:
            raise ValueError("has no Submit time")
        elif record.started:
            self._add_run(self._told_apart(record), number)
        elif record.outcome == "completed":
            raise ValueError("completed, but has no Start time")
        elif record.outcome:
            self.left_out["jobs cancelled before they ran"] += 1
            self.withdrawn += [(task, record.submitted) for task in tasks_in(record.id)]
        elif number:
            self.left_out["waits of jobs that have already run"] += 1
        else:
            job = submission_of(self._told_apart(record), self._siting, self._settings)
            self._waiting += [replace(job, id=task) for task in tasks_in(job.id)]
            self.arrays += "[" in job.id

    def _add_run(self, record: Record, number: int) -> None:
        if record.outcome and not record.ended:
            raise ValueError("has ended, but has no End time")
        attempt = attempt_of(record, number, self._siting, self._settings)
        if not record.outcome:  # A file may join several exports, so a job's own age is the best guide.
            seen = self.exported if record.elapsed is None else attempt.started + record.elapsed
            attempt = replace(attempt, ended=seen)
        self._ran.append(attempt)
        self.unpooled += bool(self._siting.pools and attempt.nodes and not attempt.job.pools)

    def _told_apart(self, record: Record) -> Record:
        """The history knows a job by its id and its submission, which two clusters' jobs may share."""
        if len(self.clusters) > 1:
            first = self._first_cluster.setdefault((record.id, record.submitted), record.cluster)
            if first != record.cluster:
                return record._replace(id=f"{record.cluster}/{record.id}")
        return record

    def _flush(self) -> None:
        self._tables.append(job_table(self._ran, self._waiting, self.exported))
        self._ran, self._waiting = [], []


def _last_moment(record: Record) -> Instant:
    """The export was made no earlier than this."""
    running_until = record.started and record.started + (record.elapsed or 0)
    return record.ended or running_until or record.submitted or 0.0
