"""How wide a range is: the further a question lies from the runs that were measured, the wider."""

import math
from dataclasses import dataclass

from gpuplan.forecast.priors.gpus import GPUS, Gpu

# How far off the arithmetic is taken to run, as a power of the factor by which a question is beyond the runs.
# The powers are assumed, and were not fitted.
_HARDWARE_POWER = 0.4
_MODEL_POWER = 0.2
_CLUSTER_POWER = 0.15
# However alike its figures are, a GPU that was not measured counts as this far from one that was.
_LEAST_APART = math.log(2)
_NEGLIGIBLE = 0.02


@dataclass(frozen=True, slots=True)
class Measured:
    """The GPUs, the smallest and largest models, and the largest job among the runs behind an estimate."""

    gpus: tuple[Gpu, ...]
    params_b: tuple[float, float]
    most_gpus: int

    def doubts(self, gpu: Gpu, params_b: float, gpus: int) -> dict[str, float]:
        """The log of a factor of doubt, for each way in which a question lies beyond these runs."""
        smallest, largest = self.params_b
        doubts = {
            "GPU type": _HARDWARE_POWER * min(_distance(gpu, measured) for measured in self.gpus),
            "model's size": _MODEL_POWER * math.log(max(smallest / params_b, params_b / largest)),
            "number of GPUs": _CLUSTER_POWER * math.log(gpus / self.most_gpus),
        }
        return {cause: doubt for cause, doubt in doubts.items() if doubt > _NEGLIGIBLE}


def widened(factor: float, doubts: dict[str, float]) -> float:
    """A range's factor with these doubts added. They are independent, so their logs add in quadrature."""
    return math.exp(math.hypot(math.log(factor), *doubts.values()))


def _distance(gpu: Gpu, measured: Gpu) -> float:
    if gpu == measured:
        return 0.0
    return math.hypot(
        _LEAST_APART,
        math.log(gpu.teraflops / measured.teraflops),
        math.log(gpu.memory_gb_per_second / measured.memory_gb_per_second),
        math.log(gpu.link_gb_per_second / measured.link_gb_per_second) / 2,
    )


def _of(*names: str) -> tuple[Gpu, ...]:
    return tuple(GPUS[name] for name in names)


# The runs that each formula was fitted to. The benchmarks check that these are their extents.
FITTED_TO = {
    "training": Measured(_of("a100"), (1.1, 69), 8),
    "quantization": Measured(_of("a100"), (1.7, 176), 4096),  # More GPUs change nothing.
    "batch_inference": Measured(
        _of("a100", "b200", "gb200", "gh200", "h100", "h200", "l40s", "rtx-pro-6000"), (6.1, 671.0), 8
    ),
}
