"""Replaying a case under several policies, and writing what happened."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from gpuplan.domain.errors import InputError
from gpuplan.domain.units import iso
from gpuplan.replay.case import Case
from gpuplan.replay.clock import simulate
from gpuplan.replay.findings import contention, describe_contention, describe_fidelity, fidelity
from gpuplan.replay.foresight import Blind, Learned
from gpuplan.replay.policies import BASELINES, CONTENDERS, choose
from gpuplan.reporting.figures import Figures, figures
from gpuplan.reporting.replay_files import write_allocations, write_forecasts
from gpuplan.reporting.replay_page import write_replay_page
from gpuplan.reporting.trace import Trace

SUMMARY_VERSION = 1
FILES = ("allocations.csv", "forecasts.csv", "summary.json", "report.html")


@dataclass(frozen=True, slots=True)
class Comparison:
    """`figures` are by the policy's title."""

    findings: Sequence[str]
    figures: Mapping[str, Figures]


def run_replay(
    case: Case,
    out: Path,
    policies: Sequence[str] = (),
    on_progress: Callable[[str, float], None] = lambda _title, _share: None,
) -> Comparison:
    """The allocations and forecasts written are those of the first policy."""
    names = choose(policies)
    case.require_jobs()
    make_folder(out, FILES)
    traces = {name: _replay(case, name, name == names[0], on_progress) for name in names}
    judged = {name: figures(trace) for name, trace in traces.items()}
    contended = contention(case, judged["fifo"])
    findings = [describe_contention(contended, judged["fifo"])]
    if faithful := fidelity(case, {name: judged[name] for name in BASELINES}):
        gain = judged[faithful.baseline].mean_wait_hours - judged[names[0]].mean_wait_hours
        findings.append(describe_fidelity(faithful, CONTENDERS[faithful.baseline].title, gain))
    findings += case.notes
    summary = {
        "version": SUMMARY_VERSION,
        "start": iso(case.start),
        "end": iso(case.end),
        "policy": names[0],
        "findings": findings,
        "contention": asdict(contended),
        "fidelity": faithful and asdict(faithful),
        "policies": {name: asdict(found) for name, found in judged.items()},
    }
    titled = {CONTENDERS[name].title: found for name, found in judged.items()}
    allocations, forecasts, summary_file, report = (out / name for name in FILES)
    with _writing(out):
        write_allocations(traces[names[0]], allocations)
        write_forecasts(traces[names[0]], forecasts)
        summary_file.write_text(json.dumps(summary, indent=2), encoding="utf-8")
        write_replay_page(dict(zip(titled, traces.values(), strict=True)), titled, findings, report)
    return Comparison(findings, titled)


def make_folder(out: Path, files: Sequence[str] = ()) -> None:
    """Before the work, so that a bad path does not waste it."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: {out} cannot be a folder ({error.strerror}). Name another.") from None
    with _writing(out):
        TemporaryFile(dir=out).close()
        for name in files:
            if (out / name).exists():
                (out / name).open("a").close()


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = error.filename if error.filename and Path(error.filename).exists() else out
        raise InputError(
            f"--out: {path} cannot be written ({error.strerror or error}). Fix that, or name another folder."
        ) from None


def _replay(case: Case, name: str, needs_forecasts: bool, on_progress: Callable[[str, float], None]) -> Trace:
    contender = CONTENDERS[name]
    foresight = contender.foresight(case)
    if needs_forecasts and isinstance(foresight, Blind):
        foresight = Learned(case)
    return simulate(case, contender.policy(case), foresight, partial(on_progress, contender.title))
