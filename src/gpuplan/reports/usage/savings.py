"""What gpuplan's lending earned in a period, and what it cost. Only time in which it applied counts.

A service counts only while it has `apply: true`. Nothing is credited for time in shadow mode, paused or
released, for a long silence between two cycles, for imported history, or for time under release 0.1.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

from gpuplan.config.services import ServiceSettings
from gpuplan.ingest.jobs import start_instants, to_instants
from gpuplan.model.services import DemandSample, Holding, coverage
from gpuplan.model.units import HOUR, MINUTE, Instant
from gpuplan.model.wording import counted
from gpuplan.reports.formatting import span
from gpuplan.reports.usage.allocations import allocations
from gpuplan.reports.usage.gpu_shares import gpu_shares
from gpuplan.reports.usage.inputs import ReportData, cost_of, is_within, sample_ends
from gpuplan.reports.usage.usage_table import lost_from
from gpuplan.storage.control import INSTALLATION


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class ServiceSavings(_Stored):
    """One service, over the hours in which gpuplan scaled it. None means unknown.

    Of the GPU-hours that it freed, jobs used those `lent`, and the `unused` rest earned nothing.
    """

    service: str
    applied_hours: float
    lent_gpu_hours: float
    worth: float | None
    unused_gpu_hours: float
    wanted_gpu_hours: float | None
    unserved_gpu_hours: float | None


class WaitComparison(_Stored):
    """The real waits of the jobs submitted while gpuplan applied, beside a replay of them under `baseline`.

    Jobs that still wait, or that the baseline could never run, are `left_out` of both. So are those
    that an operator `held` or had to approve, which are counted apart.

    `check` says how near the same replay came to the real waits before gpuplan applied.
    """

    start: Instant
    end: Instant
    jobs: int
    left_out: int
    baseline: str
    mean_hours: float
    p90_hours: float
    max_hours: float
    baseline_mean_hours: float
    baseline_p90_hours: float
    baseline_max_hours: float
    check: str
    is_doubtful: bool
    notes: tuple[str, ...] = ()
    held: int = 0


class Figure(NamedTuple):
    """A headline figure in words. What is measured on the simulated cluster is `synthetic`."""

    name: str
    text: str
    basis: Literal["measured", "simulated", "synthetic"]
    remark: str


class Savings(_Stored):
    """A period's savings. Its hours are split into those applied, those only watched, and the rest."""

    start: Instant
    end: Instant
    currency: str
    synthetic: bool
    applied_hours: float
    shadow_hours: float
    services: tuple[ServiceSavings, ...]
    lost_gpu_hours: float
    waits: WaitComparison | None = None

    @property
    def basis(self) -> Literal["measured", "synthetic"]:
        return "synthetic" if self.synthetic else "measured"

    @property
    def lent_gpu_hours(self) -> float:
        return sum(service.lent_gpu_hours for service in self.services)

    @property
    def unused_gpu_hours(self) -> float:
        return sum(service.unused_gpu_hours for service in self.services)

    @property
    def worth(self) -> float | None:
        """Unknown if any part is, since the rest would pass for the whole."""
        return _total([service.worth for service in self.services])

    @property
    def unserved_gpu_hours(self) -> float | None:
        return _total([service.unserved_gpu_hours for service in self.services])

    def figures(self) -> list[Figure]:
        """The headline figures. There are none if gpuplan never applied in the period."""
        figures = self._lending_figures() if self.services else []
        if self.lost_gpu_hours:
            lost = f"{self.lost_gpu_hours:,.1f} GPU-hours"
            figures.append(Figure("Work lost", lost, self.basis, "by stopped jobs, and not deducted"))
        if waits := self.waits:
            real, replayed = (span(hours * HOUR) for hours in (waits.mean_hours, waits.baseline_mean_hours))
            same = f"of the same jobs under {waits.baseline}" + "; do not rely on it" * waits.is_doubtful
            apart = {"still waiting or too large": waits.left_out, "that waited for an operator": waits.held}
            listed = " and ".join(f"{count:,} {why}" for why, count in apart.items() if count)
            others = f", leaving out {listed}" * bool(listed)
            figures.append(Figure("Mean wait", real, self.basis, f"of {counted(waits.jobs, 'job')}{others}"))
            figures.append(Figure("Baseline's mean wait", replayed, "simulated", same))
        return figures

    def credited(self) -> str:
        """A sentence on which of the period's hours count."""
        if not self.applied_hours:
            why = "was in shadow mode or paused" if self.shadow_hours else "has no record of applying"
            return f"Nothing is credited to gpuplan, which {why} in this period."
        hours = (self.end - self.start) / HOUR
        unwatched = max(hours - self.applied_hours - self.shadow_hours, 0)
        return (
            f"gpuplan applied for {self.applied_hours:,.1f} of the period's {hours:,.1f} hours. Nothing is "
            f"credited for the rest: {self.shadow_hours:,.1f} in shadow mode or paused, and {unwatched:,.1f} "
            "with no record."
        )

    def _lending_figures(self) -> list[Figure]:
        worth, unserved = ("unknown", "a pool has no price"), ("unknown", "a service has no demand on record")
        if self.worth is not None:
            worth = f"{self.worth:,.0f} {self.currency}", "at the price of the lent GPUs' pool"
        if (missed := self.unserved_gpu_hours) is not None:
            wanted = sum(service.wanted_gpu_hours or 0 for service in self.services)
            unserved = f"{missed / (wanted or 1):.2%}", f"{missed:,.1f} of {wanted:,.1f} GPU-hours wanted"
        unused = f"beside {self.unused_gpu_hours:,.1f} that were freed but that no job used"
        return [
            Figure("Lent", f"{self.lent_gpu_hours:,.1f} GPU-hours", self.basis, unused),
            Figure("Worth", worth[0], self.basis, worth[1]),
            Figure("Demand unserved", unserved[0], self.basis, unserved[1]),
        ]


def measure_savings(data: ReportData, waits: WaitComparison | None = None) -> Savings:
    """The period's savings, as measured. `waits` takes a replay, so it comes from `baseline_waits`."""
    applied, services = data.spans(INSTALLATION), data.settings.services
    scaled = [(service, spans) for service in services if len(spans := data.spans(service.name))]
    return Savings(
        start=data.start,
        end=data.end,
        currency=data.settings.currency,
        synthetic=data.synthetic,
        applied_hours=applied["hours"].sum(),
        shadow_hours=data.spans(INSTALLATION, applied=False)["hours"].sum(),
        services=tuple(_service_savings(data, service, spans) for service, spans in scaled),
        lost_gpu_hours=_lost_gpu_hours(data, applied) if len(applied) else 0,
        waits=waits,
    )


def _service_savings(data: ReportData, service: ServiceSettings, spans: pd.DataFrame) -> ServiceSavings:
    share = gpu_shares(data.settings).of_pool(service.pool)
    costs = cost_of(data.settings, pd.Series(service.pool, spans.index), spans["since"], spans["until"])
    worth = float(spans["lent"] @ costs) * share
    wanted, unserved = _wanted_and_unserved(data, service, spans) or (None, None)
    return ServiceSavings(
        service=service.name,
        applied_hours=spans["hours"].sum(),
        lent_gpu_hours=spans["lent"] @ spans["hours"] * share,
        worth=None if np.isnan(worth) else worth,
        unused_gpu_hours=(spans["freed"] - spans["lent"]).clip(lower=0) @ spans["hours"] * share,
        wanted_gpu_hours=wanted and wanted * share,
        unserved_gpu_hours=unserved and unserved * share,
    )


def _wanted_and_unserved(
    data: ReportData, service: ServiceSettings, spans: pd.DataFrame
) -> tuple[float, float] | None:
    """Demand up to the peak, and the part of it that warm replicas did not cover, where demand is known."""
    demand = data.demand[data.demand["service"] == service.name].sort_values("time")
    times = np.asarray(to_instants(demand["time"]), np.float64)
    known = pd.DataFrame({"since": times, "until": sample_ends(times, data.settings.step_seconds)})
    edges = np.unique(np.concatenate([spans["since"], spans["until"], known["since"], known["until"]]))
    edges = edges[is_within(spans, edges) | np.isin(edges, spans["until"])]
    counts = is_within(spans, edges) & is_within(known, edges)
    if not counts.any():
        return None
    peaks = spans["peak"].to_numpy()[np.searchsorted(spans["since"], edges, side="right") - 1]
    gpus = np.minimum(demand["gpus"].to_numpy()[np.searchsorted(times, edges, side="right") - 1], peaks)
    samples = [DemandSample(time, service.name, n) for time, n in zip(edges, gpus * counts, strict=True)]
    changes = spans[spans["placed"].diff() != 0]
    holdings = [Holding(at, {"": int(n)}) for at, n in zip(changes["since"], changes["placed"], strict=True)]
    covered = coverage(holdings, samples, service.warmup_minutes * MINUTE, edges[0], edges[-1])
    return covered.gpu_seconds(covered.wanted) / HOUR, covered.gpu_seconds(covered.unmet) / HOUR


def _lost_gpu_hours(data: ReportData, applied: pd.DataFrame) -> float:
    """The bill's lost work, of the attempts that were stopped while gpuplan applied."""
    jobs = data.jobs[is_within(applied, start_instants(data.jobs) + data.jobs["run_seconds"])]
    stopped = jobs[jobs["outcome"] == "preempted"]
    held = allocations(replace(data, jobs=stopped)).join(lost_from(data, stopped).rename("lost"))
    lost = np.clip(held["lost"].to_numpy(), held["start"].to_numpy(), held["end"].to_numpy())
    return float(held["gpus"] @ (held["end"] - lost)) / HOUR


def _total(parts: list[float | None]) -> float | None:
    return None if None in parts else sum(filter(None, parts))
