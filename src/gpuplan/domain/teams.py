"""Teams: how many GPUs each may hold, and how its past use weighs on its jobs."""

import math
from collections.abc import Collection
from dataclasses import dataclass

LEAST_WEIGHT = 0.25


@dataclass(frozen=True, slots=True)
class Team:
    """It is owed `quota` GPUs and may `borrow` more. `used` is its past GPU-hours, decayed."""

    name: str
    quota: int | None = None
    borrow: int = 0
    share: float = 1.0
    used: float = 0.0

    @property
    def most_gpus(self) -> float:
        return math.inf if self.quota is None else self.quota + self.borrow

    def borrowed(self, gpus: int) -> int:
        """How many of these lie above its quota."""
        return 0 if self.quota is None else max(0, gpus - self.quota)


def fair_weights(teams: Collection[Team]) -> dict[str, float]:
    """1 for a team that has used its share, 2 if it has used nothing, and half for each share beyond."""
    shares, used = sum(team.share for team in teams), sum(team.used for team in teams)
    if not used:
        return dict.fromkeys((team.name for team in teams), 1.0)
    return {t.name: max(math.pow(2, 1 - t.used / used * shares / t.share), LEAST_WEIGHT) for t in teams}
