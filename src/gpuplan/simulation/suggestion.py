"""Limits and chains to suggest: those that the history points to, if a replay with them is nearer to it."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpuplan.simulation.case import Case
from gpuplan.simulation.fidelity import Fidelity, fidelity, paired_waits
from gpuplan.simulation.hidden_rules import FoundRules, find_rules
from gpuplan.simulation.loading import with_rules
from gpuplan.simulation.metrics import Trace
from gpuplan.simulation.policies import BASELINES, POLICIES

# Backfill needs forecasts, so it is tried only if the others miss the real mean wait by more than this share.
NEAR = 0.1
# The share of the error in single jobs' waits that the rules must remove: more if the mean is near already.
LEAST_GAIN, LEAST_GAIN_IF_NEAR = 0.1, 0.5


@dataclass(frozen=True, slots=True)
class Suggestion:
    """Rules for the user to confirm, and the fidelity that a replay has with them."""

    rules: FoundRules
    fidelity: Fidelity


def suggest(case: Case, traces: Mapping[str, Trace]) -> Suggestion | None:
    """`traces` are replays of the case as it is, by policy. The case is not changed."""
    if not (before := fidelity(case, traces)) or not before.real_mean_wait_hours:
        return None
    rules = find_rules(case)
    if rules.section == case.settings.replay or not (rules.limits or rules.chains):
        return None
    ruled = with_rules(case, rules.section)
    tried = {name: POLICIES[name].replay(ruled) for name in BASELINES}
    after, near = fidelity(ruled, tried), NEAR * before.real_mean_wait_hours
    if after and after.error_hours > near:
        tried["backfill"] = POLICIES["backfill"].replay(ruled)
        after = fidelity(ruled, tried)
    if not after or after.error_hours > max(before.error_hours, near):
        return None
    error_before = _error_by_job(case, traces[before.baseline])
    error_after = min(_error_by_job(ruled, trace) for trace in tried.values())
    gain = LEAST_GAIN_IF_NEAR if before.error_hours <= near else LEAST_GAIN
    return Suggestion(rules, after) if error_after < (1 - gain) * error_before else None


def _error_by_job(case: Case, trace: Trace) -> float:
    waits = paired_waits(case, trace)
    return float((waits["real"] - waits["simulated"]).abs().mean())
