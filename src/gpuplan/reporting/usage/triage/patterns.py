"""The seven patterns. Their thresholds are rules of thumb, and the first that fits counts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpuplan.domain.units import MINUTE

POOR = 0.6
FEWEST_SAMPLES = 15
# Samples further apart may be means, in which pulses look steady.
FINE = 2.5 * MINUTE


class Pattern(NamedTuple):
    """`evidence` is filled in from an attempt's signs."""

    name: str
    cause: str
    remedy: str
    evidence: str
    fits: Callable[[pd.DataFrame], "pd.Series[bool]"]


def _poor(signs: pd.DataFrame) -> "pd.Series[bool]":
    return signs["working"] < POOR


def _on_and_off(signs: pd.DataFrame) -> "pd.Series[bool]":
    swings = (signs["peak"] - signs["trough"] >= 0.4) & (signs["trough"] < 0.25)
    return swings & (signs["duty"] < 0.7) & (signs["bursts"] >= 4) & (signs["interval"] <= 2 * FINE)


_LAGGING = "Stragglers or communication"
PATTERNS = (
    Pattern(
        "CPUs saturated while GPUs wait",
        "Preprocessing",
        "Preprocess the data once, ahead of the job, or ask for more CPUs.",
        "Its CPUs were {cpu:.0%} in use while its GPUs waited. They were {working:.0%} busy.",
        lambda s: _poor(s) & (s["cpu"] >= 0.9),
    ),
    Pattern(
        "One GPU lags",
        _LAGGING,
        "Compare the ranks' step times and shard sizes, and check the odd GPU's clock and link.",
        "Its busiest GPU averaged {most:.0%}, and its least busy {least:.0%}.",
        lambda s: s["most"] - s["least"] >= 0.3,
    ),
    Pattern(
        "More GPUs barely help",
        _LAGGING,
        "Run it on fewer GPUs, or accumulate gradients so that they communicate less often.",
        "It was {working:.0%} busy on {gpus:.0f} GPUs, and {on_fewer:.0%} in its runs on fewer.",
        lambda s: _poor(s) & (s["on_fewer"] - s["working"] >= 0.25),
    ),
    Pattern(
        "Spikes, then long gaps",
        "Synchronization or logging",
        "Log, evaluate and copy results to the CPU less often, then profile one gap.",
        "{bursts:.0f} spikes to {peak:.0%} took {duty:.0%} of the time, with gaps at {trough:.0%}.",
        lambda s: _on_and_off(s) & (s["duty"] < 0.25),
    ),
    Pattern(
        "Regular pulses",
        "Data loading",
        "Add data loader workers and prefetching, or copy the data to a local disk.",
        "It swung {bursts:.0f} times between {trough:.0%} and {peak:.0%}, every {cycle:.0f} s "
        "as seen in samples {interval:.0f} s apart.",
        lambda s: _on_and_off(s) & (s["irregularity"] < 0.8),
    ),
    Pattern(
        "Steady but low",
        "Small batches or kernels",
        "Raise the batch size, or fuse small kernels by compiling the model.",
        "It stayed at {working:.0%}, give or take {wobble:.0%}, in samples {interval:.0f} s apart.",
        lambda s: _poor(s) & (s["working"] > 0.05) & (s["wobble"] < 0.12) & (s["interval"] <= FINE),
    ),
    Pattern(
        "Idle before work begins",
        "Image pulls or downloads",
        "Keep the image, the weights and the data on the node, or fetch them in a job without GPUs.",
        "It was idle for its first {lead_minutes:.0f} minutes, and then {working:.0%} busy.",
        lambda s: (s["lead"] >= 10 * MINUTE) & (s["lead"] >= 0.15 * s["span"]),
    ),
    Pattern(
        "High utilization, little tensor activity",
        "Precision or inefficient kernels",
        "Use bf16 or TF32, and a fused attention kernel.",
        "It was {working:.0%} busy, but its tensor cores were active {tensor:.0%} of the time.",
        lambda s: (s["working"] >= POOR) & (s["tensor"] < 0.1 * s["working"]),
    ),
)
UNKNOWN = Pattern(
    "Not enough evidence",
    "Unknown",
    "Sample a run each second with nvidia-smi, and import the file.",
    "It was {busy:.0%} busy. Its {samples:.0f} samples a GPU, {interval:.0f} s apart, show no one pattern.",
    lambda s: s["busy"] < POOR,
)
VERDICTS = (*PATTERNS, UNKNOWN)


def diagnose(signs: pd.DataFrame) -> pd.DataFrame:
    """The poorly used attempts, each with its `verdict`: a position in `VERDICTS`."""
    enough = signs["samples"] >= FEWEST_SAMPLES
    fits = [*(pattern.fits(signs) & enough for pattern in PATTERNS), UNKNOWN.fits(signs)]
    verdict = np.select(fits, list(range(len(VERDICTS))), -1)
    return signs.assign(verdict=verdict, lead_minutes=signs["lead"] / MINUTE)[verdict >= 0]
