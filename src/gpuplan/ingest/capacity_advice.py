"""Advice on services whose stored demand cannot be turned into GPUs, or looks wrong once it is."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.ingest.demand import MEASURES, RATES, in_gpus

BUSY_QUANTILE = 0.95
FEWEST_PAIRS = 3
NEAR = pd.Timedelta(minutes=30)
# A peak outside these multiples of `max_gpus` suggests a count read as a rate, or the reverse.
PLAUSIBLE = (0.02, 10)


class Advice(NamedTuple):
    """A problem with a service's stored demand, and how to fix it."""

    what: str
    fix: str


def capacity_advice(stored: pd.DataFrame, services: Sequence[ServiceSettings]) -> Iterator[Advice]:
    """Advise on each service whose samples cannot be used as they are. `stored` is in order of time.

    What one replica seems to serve is only ever suggested: the user confirms it in the settings.
    """
    stored = stored.reindex(columns=["time", "service", *MEASURES])
    configured = {service.name: service for service in services}
    for name, own in stored.groupby("service"):
        service = configured.get(str(name))
        rate = next((rate for rate in RATES if own[rate].gt(0).any()), None)
        gpus = in_gpus(own, services)
        if service is None:
            yield _unconfigured(str(name), own, rate)
        elif rate and gpus.isna().any():
            yield _uncalibrated(service, own, rate, int(gpus.isna().sum()))
        elif rate and (peak := gpus[own["gpus"].isna()].max()) > 0 and not _is_plausible(peak, service):
            yield Advice(
                f"{name}'s rates peak at {_figure(peak)} GPUs, and its max_gpus is {service.max_gpus}.",
                "Check its replica's capacity, and whether the file held counts or rates.",
            )


def _is_plausible(peak: float, service: ServiceSettings) -> bool:
    return PLAUSIBLE[0] <= peak / service.max_gpus <= PLAUSIBLE[1]


def _uncalibrated(service: ServiceSettings, own: pd.DataFrame, rate: str, unused: int) -> Advice:
    if observed := _observed_capacity(own, rate, service.replica_gpus):
        capacity, evidence = observed
    else:
        peak, replicas = own[rate].max(), service.max_gpus // service.replica_gpus
        capacity = peak / replicas
        evidence = (
            f"Its peak was {_figure(peak)} {_words(rate)}. If the {replicas} replicas of its max_gpus "
            f"served that, one serves at least {_figure(capacity)}. A load test may raise this lower bound."
        )
    return Advice(
        f"{service.name} has {unused:,} samples of {_words(rate)}, but no replica_{rate} to turn them "
        "into GPUs. They are stored but unused, and with no other demand it keeps its peak.",
        f"{evidence} To confirm it, add to the service {service.name}:\n\n"
        f"    replica_{rate}: {_figure(capacity)}\n",
    )


def _unconfigured(name: str, own: pd.DataFrame, rate: str | None) -> Advice:
    peak = own["gpus"].fillna(own["replicas"]).max()
    lines = [
        f"- name: {json.dumps(name, ensure_ascii=False)}",
        "  replica_gpus: 1  # The GPUs of one replica.",
        f"  max_gpus: {math.ceil(peak) if peak > 0 else 'FILL_IN'}  # Its GPUs at its peak.",
        "  swap_cap: 1  # The most GPUs that it may gain or give up in a step.",
    ]
    if rate and (observed := _observed_capacity(own, rate, 1)):
        lines.append(f"  replica_{rate}: {_figure(observed[0])}  # {observed[1]}")
    elif rate:
        remark = f"At least its peak, {_figure(own[rate].max())}, over the replicas that served it."
        lines.append(f"  replica_{rate}: FILL_IN  # {remark}")
    return Advice(
        f"The settings have no service {name!r}. Its samples are kept, unused until they have.",
        "Add it under services:\n\n" + "".join(f"    {line}\n" for line in lines),
    )


def _observed_capacity(own: pd.DataFrame, rate: str, replica_gpus: int) -> tuple[float, str] | None:
    """The rate for each replica at busy times, where replicas or GPUs are known at about the same time."""
    held = own[["time"]].assign(held=own["replicas"].fillna(own["gpus"] / replica_gpus)).dropna()
    rates = own[["time", rate]].dropna()
    pairs = pd.merge_asof(rates, held, on="time", tolerance=NEAR, direction="nearest")
    each = (pairs[rate] / pairs["held"])[(pairs["held"] > 0) & (pairs[rate] > 0)]
    if len(each) < FEWEST_PAIRS:
        return None
    busy = float(each.quantile(BUSY_QUANTILE))
    return busy, (
        f"In {len(each):,} samples with its size known, one replica served {_figure(each.median())} "
        f"{_words(rate)} at the median, and {_figure(busy)} at the {BUSY_QUANTILE * 100:.0f}th percentile."
    )


def _words(rate: str) -> str:
    return rate.replace("_per_", " a ")


def _figure(number: float) -> str:
    """Three digits, and no exponent, which YAML would read as text."""
    return np.format_float_positional(number, precision=3, fractional=False, trim="-")
