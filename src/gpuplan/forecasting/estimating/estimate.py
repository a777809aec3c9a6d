"""The answer: a time, a cost and the memory needed, for each size on each kind of GPU."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from gpuplan.domain.errors import InputError
from gpuplan.domain.problem import doublings
from gpuplan.domain.units import HOUR
from gpuplan.forecasting.estimating.basis import assumptions, statements
from gpuplan.forecasting.estimating.correction import Correction, Experience, Range
from gpuplan.forecasting.estimating.offers import Offer
from gpuplan.forecasting.estimating.work import Work
from gpuplan.forecasting.priors import fewest_gpus, needed_memory_gb
from gpuplan.forecasting.priors.sizing import EVERY_SIZE

FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class Inquiry:
    """Without `gpu_types` it is about every pool, and without `sizes` about the likely ones."""

    work: Work
    gpu_types: Sequence[str] = ()
    sizes: Sequence[int] = ()
    price: float | None = None
    team: str | None = None

    def __post_init__(self) -> None:
        for gpus in self.sizes:
            if not 1 <= gpus <= EVERY_SIZE[-1]:
                raise InputError(f"gpus: {gpus} is not from 1 to {EVERY_SIZE[-1]}.")


@dataclass(frozen=True, slots=True)
class Option:
    """A size that does not fit in memory has no time and no cost."""

    offer: Offer
    gpus: int
    memory_gb: float
    seconds: Range | None

    @property
    def cost(self) -> Range | None:
        price = self.offer.price
        return self.seconds.times(self.gpus * price / HOUR) if self.seconds and price is not None else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "pool": self.offer.pool,
            "gpu_type": self.offer.gpu_type,
            "gpu_memory_gb": self.offer.memory_gb,
            "price": self.offer.price,
            "gpus": self.gpus,
            "needed_memory_gb": self.memory_gb,
            "fits": self.seconds is not None,
            "seconds": self.seconds._asdict() if self.seconds else None,
            "cost": self.cost._asdict() if self.cost else None,
        }


@dataclass(frozen=True, slots=True)
class Estimate:
    work: Work
    options: Sequence[Option]
    currency: str | None
    experience: Experience | None
    basis: Sequence[str]
    warnings: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "kind": self.work.kind,
            "method": self.work.method,
            "given": {name: x for name, x in asdict(self.work.description).items() if x is not None},
            "assumed": assumptions(self.work),
            "currency": self.currency,
            "options": [option.to_dict() for option in self.options],
            "history": asdict(self.experience) if self.experience else None,
            "basis": list(self.basis),
            "warnings": list(self.warnings),
        }


def estimate(
    inquiry: Inquiry,
    offers: Sequence[Offer],
    correction: Correction,
    currency: str | None = None,
    warnings: Sequence[str] = (),
) -> Estimate:
    work = inquiry.work
    options = [
        _option(work, offer, gpus, correction)
        for offer in offers
        for gpus in sorted(set(inquiry.sizes)) or _likely_sizes(work, offer)
    ]
    basis = statements(work, correction, offers, inquiry.team)
    return Estimate(work, options, currency, correction.experience, basis, [*warnings, *_obstacles(options)])


def _likely_sizes(work: Work, offer: Offer) -> list[int]:
    """Up to eight, or four times the first that fits. Quantization gains nothing past that first."""
    fewest = fewest_gpus(work.kind, work.description, offer.memory_gb) or 1
    most = fewest if work.kind == "quantization" else max(8, 4 * fewest)
    return doublings(1, min(most, offer.gpus or EVERY_SIZE[-1]))


def _option(work: Work, offer: Offer, gpus: int, correction: Correction) -> Option:
    needed = needed_memory_gb(work.kind, work.description, gpus) or 0.0
    seconds = correction.factors.times(work.seconds(offer.gpu_type, gpus))
    return Option(offer, gpus, needed, seconds if needed <= offer.memory_gb else None)


def _obstacles(options: Sequence[Option]) -> list[str]:
    too_small = dict.fromkeys(o.offer for o in options if o.offer.gpus and o.gpus > o.offer.gpus)
    lines = [f"Pool '{offer.pool}' has only {offer.gpus} GPUs." for offer in too_small]
    if not any(option.seconds for option in options):
        lines.append("No size shown fits in memory. Try more or larger GPUs, a smaller batch or fewer bits.")
    return lines
