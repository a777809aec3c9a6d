"""Each team's past use of the cluster, which fades with a half-life."""

import math
from collections import Counter

from gpuplan.config.settings import Settings
from gpuplan.control.memory import Usage
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.teams import Team
from gpuplan.domain.units import DAY, HOUR


def record_usage(settings: Settings, usage: Usage, snapshot: Snapshot) -> Usage:
    """Charge for the time since the last cycle, and note what each team holds from now on."""
    half_life = settings.planning.usage_half_life_days * DAY
    kept = math.pow(0.5, max(snapshot.time - usage.time, 0) / half_life)
    decayed_hours = (1 - kept) * half_life / math.log(2) / HOUR
    held = Counter[str]()
    for attempt in snapshot.running:
        held[attempt.job.team] += attempt.gpus
    names = [team.name for team in settings.teams]
    used = {n: usage.gpu_hours.get(n, 0) * kept + usage.gpus.get(n, 0) * decayed_hours for n in names}
    return Usage(snapshot.time, used, {name: held[name] for name in names})


def teams_of(settings: Settings, usage: Usage) -> tuple[Team, ...]:
    return tuple(
        Team(team.name, team.quota, team.borrow, team.share, usage.gpu_hours.get(team.name, 0.0))
        for team in settings.teams
    )
