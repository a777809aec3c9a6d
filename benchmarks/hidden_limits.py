"""The limits and chains suggested for histories that hide them: `python -m benchmarks.hidden_limits`."""

import argparse
import sys
from dataclasses import dataclass, replace
from itertools import product
from statistics import median

from benchmarks.limited_sites import BEGINS, DAY, Site, history
from benchmarks.tables import heading, row, verdict
from gpuplan.config.documents import validate
from gpuplan.simulation.case import Case, CaseFile, case_of_frames
from gpuplan.simulation.fidelity import fidelity
from gpuplan.simulation.policies import BASELINES, POLICIES
from gpuplan.simulation.suggestion import Suggestion, suggest

HIDDEN = {
    "3 jobs for everybody": Site(max_jobs={"": 3}),
    "1 job for everybody": Site(max_jobs={"": 1}),
    "1, 2 and 4 jobs for three users": Site(max_jobs={"u0": 4, "u1": 2, "u3": 1}),
    "8 GPUs for everybody": Site(max_gpus={"": 8}),
    "4 jobs and 12 GPUs for everybody": Site(max_jobs={"": 4}, max_gpus={"": 12}),
    "2 jobs for each team, with no users": Site(max_jobs={"": 2}, owner_column="team"),
    "2 jobs, with no arrays": Site(max_jobs={"": 2}, longest_array=1, typical_minutes=100),
    "4 jobs, with arrays of up to 60": Site(max_jobs={"": 4}, longest_array=60),
    "Chains of three users": Site(chaining=("u0", "u2", "u4")),
}
NOTHING_HIDDEN = {"Nothing": Site(), "Nothing, with arrays of up to 60": Site(longest_array=60)}
ORDERS, LOADS = ("fifo", "first-fit", "backfill"), (0.2, 0.7)
TARGET = 0.2


@dataclass(frozen=True)
class Trial:
    """The error of the simulated mean wait, as a share of the real one, without and with the suggestion."""

    before: float
    after: float
    suggestion: Suggestion | None


def case_of(site: Site, seed: int) -> Case:
    """The later half of a site's history."""
    config, jobs = history(site, seed)
    first = BEGINS.timestamp()
    period = {"start": first + site.days * DAY / 2, "end": first + site.days * DAY}
    return case_of_frames(validate(CaseFile, config | period, "config"), jobs, None)


def trial(site: Site, seed: int) -> Trial:
    case = case_of(site, seed)
    traces = {name: POLICIES[name].replay(case) for name in BASELINES}
    before, suggestion = fidelity(case, traces), suggest(case, traces)
    after, real = suggestion.fidelity if suggestion else before, max(before.real_mean_wait_hours, 1e-9)
    return Trial(before.error_hours / real, after.error_hours / real, suggestion)


def variations(site: Site, seeds: range) -> list[tuple[Site, int]]:
    """Each order and load for each seed. The lag, the rounding and the placement take turns."""
    return [
        (
            replace(
                site,
                order=order,
                load=load,
                lag=30 * (turn % 3),
                rounding=(1, 60)[turn // 3 % 2],
                spreads=turn % 5 == 4,
            ),
            100 * seed + place,
        )
        for seed in seeds
        for place, (order, load) in enumerate(product(ORDERS, LOADS))
        for turn in [place + 7 * seed]
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=10, help="those below 10 were used in tuning")
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    heading("Hidden", "Histories", "With a suggestion", "Median error before", "After", "Worst", "Within 20%")
    found = {}
    for name, site in (HIDDEN | NOTHING_HIDDEN).items():
        found[name] = trials = [trial(*each) for each in variations(site, seeds)]
        before, after = [each.before for each in trials], [each.after for each in trials]
        errors = (f"{error:.0%}" for error in (median(before), median(after), max(after)))
        figures = (*errors, str(sum(error <= TARGET for error in after))) if name in HIDDEN else [""] * 4
        row(name, str(len(trials)), str(sum(bool(each.suggestion) for each in trials)), *figures)
    near = [each.after <= TARGET for name in HIDDEN for each in found[name]]
    false = sum(bool(each.suggestion) for name in NOTHING_HIDDEN for each in found[name])
    return verdict(
        {
            f"within 20% of the real mean wait: {sum(near)} of {len(near)} (95%)": sum(near)
            >= 0.95 * len(near),
            f"suggestions where nothing is hidden: {false} (0)": not false,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
