"""The answer of `gpuplan size` in sentences, for the terminal, the page and size.json."""

import math
from collections.abc import Iterator

from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.model.wording import counted, gpu_count, listed, named
from gpuplan.reports.formatting import hours, span
from gpuplan.simulation.sizing import (
    BASELINE,
    CHECKPOINTED,
    PLANNER,
    TITLES,
    SizingResult,
    SizingTargets,
    SizingTrial,
)
from gpuplan.simulation.sizing.growth import Growth
from gpuplan.simulation.sizing.result import Saving, bracket

# Anything less is shown as 0.00 h.
SHORTEST_NOTED_HOURS = 0.005
FIRST_FIT = "first fit with the peaks reserved"


def findings(sizing: SizingResult) -> list[str]:
    """All the sentences, in the order in which they are shown."""
    return [conclusion(sizing), *warnings(sizing), *details(sizing), *assumptions(sizing)]


def conclusion(sizing: SizingResult) -> str:
    """How many GPUs to have, and what gpuplan saves."""
    ours, theirs = sizing.smallest(PLANNER), sizing.smallest(BASELINE)
    count = len(sizing.periods)
    when = " after growth" * (sizing.assumed.growth != Growth())
    when += f" in {'both' if count == 2 else f'all {count}'} periods" * (count > 1)
    if not ours:
        largest = f"No cluster tried, up to {gpu_count(_largest(sizing, PLANNER))},"
        other = f"with gpuplan. Under {FIRST_FIT}, {cluster(theirs)} do" if theirs else "under either policy"
        return f"{largest} meets the targets{when} {other}."
    sentences = [f"With gpuplan, {cluster(ours)} meet the targets{when}{_against_today(sizing, ours)}."]
    if ours.served is not None:
        sentences.append(f"That is with served: {percent(ours.served)}.")
    if count > 1:
        easiest = min(trial.gpus for trial in sizing.smallest_by_period(PLANNER) if trial)
        sentences.append(
            f"The need runs from {easiest:,} to {gpu_count(ours.gpus)}, by period."
            if easiest < ours.gpus
            else "No smaller size tried is enough for any period."
        )
    if theirs and (saving := sizing.saving(PLANNER, BASELINE)):
        sentences.append(f"Under {FIRST_FIT}, it takes {theirs.gpus:,}, so gpuplan {_saves(sizing, saving)}.")
        if saving.least_gpus < saving.most_gpus:
            doubt = "whether there is a saving" if saving.least_gpus <= 0 < saving.most_gpus else "exactly"
            brackets = (bracket(sizing.trials, policy) for policy in (PLANNER, BASELINE))
            has_gaps = any(each.miss and each.gap > 1 for each in brackets)
            advice = "--refine, or more --nodes" if has_gaps else "--nodes lower counts"
            sentences.append(
                f"The sizes tried are too coarse to tell {doubt}: sizes between or below them could make it "
                f"{_bounds(saving)}. Give {advice}."
            )
    else:
        largest = gpu_count(_largest(sizing, BASELINE))
        sentences.append(f"Under {FIRST_FIT}, none does, up to {largest}, so the saving cannot be stated.")
    return " ".join(sentences)


def warnings(sizing: SizingResult) -> list[str]:
    """The reasons not to buy on the conclusion alone."""
    found = ["The data is synthetic, so this says nothing of a real cluster."] * sizing.synthetic
    if sizing.fidelity_warning:
        found.append(sizing.fidelity_warning)
    if left := sizing.left_out:
        found.append(
            f"Every size, however large, leaves out {counted(left.jobs, 'job')} of up to "
            f"{gpu_count(left.most_gpus)} for which today's cluster has no room. "
            f"That is {left.share_of_gpu_hours:.1%} of the jobs' GPU-hours. To size for such jobs, first "
            "configure nodes that can hold them beside any service's peak."
        )
    if (limits := sizing.limits) and limits.measured and limits.misses:
        found.append(
            "Limits, and not the cluster's size, miss the targets in order of submission "
            f"({'; '.join(limits.misses)}). Even with unlimited GPUs, quotas, user limits and chains make "
            f"jobs wait {hours(limits.measured.mean_wait_hours)} on average, and "
            f"{hours(limits.measured.p99_wait_hours)} at P99. Raise the limits or the targets before you buy."
        )
    if sizing.assumed.failures and (ours := sizing.smallest(PLANNER)) and not _failures(ours):
        found.append(
            f"No node of the {gpu_count(ours.gpus)} happened to fail, so the answer makes no allowance "
            "for failures. Replay a longer time, or give another --seed."
        )
    if _has_untried_mixes(sizing):
        found.append(
            "The node groups grew and shrank together, and another mix may cost less. Give --nodes for each "
            "group to try every combination."
        )
    length = (sizing.end - sizing.start) / max(len(sizing.periods), 1)
    if not sizing.periods[1:]:
        found.append(
            f"This rests on one period, of {span(length)}, and another could need more or fewer GPUs. "
            "Give --periods for a range."
        )
    elif length < DAY:
        found.append(f"Each period is {span(length)}, and under a day is too little to judge a cluster by.")
    return found


def details(sizing: SizingResult) -> list[str]:
    """The targets, each policy's smallest cluster, and what checkpointing would add."""
    answers = [f"{TITLES[policy]}: {' '.join(_answer(sizing, policy))}" for policy in (PLANNER, BASELINE)]
    found = [_targets(sizing.targets), *answers]
    if checkpointing := " ".join(_checkpointing(sizing)):
        found.append(checkpointing)
    limits = sizing.limits.measured if sizing.limits and not sizing.limits.misses else None
    if limits and limits.mean_wait_hours >= SHORTEST_NOTED_HOURS:
        found.append(
            f"Quotas, user limits and chains make jobs wait {hours(limits.mean_wait_hours)} on average even "
            "with unlimited GPUs."
        )
    return found


def assumptions(sizing: SizingResult) -> list[str]:
    growth, failures = sizing.assumed.growth, sizing.assumed.failures
    found = list(_prices(sizing))
    if growth.jobs != 1:
        found.append(
            f"Jobs grow to {growth.jobs:g} times the recorded GPU-hours. The new jobs are synthetic: copies, "
            "from new teams and users with the same quotas and limits."
        )
    if growth.demand != 1:
        found.append(
            f"Demand grows to {growth.demand:g} times the recorded, and so do each service's min_gpus, "
            "max_gpus and swap_cap."
        )
    if carried := max((period.carried_jobs for period in sizing.periods[1:]), default=0):
        found.append(f"Later periods begin with up to {counted(carried, 'job')} left from earlier ones.")
    if failures:
        ours = sizing.smallest(PLANNER)
        met = f"The {gpu_count(ours.gpus)} met {counted(_failures(ours), 'failure')}. " if ours else ""
        found.append(
            f"Each node fails at random, at a rate of {failures.per_node_year:g} a year, and is "
            f"down for {span(failures.repair_hours * HOUR)}, which is {failures.share_down:.1%} of its time. "
            f"{met}Another --seed draws other failures, and may change the answer."
        )
    absent = {"growth in jobs": growth.jobs == 1, "node failures": not failures}
    absent["growth in demand"] = growth.demand == 1 and bool(sizing.targets.unmet_demand)
    if missing := sorted(f"no {name}" for name, is_absent in absent.items() if is_absent):
        found.append(f"The replays have {listed(missing)}.")
    return [*found, *sizing.notes]


def cluster(trial: SizingTrial) -> str:
    return f"{gpu_count(trial.gpus)} ({', '.join(f'{n} × {group}' for group, n in trial.nodes.items())})"


def percent(share: float) -> str:
    return f"{share * 100:g}%"


def _largest(sizing: SizingResult, policy: str) -> int:
    return max(trial.gpus for trial in sizing.of(policy))


def _failures(trial: SizingTrial) -> int:
    return sum(period.failures for period in trial.periods)


def _has_untried_mixes(sizing: SizingResult) -> bool:
    """Whether some combination of the groups' counts that were tried was not."""
    clusters = {tuple(trial.nodes.values()) for trial in sizing.of(PLANNER)}
    return len(clusters) < math.prod(len(set(counts)) for counts in zip(*clusters, strict=True))


def _prices(sizing: SizingResult) -> Iterator[str]:
    if unpriced := [pool for pool, price in sizing.prices.items() if price is None]:
        yield f"There is no figure in money, as the configuration has no price for {named('pool', unpriced)}."
    elif sizing.prices:
        prices = (
            f"{price:g} {sizing.cost_unit}" + f" in {pool}" * (len(sizing.prices) > 1)
            for pool, price in sizing.prices.items()
        )
        yield f"A GPU-hour costs {listed(prices, len(sizing.prices))}, whether it is used or not."


def _against_today(sizing: SizingResult, trial: SizingTrial) -> str:
    if sizing.today_gpus is None:
        return ""
    if not (more := trial.gpus - sizing.today_gpus):
        return ", as many as today"
    return f", {abs(more):,} {'more' if more > 0 else 'fewer'} than today's {sizing.today_gpus:,}"


def _saves(sizing: SizingResult, saving: Saving, further: str = "") -> str:
    """Pools differ in price, so GPUs and money may point opposite ways."""
    if saving.gpus > 0:
        gpus = f"saves {further}{gpu_count(saving.gpus)}"
    else:
        gpus = f"needs {gpu_count(-saving.gpus)} more" if saving.gpus else "needs as many GPUs"
    if not (sizing.is_priced and round(saving.cost_per_year)):
        return gpus if saving.gpus else "saves nothing"
    money = f"{sizing.cost_unit} {'less' if saving.cost > 0 else 'more'}"
    return (
        f"{gpus}, and costs {abs(saving.cost):,.0f} {money} over these {span(sizing.end - sizing.start)}, "
        f"or {abs(saving.cost_per_year):,.0f} {money} a year"
    )


def _bounds(saving: Saving) -> str:
    return f"anything from {saving.least_gpus:,} to {saving.most_gpus:,} GPUs"


def _checkpointing(sizing: SizingResult) -> Iterator[str]:
    if not (checkpoints := sizing.assumed.checkpoints):
        return
    if not sizing.of(CHECKPOINTED):
        yield "Checkpointing would add nothing, as every job is checkpointable already."
        return
    interval, restart = (
        span(m * MINUTE) for m in (checkpoints.interval_minutes, checkpoints.restart_minutes)
    )
    premise = f"If every job saved a checkpoint every {interval} and restarted in {restart},"
    ours, best = sizing.smallest(PLANNER), sizing.smallest(CHECKPOINTED)
    if not best:
        yield f"{premise} no cluster tried, up to {gpu_count(_largest(sizing, CHECKPOINTED))}, would do."
    elif saving := sizing.saving(CHECKPOINTED, PLANNER):
        outcome = _saves(sizing, saving, "a further ")
        yield f"{premise} gpuplan would need {cluster(best)}, so checkpointing {outcome}."
        if saving.least_gpus < saving.most_gpus:
            yield f"Sizes that were not tried could make that saving {_bounds(saving)}."
    else:
        yield f"{premise} gpuplan would meet the targets on {cluster(best)}."
    for trial in sizing.of(CHECKPOINTED):
        if (
            ours
            and ours.measured
            and trial.measured
            and (trial.nodes, trial.served) == (ours.nodes, ours.served)
        ):
            before, after = (hours(found.mean_wait_hours) for found in (ours.measured, trial.measured))
            change = f"stay at {after}" if before == after else f"go from {before} to {after}"
            yield f"On {gpu_count(ours.gpus)}, the mean wait would {change}."


def _targets(targets: SizingTargets) -> str:
    waits = {"mean wait": targets.mean_wait_hours, "P99 wait": targets.p99_wait_hours}
    limits = [f"{name} at most {most:g} h" for name, most in waits.items() if most is not None]
    limits += [f"unmet demand of {name} at most {percent(x)}" for name, x in targets.unmet_demand.items()]
    return f"Targets: {'; '.join(limits)}."


def _answer(sizing: SizingResult, policy: str) -> Iterator[str]:
    trials, found = sizing.of(policy), bracket(sizing.trials, policy)
    best, miss = found.best, found.miss
    if not best:
        yield "no cluster tried meets the targets."
        if miss:
            yield f"The largest, {cluster(miss)}, misses: {'; '.join(miss.misses)}."
        if met := sum(map(bool, sizing.smallest_by_period(policy))):
            yield f"Some size does in {met} of the {counted(len(sizing.periods), 'period')}."
        return
    aim = "" if best.served is None else f", with served: {percent(best.served)}"
    yield f"the smallest cluster that meets the targets is {cluster(best)}{aim}."
    if miss:
        yield f"The next smaller tried, {cluster(miss)}, misses: {'; '.join(miss.misses)}."
    elif found.gap > 1:
        yield "No smaller one was tried, and one may do: give --nodes lower counts."
    passing = [trial.nodes for trial in trials if not trial.misses]
    if larger := [trial for trial in trials if trial.contains(best) and trial.nodes not in passing]:
        missing = " and ".join(dict.fromkeys(map(cluster, larger)))
        yield f"Results are not monotonic: the targets are missed again at {missing}, so this may be luck."
