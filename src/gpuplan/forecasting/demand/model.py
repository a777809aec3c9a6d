"""What training leaves behind, and how it is stored."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpuplan.domain.errors import GpuplanError
from gpuplan.domain.units import Floats
from gpuplan.forecasting.boosting import lightgbm
from gpuplan.forecasting.demand.outlook import FEATURES, Outlook
from gpuplan.forecasting.demand.tails import ANCHORS, PRIOR, PRIOR_ANCHORS, all_levels

# The boosters weigh as much as the prior once they have seen this many days of a service.
PRIOR_DAYS = 14

FORMAT_VERSION = 1
MANIFEST = "demand.json"
BOOSTER_FILES = tuple(f"demand-p{level * 100:.0f}.txt" for level in ANCHORS)


@dataclass(frozen=True, slots=True, eq=False)
class Learned:
    """What was learned of one service, and from how many days."""

    tails: Floats
    days: int

    def __post_init__(self) -> None:
        if self.tails.shape != PRIOR.shape or not np.all(np.diff(self.tails) >= 0) or self.days < 0:
            raise ValueError("its tails are not quantiles")


@dataclass(frozen=True, slots=True, eq=False)
class DemandModel:
    """A booster for each of `ANCHORS`, shared by all services, and the tails of each service that it saw.

    For any other service it answers from the profile alone, with wide tails.
    """

    boosters: tuple[lightgbm.Booster, ...] = ()
    services: Mapping[str, Learned] = field(default_factory=dict)
    trained_with: Mapping[str, float | str] = field(default_factory=dict)

    def quantiles(self, service: str, outlook: Outlook) -> Floats:
        """GPUs wanted: a row for each of the outlook's periods, and a column for each level."""
        errors = all_levels(np.tile(PRIOR_ANCHORS, (len(outlook.lead), 1)), outlook.lead, PRIOR)
        if learned := self.services.get(service):
            predictions = [booster.predict(outlook.features, num_threads=1) for booster in self.boosters]
            boosted = all_levels(np.column_stack(predictions), outlook.lead, learned.tails)
            errors += learned.days / (learned.days + PRIOR_DAYS) * (boosted - errors)
        return np.maximum(outlook.centre[:, None] + errors * outlook.spread[:, None], 0) ** 2

    def parameters(self) -> dict[str, float | str]:
        trees = sum(booster.num_trees() for booster in self.boosters)
        return {**self.trained_with, "services": len(self.services), "trees": trees}

    def importance(self) -> dict[str, float]:
        """Each feature's share of the gain."""
        gains = sum(
            (booster.feature_importance("gain") for booster in self.boosters), np.zeros(len(FEATURES))
        )
        return dict(zip(FEATURES, (gains / (gains.sum() or 1)).tolist(), strict=True))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        texts = [booster.model_to_string().encode() for booster in self.boosters]
        for name, text in zip(BOOSTER_FILES, texts, strict=False):
            (folder / name).write_bytes(text)
        manifest = {
            "version": FORMAT_VERSION,
            "booster_sha256": [hashlib.sha256(text).hexdigest() for text in texts],
            "services": {
                name: {"tails": learned.tails.tolist(), "days": learned.days}
                for name, learned in self.services.items()
            },
            "trained_with": dict(self.trained_with),
        }
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "DemandModel":
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["version"] != FORMAT_VERSION:
                raise GpuplanError(
                    f"{folder}: the demand model has format {manifest['version']}, and this gpuplan reads "
                    f"{FORMAT_VERSION}. Upgrade gpuplan, or run `gpuplan retrain`."
                )
            return cls._from_manifest(folder, manifest)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise GpuplanError(
                f"{folder}: the demand model is missing or damaged ({error}). Run `gpuplan retrain`."
            ) from None

    @classmethod
    def _from_manifest(cls, folder: Path, manifest: dict[str, Any]) -> "DemandModel":
        services = {
            name: Learned(np.array(stored["tails"], np.float64), int(stored["days"]))
            for name, stored in manifest["services"].items()
        }
        files = zip(BOOSTER_FILES, manifest["booster_sha256"], strict=True) if services else ()
        boosters = tuple(_booster(folder / name, digest) for name, digest in files)
        return cls(boosters, services, dict(manifest["trained_with"]))


def _booster(path: Path, digest: str) -> lightgbm.Booster:
    text = path.read_bytes()
    # LightGBM can abort the whole process on a truncated file, so it must never see one.
    if hashlib.sha256(text).hexdigest() != digest:
        raise ValueError(f"{path.name} has changed since it was saved")
    return lightgbm.Booster(model_str=text.decode())
