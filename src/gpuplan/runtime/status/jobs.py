"""Each job that runs or waits, as the last cycle left it."""

from dataclasses import asdict

from gpuplan.domain.units import iso
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.reporting.status import BackoffView, JobState, JobView, StartRange
from gpuplan.runtime.status.steps import planned_runs, steps_as_times, time_of
from gpuplan.storage.state import Mode, State

OBSERVED = "gpuplan only observes it: its cluster manager decides when it starts."
WOULD_START = "gpuplan would start it now, but in shadow mode it changes nothing."


def job_view(job: Submission, state: JobState, **known: object) -> JobView:
    said = {key: str(job.description[key]) for key in ("name", "user") if key in job.description}
    given = {key: getattr(job, key) for key in ("id", "team", "queue", "gpus", "submitted")}
    return JobView.model_validate({**given, **said, "state": state, **known})


class LiveJobs:
    """The snapshot is from before the cycle's actions, which only in apply mode have happened since."""

    def __init__(self, state: State, mode: Mode) -> None:
        self._basis, self._mode = state.basis, mode
        self._runs = {run.id: run for run in planned_runs(state)}
        self._explanation = state.plan.explanation
        self._in_times = steps_as_times(state.basis)

    def all(self) -> list[JobView]:
        """Those that run, soonest end first; then those that wait, soonest start first."""
        snapshot = self._basis.snapshot
        jobs = [*map(self._running, snapshot.running), *map(self._waiting, snapshot.waiting)]
        return sorted(jobs, key=_place)

    def _running(self, attempt: Attempt) -> JobView:
        job, is_applied = attempt.job, self._mode == "apply"
        run = self._runs.get(job.id)
        was_stopped = run is None or run.start > self._basis.step_start
        if is_applied and (was_stopped or job.id in self._basis.snapshot.stuck):
            return self._waiting(job)
        reason = self._basis.snapshot.stuck.get(job.id)
        if was_stopped:
            run, reason = None, "gpuplan would stop it now, but in shadow mode it changes nothing."
        elif run and run.stopped:
            reason = f"The plan stops it at {iso(run.end)}."
        where = {"gpus": attempt.gpus, "nodes": attempt.nodes, "started": attempt.started}
        return self._view(job, "running", **where, end=run and run.end, reason=reason)

    def _waiting(self, job: Submission) -> JobView:
        now, run = self._basis.snapshot.time, self._runs.get(job.id)
        backoff = self._basis.memory.backoffs.get(job.id)
        if backoff and backoff.until > now:
            reason = f"It did not start, and is tried again from {iso(round(backoff.until))}."
            return self._view(job, "backed_off", start=self._start(job), reason=f"{reason} {backoff.reason}")
        end = run and run.end
        if not job.managed:
            return self._view(job, "waiting", start=self._start(job), end=end, reason=OBSERVED)
        if run is None or run.start > self._basis.step_start:
            reason = self._in_times(self._explanation.reasons.get(job.id, ""))
            return self._view(job, "waiting", start=self._start(job), end=end, reason=reason or None)
        if self._mode == "shadow":
            start = StartRange(earliest=now, expected=now, latest=now)
            return self._view(job, "waiting", start=start, end=end, reason=WOULD_START)
        gpus = sum(run.nodes.values())
        return self._view(job, "starting", gpus=gpus, nodes=run.nodes, started=now, end=end)

    def _start(self, job: Submission) -> StartRange | None:
        promise, step = self._basis.memory.promises.get(job.id), self._explanation.starts.get(job.id)
        if promise is None or step is None:
            return None
        earliest = max(promise.earliest, job.ready, self._basis.snapshot.time)
        expected = max(time_of(self._basis, step), earliest)
        return StartRange(earliest=earliest, expected=expected, latest=max(promise.latest, expected))

    def _view(self, job: Submission, state: JobState, **known: object) -> JobView:
        backoff = self._basis.memory.backoffs.get(job.id)
        control = self._mode if job.managed else "observed"
        told = BackoffView(**asdict(backoff)) if backoff else None
        return job_view(job, state, control=control, backoff=told, **known)


def _place(job: JobView) -> tuple[bool, bool, float]:
    waits = job.started is None
    time = (job.start.expected if job.start else None) if waits else job.end
    return waits, time is None, time or job.submitted
