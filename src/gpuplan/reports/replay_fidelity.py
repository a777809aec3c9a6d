"""A replay's waits beside the real ones, as sentences and tables."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import pandas as pd

from gpuplan.model.units import iso
from gpuplan.model.wording import counted
from gpuplan.reports.formatting import TextTable, hours
from gpuplan.reports.pages import write_csv
from gpuplan.reports.replay_findings import GOOD_ENOUGH_MEAN_HOURS, MOST_GROUPS_SHOWN
from gpuplan.simulation.case import Case
from gpuplan.simulation.differences import Differences, GroupWaits
from gpuplan.simulation.fidelity import SITE_BASELINES, Fidelity, fidelity, has_real_waits
from gpuplan.simulation.policies import POLICIES, policies_for

FAR = 0.5
MOST_JOBS_SHOWN = 10
DIFFERENCES_FILE = "wait_differences.csv"


def is_far(real_hours: float, simulated_hours: float) -> bool:
    """The simulator is far from the real waits if its mean misses by over half, and by over 15 minutes."""
    return abs(simulated_hours - real_hours) > max(FAR * real_hours, GOOD_ENOUGH_MEAN_HOURS)


def fidelity_warning(case: Case) -> str | None:
    """A default replay's warning that the simulator is far from the real waits, if it gives one."""
    names = [name for name in policies_for(case) if name in SITE_BASELINES and has_real_waits(case)]
    found = fidelity(case, {name: POLICIES[name].replay(case) for name in names})
    warning = fidelity_caveat(found, None) if found else None
    return warning and f"{warning} `gpuplan replay` names the jobs that explain the difference."


def fidelity_caveat(found: Fidelity, gain_hours: float | None) -> str | None:
    """Why not to rely on a replay in which gpuplan's mean wait is that much shorter than the baseline's."""
    if is_far(found.real_mean_wait_hours, found.simulated_mean_wait_hours):
        return (
            f"The simulator is far from the real waits, so do not rely on these figures. {_both_means(found)}"
        )
    if gain_hours and abs(gain_hours) < found.error_hours:
        return (
            f"The {'gain' if gain_hours > 0 else 'loss'}, {hours(abs(gain_hours))}, is smaller than the "
            f"simulator's error against the real waits, {hours(found.error_hours)}: do not rely on it."
        )
    return None


def describe_fidelity(found: Fidelity) -> str:
    return (
        f"Jobs really waited {hours(found.real_mean_wait_hours)} on average. The nearest simulated baseline, "
        f"{POLICIES[found.baseline].name_in_text}, gives {hours(found.simulated_mean_wait_hours)}, which is "
        f"{hours(found.error_hours)} from that."
    )


def describe_differences(found: Differences) -> str | None:
    if (jobs := found.explaining).empty:
        return None
    longer = (
        "really waited longer than in the replay" if found.real_is_longer else "waited longer in the replay"
    )
    text = (
        f"{len(jobs):,} of {counted(found.jobs, 'job')} make {found.share_of_difference:.0%} of the time by "
        f"which jobs {longer}, and {found.share_of_real_wait:.0%} of the real wait."
    )
    if found.real_is_longer and (followers := int(jobs["started_as_ended"].notna().sum())):
        text += f" Of those, {followers:,} started just as the same user's previous job ended."
    return f"{text} {DIFFERENCES_FILE} lists them."


def comparison_tables(found: Differences, baseline: str) -> list[TextTable]:
    """Real and simulated waits, less the tables that would have one group, and the jobs that differ most."""
    simulated = f"Simulated {POLICIES[baseline].name_in_text}"
    rows = [(name.capitalize(), *_cells(waits)) for name, waits in found.by_percentile.items()]
    tables = [TextTable("Real and simulated waits", ("Wait", "Real", simulated, "Difference"), rows)]
    for name, heading, groups in (("team", "Team", found.by_team), ("job size", "GPUs", found.by_gpus)):
        if len(groups) > 1:
            tables.append(_by_group(name, (heading, "Jobs", "Real", simulated, "Difference"), groups))
    return tables if found.explaining.empty else [*tables, _jobs(found.explaining, simulated)]


def summarize_differences(found: Differences) -> dict[str, object]:
    groupings = {"by_percentile": found.by_percentile, "by_team": found.by_team, "by_gpus": found.by_gpus}
    return {
        **{key: {name: asdict(waits) for name, waits in groups.items()} for key, groups in groupings.items()},
        "explaining_jobs": {
            "jobs": len(found.explaining),
            "handovers": int(found.explaining["started_as_ended"].notna().sum()),
            "share_of_difference": found.share_of_difference,
            "share_of_real_wait": found.share_of_real_wait,
        },
    }


def write_differences(found: Differences, path: Path) -> None:
    """`wait_differences.csv` lists the fewest jobs that make 90% of the difference from the real waits.

    It is written if the means differ by over 5% and a minute. It has `id`, `user`, `team`, `gpus`,
    `submitted`, `started`, `real_wait_hours`, `simulated_wait_hours` and `started_as_ended`. The last is the
    same user's job at whose end this one started, which is the mark of a limit or a chain.
    """
    jobs = found.explaining.round({"real_wait_hours": 3, "simulated_wait_hours": 3})
    jobs = jobs.assign(submitted=jobs["submitted"].map(iso), started=jobs["started"].map(iso))
    write_csv(path, list(jobs.columns), jobs.fillna("").itertuples(index=False))


def _both_means(found: Fidelity) -> str:
    return (
        f"Jobs really waited {hours(found.real_mean_wait_hours)} on average, and "
        f"{hours(found.simulated_mean_wait_hours)} under the nearest simulated baseline, "
        f"{POLICIES[found.baseline].name_in_text}."
    )


def _cells(waits: GroupWaits) -> tuple[str, str, str]:
    difference = round(waits.simulated_hours - waits.real_hours, 2)
    sign = "+" if difference > 0 else "-" if difference < 0 else ""
    return hours(waits.real_hours), hours(waits.simulated_hours), sign + hours(abs(difference))


def _by_group(name: str, header: Sequence[str], groups: Mapping[str, GroupWaits]) -> TextTable:
    def total_difference(group: str) -> float:
        return groups[group].jobs * abs(groups[group].real_hours - groups[group].simulated_hours)

    shown = set(sorted(groups, key=total_difference, reverse=True)[:MOST_GROUPS_SHOWN])
    rows = [(group or "(none)", f"{w.jobs:,}", *_cells(w)) for group, w in groups.items() if group in shown]
    note = f"The {len(shown)} that differ most; summary.json has all {len(groups)}." * (
        len(shown) < len(groups)
    )
    return TextTable(f"Real and simulated mean wait by {name}", header, rows, note)


def _jobs(jobs: pd.DataFrame, simulated: str) -> TextTable:
    header = ("Job", "User", "GPUs", "Real", simulated, "Started as this job ended")
    rows = [
        (
            job["id"],
            job["user"] or "-",
            str(job["gpus"]),
            hours(job["real_wait_hours"]),
            hours(job["simulated_wait_hours"]),
            job["started_as_ended"],
        )
        for job in jobs.head(MOST_JOBS_SHOWN).fillna("-").to_dict("records")
    ]
    note = f"The first {len(rows)}; {DIFFERENCES_FILE} has all {len(jobs):,}." * (len(rows) < len(jobs))
    return TextTable("Jobs that explain the difference", header, rows, note)
