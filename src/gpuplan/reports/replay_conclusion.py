"""The sentence that a replay opens with: who won, by how much, where gpuplan was worse, and at what cost."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, TypeAlias

from gpuplan.model.wording import counted, listed
from gpuplan.reports.formatting import hours
from gpuplan.reports.replay_fidelity import fidelity_caveat
from gpuplan.reports.replay_findings import waits_by_size
from gpuplan.simulation.case import Case
from gpuplan.simulation.fidelity import Fidelity
from gpuplan.simulation.metrics import ReplayMetrics, Waits
from gpuplan.simulation.policies import NamedPolicy

Outcome: TypeAlias = Literal["won", "tied", "lost", "not compared"]

# Two figures are alike if they differ by no more than this share of the larger, and two waits also if they
# differ by no more than a minute.
ALIKE_SHARE, ALIKE_HOURS = 0.05, 1 / 60
# Nearly all policies do nearly all of the work, so a small share of it matters.
ALIKE_SHARE_OF_WORK = 0.01

LACKS_RULES = "Your site seems to have limits or chains that this replay lacks, so the result may not hold."

_PERCENTILES = {
    "at the median": attrgetter("median_wait_hours"),
    "at P90": attrgetter("p90_wait_hours"),
    "at P99": attrgetter("p99_wait_hours"),
    "in the longest wait": attrgetter("max_wait_hours"),
}


@dataclass(frozen=True, slots=True)
class Entrant:
    """A policy that was replayed, under the `name` that it has in the results."""

    name: str
    policy: NamedPolicy
    figures: ReplayMetrics

    def __str__(self) -> str:
        return self.policy.name_in_text


@dataclass(frozen=True, slots=True)
class Conclusion:
    """How gpuplan's `policy` did against the `baseline` with the shortest mean wait.

    There is no `winner` in a tie. `worse` has every way in which some baseline did better, and the `sentence`
    only the largest of each kind.
    """

    sentence: str
    caveats: Sequence[str]
    outcome: Outcome
    winner: str | None
    policy: str | None
    baseline: str | None
    worse: Sequence[str]

    def __str__(self) -> str:
        return " ".join([self.sentence, *self.caveats])


def conclude(
    case: Case, entrants: Sequence[Entrant], fidelity: Fidelity | None, lacks_rules: bool = False
) -> Conclusion:
    """The conclusion sets gpuplan's first policy against the baseline with the shortest mean wait.

    Waits within 5% or a minute of each other are a tie. Each figure on which gpuplan was worse is set against
    the baseline that did best on it. `perfect` stands for gpuplan only if no other of its policies ran.
    """
    own = sorted((each for each in entrants if each.policy.is_gpuplan), key=lambda each: each.policy.foresees)
    baselines = sorted((each for each in entrants if not each.policy.is_gpuplan), key=_mean)
    ours, best = next(iter(own), None), next(iter(baselines), None)
    worse, gain = list[list[str]](), None
    outcome: Outcome = "not compared"
    if ours and best:
        shown, worse, gain = (
            [ours, best],
            list(filter(None, _worse(ours, baselines))),
            _mean(best) - _mean(ours),
        )
        outcome, winner, verdict = _verdict(ours, best, is_only=len(baselines) == 1)
        clauses = [verdict, _where_worse(worse, outcome)]
    else:
        shown = own[:1] or baselines[:2]
        winner, verdict = _without_a_contest(shown)
        clauses = [verdict]
    sentence = "; ".join([*clauses, _inference(case, shown)])
    opening = "On synthetic data" if case.synthetic else "In this replay"
    doubt = fidelity_caveat(fidelity, None if outcome == "tied" else gain) if fidelity else None
    put_back = _put_back(case, ours, best) if ours and best else None
    cut_short = _cut_short(case, shown, baselines)
    caveats = list(filter(None, (doubt, LACKS_RULES * lacks_rules, put_back, cut_short)))
    return Conclusion(
        f"{opening}, {sentence}.",
        caveats,
        outcome,
        winner=winner.name if winner else None,
        policy=ours.name if ours else None,
        baseline=best.name if best else None,
        worse=[way for kind in worse for way in kind],
    )


def _mean(entrant: Entrant) -> float:
    return entrant.figures.mean_wait_hours


def _is_longer(wait: float, other: float) -> bool:
    return wait - other > max(ALIKE_SHARE * wait, ALIKE_HOURS)


def _verdict(ours: Entrant, best: Entrant, is_only: bool) -> tuple[Outcome, Entrant | None, str]:
    rival = str(best) if is_only else f"the best baseline, {best},"
    waits = f"{hours(_mean(ours))} against {hours(_mean(best))}"
    if _is_longer(_mean(best), _mean(ours)):
        return "won", ours, f"{ours} beat {rival} with a mean wait {_shorter(ours, best)} ({waits})"
    if _is_longer(_mean(ours), _mean(best)):
        waits = f"{hours(_mean(best))} against {hours(_mean(ours))}"
        return "lost", best, f"{ours} lost to {best}, whose mean wait was {_shorter(best, ours)} ({waits})"
    return "tied", None, f"{ours} tied with {rival} in mean wait ({waits})"


def _shorter(winner: Entrant, loser: Entrant) -> str:
    share = 1 - _mean(winner) / _mean(loser)
    return "over 99% shorter" if 0.99 < share < 1 else f"{share:.0%} shorter"


def _without_a_contest(shown: Sequence[Entrant]) -> tuple[Entrant | None, str]:
    first, last = shown[0], shown[-1]
    missing = "no baseline was replayed" if first.policy.is_gpuplan else "gpuplan was not replayed"
    waits = f"{hours(_mean(first))} against {hours(_mean(last))}"
    if first is last:
        return None, f"{missing}, and under {first} the mean wait was {hours(_mean(first))}"
    if _is_longer(_mean(last), _mean(first)):
        return first, f"{missing}, and {first} beat {last} with a mean wait {_shorter(first, last)} ({waits})"
    return None, f"{missing}, and {first} tied with {last} in mean wait ({waits})"


def _where_worse(worse: Sequence[Sequence[str]], outcome: Outcome) -> str:
    if not worse:
        return f"no {'single ' * (outcome == 'lost')}team, size or percentile fared worse under gpuplan"
    return f"gpuplan was worse {listed((kind[0] for kind in worse), len(worse))}"


def _worse(ours: Entrant, baselines: Sequence[Entrant]) -> Iterator[list[str]]:
    """For each kind of figure, where the baseline that is best at it beat gpuplan, the largest gap first."""

    def longer(waits: Mapping[str, Callable[[ReplayMetrics], float]]) -> list[str]:
        found = []
        for where, wait in waits.items():
            rival = min(baselines, key=lambda each: wait(each.figures))
            own, theirs = wait(ours.figures), wait(rival.figures)
            if _is_longer(own, theirs):
                found.append((own - theirs, f"{where} ({hours(own)} against {hours(theirs)} under {rival})"))
        return [text for _, text in sorted(found, key=lambda each: -each[0])]

    def by_group(
        groups: Callable[[ReplayMetrics], Mapping[str, Waits]], where: Callable[[str], str]
    ) -> list[str]:
        def mean_of(group: str) -> Callable[[ReplayMetrics], float]:
            return lambda figures: groups(figures)[group].mean_hours

        every = groups(ours.figures)
        return longer({where(group): mean_of(group) for group in every if len(every) > 1})

    yield by_group(
        attrgetter("waits_by_team"), lambda team: f"for team {team}" if team else "for jobs of no team"
    )
    yield by_group(waits_by_size, lambda size: f"for jobs of {size} GPU{'s' * (size != '1')}")
    yield longer(_PERCENTILES)
    yield list(_work(ours, baselines))


def _work(ours: Entrant, baselines: Sequence[Entrant]) -> Iterator[str]:
    lost, thrifty = ours.figures.lost_gpu_hours, min(baselines, key=lambda each: each.figures.lost_gpu_hours)
    if lost - (least := thrifty.figures.lost_gpu_hours) > max(ALIKE_SHARE * lost, 0.5):
        yield f"in work lost to stops ({lost:,.0f} GPU-h against {least:,.0f} under {thrifty})"
    done, busy = ours.figures.batch_gpu_hours, max(baselines, key=lambda each: each.figures.batch_gpu_hours)
    if (most := busy.figures.batch_gpu_hours) - done > max(ALIKE_SHARE_OF_WORK * most, 1):
        yield f"in work done ({done:,.0f} GPU-h against {most:,.0f} under {busy})"


def _inference(case: Case, shown: Sequence[Entrant]) -> str:
    first, *others = shown
    if not first.figures.services:
        return "there is no inference service"
    if case.demand.empty:
        return "no inference demand is recorded"
    if not any(each.figures.unmet_demand for each in shown):
        return "inference lost none of its demand"
    against = "".join(f", against {_unmet(other)} under {other}" for other in others)
    return f"inference lost {_unmet(first)} of its demand under {first}{against}"


def _unmet(entrant: Entrant) -> str:
    share = entrant.figures.unmet_demand
    return f"{share:.2%}" if share >= 1e-4 else "less than 0.01%" if share else "none"


def _put_back(case: Case, ours: Entrant, best: Entrant) -> str | None:
    """A policy can shorten the waits that count by putting back the earlier jobs, whose waits do not."""
    own, theirs = ours.figures.already_waiting, best.figures.already_waiting
    if not (own and theirs):
        return None
    share = own.jobs / (own.jobs + len(case.judged))
    own_mean = share * own.mean_hours + (1 - share) * _mean(ours)
    their_mean = share * theirs.mean_hours + (1 - share) * _mean(best)
    if share * (own.mean_hours - theirs.mean_hours) <= max(ALIKE_SHARE * _mean(best), ALIKE_HOURS):
        return None
    return (
        f"These waits leave out {counted(own.jobs, 'job')} already waiting at the start, which fared worse "
        f"under {ours}. Counting those too, the mean wait is {hours(own_mean)}, against {hours(their_mean)} "
        f"under {best}."
    )


def _cut_short(case: Case, shown: Sequence[Entrant], baselines: Sequence[Entrant]) -> str | None:
    """The policies that the sentence compares, and the baseline with most such jobs if it has more."""
    most = max([*shown, *baselines], key=lambda each: each.figures.never_started)
    if not most.figures.never_started:
        return None
    named = shown if most in shown else [*shown, most]
    counts = listed(f"{each.figures.never_started:,} under {each}" for each in named)
    return (
        f"Waits are cut short at the period's end for jobs that never started: of "
        f"{counted(len(case.judged), 'job')}, {counts}."
    )
