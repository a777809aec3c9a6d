"""Each team's past use of the cluster, which fades with time and weights its jobs' cost of waiting."""

import math
from collections import Counter

from gpuplan.config.settings import Settings
from gpuplan.model.cluster import Team
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import DAY, HOUR
from gpuplan.scheduler.state import TeamUsage


def record_usage(settings: Settings, usage: TeamUsage, snapshot: Snapshot) -> TeamUsage:
    """Add the time since the last cycle to each team's fading use, and note what it holds from now on."""
    half_life = settings.planning.usage_half_life_days * DAY
    kept = math.pow(0.5, max(snapshot.time - usage.time, 0) / half_life)
    decayed_hours = (1 - kept) * half_life / math.log(2) / HOUR
    held = Counter[str]()
    for attempt in snapshot.running:
        held[attempt.job.team] += attempt.gpus
    names = [team.name for team in settings.teams]
    used = {n: usage.gpu_hours.get(n, 0) * kept + usage.gpus.get(n, 0) * decayed_hours for n in names}
    return TeamUsage(snapshot.time, used, {name: held[name] for name in names})


def teams_with_usage(settings: Settings, usage: TeamUsage) -> tuple[Team, ...]:
    return tuple(
        Team(team.name, team.quota, team.borrow, team.share, usage.gpu_hours.get(team.name, 0.0))
        for team in settings.teams
    )
