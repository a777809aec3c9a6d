"""When each pool's jobs are on record. At any other time, a GPU that nobody is known to hold is unknown.

- An imported file has data for the period that its jobs show, quiet days included, in the pools that they ran
  in.
- Jobs rebuilt from Prometheus have it for the times at which kube-state-metrics was scraped.
- gpuplan has it for every pool while it runs, in any mode.
- A connected Slurm's accounting has it also while gpuplan was off, and up to four weeks before its first
  start.
- Jobs that release 0.1 stored have it for the periods that they show.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np
import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.ingest.coverage import Covered, Span, covered_by_jobs, joined
from gpuplan.ingest.jobs import start_instants, to_instants
from gpuplan.integrations.real_cluster import OVERLAP, PAST
from gpuplan.model.units import WEEK, Instant
from gpuplan.reports.usage.gpu_shares import gpu_shares
from gpuplan.reports.usage.inputs import ReportData, pool_sizes
from gpuplan.storage.control import INSTALLATION, longest_silence

# Some spans of time, and the pools that they hold for.
Claim: TypeAlias = tuple[list[Span], Iterable[str]]

# Among jobs whose import was not recorded, a longer silence is taken for a gap between two exports.
LONGEST_QUIET_UNLISTED = WEEK


def covered(data: ReportData) -> dict[str, pd.DataFrame]:
    """For each pool, the spans `since` and `until` in which every job is on record, in time order."""
    settings, began, pools = data.settings, start_instants(data.jobs), pool_sizes(data.settings)
    runs = data.jobs[["manager", "pool", "ran_on", "submitted", "started", "run_seconds", "outcome"]]
    runs = runs.assign(since=began, until=began + runs["run_seconds"]).dropna(subset="until")
    seen = watched(data)
    claims: list[Claim] = [(list(zip(seen["since"], seen["until"], strict=True)), pools)]
    if data.synthetic:
        times = pd.concat([runs["since"], runs["until"], to_instants(data.demand["time"])])
        return _by_pool(settings, [*claims, ([(times.min(), times.max())] if len(times) else [], pools)])
    first_seen = seen["since"].min() if len(seen) else data.accounting_until or math.inf
    claims += [*(_claim(settings, each) for each in data.imported), *_read_from_slurm(data, runs, first_seen)]
    # Kubernetes shows only the past Jobs that nobody has deleted, which say nothing of the others.
    is_live = runs["manager"].isin(settings.managers) & (runs["until"] >= first_seen - PAST - OVERLAP)
    # Release 0.1 kept no list of imports, so its jobs have to show what their exports covered.
    if len(unlisted := _outside(settings, runs[~is_live], _by_pool(settings, claims))):
        claims.append(_claim(settings, covered_by_jobs(unlisted, LONGEST_QUIET_UNLISTED)))
    return _by_pool(settings, claims)


def watched(data: ReportData) -> pd.DataFrame:
    """The spans in which gpuplan ran, in any mode."""
    own = data.control[data.control["service"] == INSTALLATION]
    return joined(own[["since", "until"]], longest_silence(data.settings))


def _by_pool(settings: Settings, claims: Iterable[Claim]) -> dict[str, pd.DataFrame]:
    by_pool = defaultdict[str, list[Span]](list)
    for spans, pools in claims:
        for pool in set(pools):
            by_pool[pool] += spans
    return {pool: joined(by_pool[pool]) for pool in pool_sizes(settings)}


def _claim(settings: Settings, export: Covered) -> Claim:
    """An export may be of one partition or one cluster, so it speaks only for the pools that it names.

    A job whose pool is not known stands for all of its manager's.
    """
    pools = set[str]()
    for manager, recorded, node in export["places"]:
        if pool := gpu_shares(settings).of_node(node, recorded)[0]:
            pools.add(pool)
        else:
            own = settings.pools_of("kubernetes" if manager == "kubernetes" else "slurm")
            pools.update(own or pool_sizes(settings))
    return export["spans"], pools


def _read_from_slurm(data: ReportData, runs: pd.DataFrame, first_seen: Instant) -> Iterator[Claim]:
    """Its accounting is read without gaps, but may not reach as far back as it was asked."""
    if data.accounting_until:
        asked = first_seen - PAST
        first = runs["since"][(runs["manager"] == "slurm") & (runs["until"] >= asked)].min()
        if (since := max(float(np.fmin(first, first_seen)), asked)) < data.accounting_until:
            yield [(since, data.accounting_until)], data.settings.pools_of("slurm")


def _outside(settings: Settings, runs: pd.DataFrame, recorded: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """The runs that neither waited nor ran while their pool's jobs were on record."""
    pools, submitted = gpu_shares(settings).of_attempts(runs)["pool"], to_instants(runs["submitted"])
    is_inside = pd.Series(False, runs.index)
    for pool, spans in (*recorded.items(), ("", joined(pd.concat(recorded.values())))):
        following = np.append(spans["since"], np.inf)[np.searchsorted(spans["until"], submitted)]
        is_inside |= (pools == pool) & (following <= runs["until"])
    return runs[~is_inside]
