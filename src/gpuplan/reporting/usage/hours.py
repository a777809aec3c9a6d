"""The jobs' attempts, cut to the period, each with its owner and its cost."""

from functools import lru_cache
from typing import Any

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.domain.units import HOUR
from gpuplan.history.jobs import start_instants
from gpuplan.reporting.usage.parts import Evidence
from gpuplan.reporting.usage.prices import cost_of, pool_sizes

UNATTRIBUTED = "(unattributed)"


def attempts(evidence: Evidence) -> pd.DataFrame:
    """The job table's rows that ran in the period, under their own index.

    Adds `start` and `end` in seconds, `gpu_hours`, `project` and `cost`. `pool` is "" where it is not known.
    """
    return _attempts(evidence).copy(deep=False)


@lru_cache(maxsize=1)
def _attempts(evidence: Evidence) -> pd.DataFrame:
    settings, jobs = evidence.settings, evidence.jobs
    began = start_instants(jobs)
    start, end = began.clip(lower=evidence.start), (began + jobs["run_seconds"]).clip(upper=evidence.end)
    ran = jobs.assign(start=start, end=end)[end > start]
    pool = _pools(settings, ran)
    return ran.assign(
        gpu_hours=ran["gpus"] * (ran["end"] - ran["start"]) / HOUR,
        pool=pool,
        team=_teams(settings, ran),
        project=_text(ran, "project").fillna(_text(ran, "account")).fillna(UNATTRIBUTED),
        kind=_text(ran, "kind").fillna("unknown"),
        cost=ran["gpus"] * cost_of(settings, pool, ran["start"], ran["end"]),
    )


def _pools(settings: Settings, jobs: pd.DataFrame) -> "pd.Series[str]":
    pools = list(pool_sizes(settings))
    if len(pools) == 1:
        return pd.Series(pools[0], jobs.index, dtype="str")
    first_node = jobs["ran_on"].str.replace(r"[= ].*", "", regex=True)
    of_node = first_node.map({node.name: node.pool for node in settings.cluster_nodes()}).astype("str")
    return of_node.fillna(jobs["pool"].where(jobs["pool"].isin(pools))).fillna("")


def _teams(settings: Settings, jobs: pd.DataFrame) -> "pd.Series[str]":
    """An export names an account or a namespace, in a column of that name or in `team`."""
    accounts = {account: team.name for team in settings.teams for account in team.accounts}
    spaces = {space: team.name for team in settings.teams for space in team.namespaces}
    said, account, space = (_text(jobs, column) for column in ("team", "account", "namespace"))
    mapped = said.map(accounts | spaces).where(jobs["manager"] == "kubernetes", said.map(spaces | accounts))
    choices: list[Any] = [account.map(accounts), space.map(spaces), mapped, said]
    choices += [owner.where(owner.isin([team.name for team in settings.teams])) for owner in (account, space)]
    teams = said.where(said.isin([team.name for team in settings.teams]))
    for choice in choices:
        teams = teams.fillna(choice.astype("str"))
    return teams.fillna(UNATTRIBUTED)


def _text(jobs: pd.DataFrame, column: str) -> "pd.Series[str]":
    if column not in jobs:
        return pd.Series(index=jobs.index, dtype="str")
    text = jobs[column].astype("str")
    # An import reads a column of numbered accounts as numbers.
    return text.str.removesuffix(".0") if jobs[column].dtype != "str" else text.mask(text == "")
