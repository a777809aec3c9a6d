"""The jobs' attempts in the report's period, each with its owner, its cost and its samples."""

from typing import Any

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import start_instants, to_instants
from gpuplan.ingest.utilization import with_task_ids
from gpuplan.integrations.kubernetes.pod_names import with_owners
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.reports.usage.gpu_shares import gpu_shares
from gpuplan.reports.usage.inputs import ReportData

UNATTRIBUTED = "(unattributed)"

# The columns that identify one attempt of a job.
RUN = ["job", "attempt", "started"]

# A mean is stamped with its end, which may come this long after its job's.
LATE = 5 * MINUTE


def attempts_in_period(data: ReportData, held: pd.DataFrame) -> pd.DataFrame:
    """The job table's rows that `held` GPUs in the period, under their own index.

    Adds the `start`, `end`, `gpu_hours` and `cost` of its allocations. `pool` and `gpu_share` are those of
    the first. `gpus` becomes whole GPUs. `project` is the job's own, or else its account.
    """
    each = held.groupby(level=0)
    sums = each.agg({"start": "min", "end": "max", "pool": "first", "gpu_share": "first"})
    sums = sums.join(each[["gpu_hours", "cost"]].sum(skipna=False))
    ran = data.jobs.loc[sums.index].assign(**sums)
    return ran.assign(
        gpus=ran["gpus"] * ran["gpu_share"],
        team=teams_of(data.settings, ran),
        project=_text(ran, "project").fillna(accounts_of(data.settings, ran)).fillna(UNATTRIBUTED),
        kind=_text(ran, "kind").fillna("unknown"),
    )


def accounts_of(settings: Settings, jobs: pd.DataFrame) -> "pd.Series[str]":
    """Each job's account. A table may give it as the team.

    Of a Slurm job, release 0.1 stored only the team, which may have just one account.
    """
    team, listed = _text(jobs, "team"), [account for each in settings.teams for account in each.accounts]
    team = team.where((jobs["manager"] == "slurm") | (team.isin(listed) & jobs["manager"].isna()))
    sole = {
        each.name: next(iter(each.accounts), each.name) for each in settings.teams if len(each.accounts) < 2
    }
    is_configured = team.isin([each.name for each in settings.teams])
    return _text(jobs, "account").fillna(team.mask(is_configured, team.map(sole).astype("str")))


def job_samples(data: ReportData, attempts: pd.DataFrame) -> pd.DataFrame:
    """`sampled` and `busy` GPU-hours for each `row` of `attempts` and `node`. None exceeds what it held."""
    samples = samples_by_job(data)[[*RUN, "node", "instant", "seconds", "busy"]].dropna(subset="busy")
    runs = attempts[["attempt", "start", "end", "gpu_hours", "gpu_share"]].assign(
        job=attempts["id"], started=start_instants(attempts), row=attempts.index
    )
    own = samples.merge(runs[runs["job"].isin(samples["job"].unique())], on=RUN)
    first, last = (
        t.clip(own["start"], own["end"]) for t in (own["instant"] - own["seconds"], own["instant"])
    )
    hours = (last - first) / HOUR * own["gpu_share"]
    hours *= (own["gpu_hours"] / hours.groupby(own["row"]).transform("sum")).clip(upper=1)
    measured = own[["row", "node"]].assign(sampled=hours, busy=hours * own["busy"].clip(upper=1))
    return measured.groupby(["row", "node"]).sum().reset_index()


def service_samples(data: ReportData, service: ServiceSettings) -> tuple[float, float]:
    """The sampled and the busy GPU-hours of its pods."""
    samples = data.utilization
    space, _, name = (service.deployment or service.name).rpartition("/")
    pods = [pod for pod in samples["pod"].unique() if name in (pod.rsplit("-", 2)[0], pod.rsplit("-", 1)[0])]
    own = samples[samples["pod"].isin(pods)].dropna(subset="busy").sort_values("time")
    own = own[own["namespace"] == space] if space else own
    last = to_instants(own["time"])
    gaps = last.groupby([own[key] for key in ("pod", "node", "gpu", "mig")]).diff()
    first = last - gaps.where(gaps <= HOUR).fillna(0)
    hours = (last.clip(data.start, data.end) - first.clip(data.start, data.end)) / HOUR
    hours *= gpu_shares(data.settings).of_pool(service.pool)
    return float(hours.sum()), float(np.dot(hours, own["busy"].clip(upper=1)))


def samples_by_job(data: ReportData) -> pd.DataFrame:
    """Match each utilization sample to the attempt that it belongs to.

    It returns those that have a `job`, in time order, with these columns added.

    `instant` is `time` in seconds, and `seconds` how long the sample stands for. `attempt` and `started` (in
    seconds) are its attempt's; for a job that the job table lacks, they are 0 and NaN.
    """
    jobs = data.jobs
    samples = with_task_ids(with_owners(data.utilization, jobs["id"]), jobs)
    samples = samples[samples["job"] != ""]
    samples = samples.assign(instant=to_instants(samples["time"])).sort_values("instant", kind="stable")
    jobs = jobs[jobs["id"].isin(samples["job"].unique())]
    started = start_instants(jobs)
    runs = pd.DataFrame({"job": jobs["id"], "attempt": jobs["attempt"], "started": started})
    runs = runs.assign(ended=(started + jobs["run_seconds"]).mask(jobs["outcome"] == "running"))
    runs = runs.dropna(subset="started").sort_values("started").astype({"job": samples["job"].dtype})
    samples = pd.merge_asof(samples, runs, left_on="instant", right_on="started", by="job")
    early = samples["started"].isna() & samples["job"].isin(runs["job"])
    samples = samples[~early & ~(samples["instant"] > samples["ended"] + LATE)].drop(columns="ended")
    samples = samples.assign(attempt=samples["attempt"].fillna(0).astype("int64")).reset_index(drop=True)
    return samples.assign(seconds=_seconds(samples))


def is_checkpointable(settings: Settings, jobs: pd.DataFrame) -> "pd.Series[bool]":
    """Whether each job saves checkpoints, by its own word or its queue's."""
    queues = [queue.name for queue in settings.queues if queue.checkpointable]
    return jobs["checkpointable"].fillna(False).astype(bool) | jobs["queue"].isin(queues)


def teams_of(settings: Settings, jobs: pd.DataFrame) -> "pd.Series[str]":
    """Each job's team, which pays for it whether or not it failed.

    It is a configured team that the job names in `team`, or else the one that lists its account or namespace,
    or else `team` as written. An export may give an account or a namespace in `team`.
    """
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
    return (
        text.str.replace(r"^(\d+)\.0$", r"\1", regex=True)
        if jobs[column].dtype != "str"
        else text.mask(text == "")
    )


def _seconds(samples: pd.DataFrame) -> "pd.Series[float]":
    """The time since the GPU's last sample. After a hole, it is that of a neighbour."""
    gpu = samples.groupby(["job", "attempt", "node", "gpu", "mig"]).ngroup()
    gap = samples["instant"].groupby(gpu).diff().fillna(samples["instant"] - samples["started"])
    usual = pd.concat([gap.groupby(gpu).shift(side) for side in (1, -1)], axis=1).max(axis=1)
    return gap.mask(gap.isna() | (gap > 3 * usual), usual).fillna(np.float64(0)).clip(upper=HOUR)
