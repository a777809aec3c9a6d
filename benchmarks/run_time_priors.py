"""Fit the arithmetic priors to published runs, and judge them on runs left out of the fit.

GPUPLAN_REFERENCE_DATA=... python benchmarks/run_time_priors.py
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from sklearn.model_selection import LeaveOneGroupOut

from gpuplan.forecast.estimates.estimate import MEASURED_FACTOR
from gpuplan.forecast.priors.description import Description
from gpuplan.forecast.priors.memory import needed_memory_gb
from gpuplan.forecast.priors.run_time import (
    SECONDS_PER_BILLION,
    TrainingConstants,
    quantization_seconds,
    training_seconds,
)

ALGORITHMS = {
    "GPTQ": "gptq",
    "GPTQModel": "gptq",
    "AutoGPTQ": "gptq",
    "AWQ": "awq",
    "bitsandbytes nf4": "bitsandbytes",
}
OPTIONAL_GROUPS = {
    "the model's details": ["active_params_b", "variant", "base_bits", "lora_rank"],
    "the sequences": ["seq_len", "padding_free"],
    "the batch": ["batch_per_gpu"],
    "precision and kernels": ["precision", "fused_kernels", "gradient_checkpointing"],
    "sharding": ["sharding"],
}
# Round numbers, so that a fit which leaves a family out does not start from one that saw it.
FIRST_GUESS = TrainingConstants(150, 1, 1, 0.1, 0.1, 1)


def described(table):
    return table.assign(job=[Description.read(row) for row in table.to_dict("records")])


def training_log_errors(runs, constants):
    guesses = [training_seconds(job, gpus, constants) for job, gpus in zip(runs.job, runs.gpus, strict=True)]
    return np.log(guesses / runs.run_seconds.to_numpy())


def fit_training(runs):
    def errors(logs):
        return training_log_errors(runs, TrainingConstants(*np.exp(logs)))

    return TrainingConstants(
        *np.exp(least_squares(errors, np.log(FIRST_GUESS), loss="soft_l1", f_scale=0.1).x)
    )


def errors_on_unseen_families(runs):
    folds = LeaveOneGroupOut().split(runs, groups=runs.family)
    logs = [training_log_errors(runs.iloc[out], fit_training(runs.iloc[kept])) for kept, out in folds]
    return np.quantile(np.abs(np.expm1(np.concatenate(logs))), [0.5, 0.9])


def share_within_estimates_range(runs):
    """Of unseen families' runs, when the question gives no details."""
    asked = described(runs[["variant", "params_b", "tokens", "gpus", "run_seconds"]])
    folds = LeaveOneGroupOut().split(runs, groups=runs.family)
    logs = [training_log_errors(asked.iloc[out], fit_training(runs.iloc[kept])) for kept, out in folds]
    return np.mean(np.abs(np.concatenate(logs)) <= np.log(MEASURED_FACTOR))


def training(runs):
    median, p90 = errors_on_unseen_families(runs)
    print(f"Training, {len(runs)} runs, one family out: median error {median:.1%}, 90th percentile {p90:.1%}")
    print("  fitted to all:", {name: float(f"{x:.3g}") for name, x in fit_training(runs)._asdict().items()})
    for group, columns in OPTIONAL_GROUPS.items():
        errors = errors_on_unseen_families(described(runs.drop(columns=columns)))
        print(f"  refitted without {group}: {errors[0]:.1%}, {errors[1]:.1%}")
    print(f"  within the range of an estimate without details: {share_within_estimates_range(runs):.1%}")
    return median <= 0.15 and p90 <= 0.55


def fit_quantization(runs):
    """Each algorithm's geometric mean pace. One with no timing gets the mean of all."""
    no_pace = dict.fromkeys(SECONDS_PER_BILLION, 0.0)
    quantizing = 60 * runs.minutes - [quantization_seconds(job, no_pace) for job in runs.job]
    paces = np.log(quantizing / runs.params_b)
    return np.exp(paces.groupby(runs.algorithm).mean().reindex(list(no_pace)).fillna(paces.mean())).to_dict()


def quantization(runs):
    guesses = [quantization_seconds(job, fit_quantization(runs.drop(row))) for row, job in runs.job.items()]
    close = np.abs(np.log2(guesses / (60 * runs.minutes))) <= 1
    print(f"Quantization, one row out: {close.sum()} of {len(runs)} within a factor of two")
    print("  fitted to all:", {name: round(pace, 1) for name, pace in fit_quantization(runs).items()})
    return close.mean() >= 0.8


def memory(runs, swift):
    """Nothing is fitted here. The second table gives only a cap on the sequence length, which is used."""
    fitting = sum(
        needed_memory_gb("training", job, gpus) <= 80 for job, gpus in zip(runs.job, runs.gpus, strict=True)
    )
    print(f"Memory: {fitting} of {len(runs)} runs that did fit in 80 GB are forecast to fit")
    swift = swift.assign(gb=pd.to_numeric(swift.memory_gib, errors="coerce")).dropna(subset="gb")
    swift = swift.assign(
        params_b=swift.model.str.extract(r"-([\d_]+)b")[0].str.replace("_", "."),
        base_bits=swift.base_precision.str.extract(r"int(\d)")[0],
        variant=swift.method,
        seq_len=swift.max_length,
        batch_per_gpu=swift.batch,
        precision="bf16",
    )
    ratios = [needed_memory_gb("training", job, 1) for job in described(swift).job] / swift.gb
    low, median, high = ratios.quantile([0.1, 0.5, 0.9])
    print(
        f"  forecast / measured, {len(swift)} runs: median {median:.2f}, middle 80% {low:.2f} to {high:.2f}"
    )
    print("  median by cap on length:", ratios.groupby(swift.max_length).median().round(2).to_dict())


def main():
    if not os.environ.get("GPUPLAN_REFERENCE_DATA"):
        return print("Skipped: set GPUPLAN_REFERENCE_DATA to the folder with the public data.")
    folder = Path(os.environ["GPUPLAN_REFERENCE_DATA"]) / "data" / "run-times"
    runs = described(pd.read_csv(folder / "finetune_runs.csv"))
    timings = pd.read_csv(folder / "quantization_times.csv")
    timings = described(
        timings.assign(algorithm=timings.algorithm.map(ALGORITHMS)).dropna(subset="algorithm")
    )
    met = [training(runs), quantization(timings)]
    memory(runs, pd.read_csv(folder / "ms_swift_throughput.csv"))
    return None if all(met) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
