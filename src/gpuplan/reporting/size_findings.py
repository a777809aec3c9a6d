"""A sweep's answer, in words and as tables."""

from collections.abc import Iterator

from gpuplan.reporting.comparison import Table, hours
from gpuplan.reporting.size_results import BASELINE, PLANNER, TITLES, Sizing, Targets, Trial


def findings(sizing: Sizing) -> list[str]:
    answers = [f"{title}: {' '.join(_answer(sizing, policy))}" for policy, title in TITLES.items()]
    return [_targets(sizing.targets), *answers, *_difference(sizing), *sizing.notes]


def tables(sizing: Sizing) -> list[Table]:
    return [_table(sizing, policy) for policy in TITLES]


def cluster(trial: Trial) -> str:
    return f"{trial.gpus:,} GPUs ({', '.join(f'{n} × {group}' for group, n in trial.nodes.items())})"


def percent(share: float) -> str:
    return f"{share * 100:g}%"


def _targets(targets: Targets) -> str:
    waits = {"mean wait": targets.mean_wait_hours, "P99 wait": targets.p99_wait_hours}
    limits = [f"{name} at most {most:g} h" for name, most in waits.items() if most is not None]
    limits += [f"unmet demand of {name} at most {percent(x)}" for name, x in targets.unmet_demand.items()]
    return f"Targets: {'; '.join(limits)}."


def _answer(sizing: Sizing, policy: str) -> Iterator[str]:
    trials, best = sizing.of(policy), sizing.smallest(policy)
    if not best:
        largest = min(trials, key=lambda trial: (-trial.gpus, len(trial.misses)))
        yield "no cluster tried meets the targets."
        yield f"The largest, {cluster(largest)}, misses: {'; '.join(largest.misses)}."
        return
    aim = "" if best.served is None else f", with served: {percent(best.served)}"
    yield f"the smallest cluster that meets the targets is {cluster(best)}{aim}."
    if smaller := [trial for trial in trials if best.contains(trial) and trial.nodes != best.nodes]:
        yield f"The next smaller tried, {cluster(smaller[-1])}, does not."
    else:
        yield "No smaller one was tried, and one may do: give --nodes lower counts."
    passing = [trial.nodes for trial in trials if not trial.misses]
    if larger := [trial for trial in trials if trial.contains(best) and trial.nodes not in passing]:
        missing = " and ".join(dict.fromkeys(map(cluster, larger)))
        yield f"Results are not monotonic: the targets are missed again at {missing}, so this may be luck."


def _difference(sizing: Sizing) -> Iterator[str]:
    ours, theirs = sizing.smallest(PLANNER), sizing.smallest(BASELINE)
    if not ours or not theirs:
        return
    if saved := theirs.cost - ours.cost:
        yield (
            f"Of the sizes tried, gpuplan's cluster costs {abs(saved):,.0f} {sizing.cost_unit} "
            f"{'less' if saved > 0 else 'more'} over the period: {ours.cost:,.0f} against {theirs.cost:,.0f}."
        )
    else:
        yield "Of the sizes tried, gpuplan's cluster costs the same as the baseline's."


def _table(sizing: Sizing, policy: str) -> Table:
    trials, best = sizing.of(policy), sizing.smallest(policy)
    rows = [
        {
            "Nodes": " + ".join(map(str, trial.nodes.values())),
            "GPUs": f"{trial.gpus:,}",
            f"Cost, {sizing.cost_unit}": f"{trial.cost:,.0f}",
            **({} if trial.served is None else {"Served aim": percent(trial.served)}),
            **_figures(trial, with_unmet=bool(sizing.targets.unmet_demand)),
            "Meets targets": "smallest" if trial is best else "no" if trial.misses else "yes",
        }
        for trial in trials
    ]
    unusable = [t for t in trials if not t.measured or t.measured.stranded]
    note = " ".join(dict.fromkeys(f"{cluster(trial)}: {trial.misses[0]}." for trial in unusable))
    return Table(TITLES[policy], list(rows[0]), [list(row.values()) for row in rows], note)


def _figures(trial: Trial, with_unmet: bool) -> dict[str, str]:
    found = trial.measured
    at_least = "≥ " if found and found.stranded else ""
    return {
        "Mean wait": at_least + hours(found.mean_wait_hours) if found else "-",
        "P99 wait": at_least + hours(found.p99_wait_hours) if found else "-",
        **({"Unmet demand": f"{found.worst_unmet:.2%}" if found else "-"} if with_unmet else {}),
        "Waiting at end": f"{found.waiting_at_end:,}" if found else "-",
    }
