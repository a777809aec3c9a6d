"""`gpuplan.replay`, and its result as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Literal

import pandas as pd

from gpuplan.api.arguments import require_choice, wrong
from gpuplan.api.cases import Case
from gpuplan.api.policies import Policy, own_policy
from gpuplan.model.errors import InputError
from gpuplan.model.wording import printable
from gpuplan.reports.replay_conclusion import Entrant, conclude
from gpuplan.simulation.fidelity import SITE_BASELINES, fidelity
from gpuplan.simulation.metrics import ReplayMetrics, ServiceOutcome, Trace, job_outcomes, replay_metrics
from gpuplan.simulation.policies import BASELINES, POLICIES, NamedPolicy

FIGURES = (
    "mean_wait_hours",
    "p99_wait_hours",
    "max_wait_hours",
    "gpu_weighted_wait_hours",
    "unmet_demand",
    "utilization",
    "batch_gpu_hours",
    "priority_weighted_gpu_hours",
    "weighted_completion_hours",
    "never_started",
    "stops",
    "most_stops_of_a_job",
    "lost_gpu_hours",
    "promises_kept",
    "median_wait_hours",
    "p90_wait_hours",
)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class ReplayResult:
    """How each policy did on one case, in simulation."""

    conclusion: str
    """Which policy won, where gpuplan was worse, and what to doubt."""
    notes: tuple[str, ...]
    """The notes of the case."""
    _metrics: Mapping[str, ReplayMetrics]
    _jobs: Mapping[str, pd.DataFrame]

    def to_frame(self, by: Literal["policy", "job", "service"] = "policy") -> pd.DataFrame:
        """A table of the figures that `gpuplan replay` gives, with a row for each `policy`.

        - The waits are `mean_wait_hours`, `median_wait_hours`, `p90_wait_hours`, `p99_wait_hours`,
          `max_wait_hours` and `gpu_weighted_wait_hours`. `weighted_completion_hours` runs to each job's end.
        - `unmet_demand`, `utilization` and `promises_kept` are shares from 0 to 1.
        - The work done is in `batch_gpu_hours` and `priority_weighted_gpu_hours`, and the work that stops
          threw away is in `lost_gpu_hours`.
        - The counts are `never_started`, `stops` and `most_stops_of_a_job`.

        With `by="job"`, there is a row for each policy and job of the period, with its `id`, `gpus`, `team`
        and `priority`, whether it `started`, and its `wait_hours` and `completion_hours`.

        With `by="service"`, there is a row for each policy and `service`, with its `unmet_demand`,
        `worst_five_minutes`, `longest_shortfall_minutes` and `warmup_gpu_hours`.
        """
        require_choice("by", by, "policy", "job", "service")
        if by == "job":
            return pd.concat(self._jobs, names=["policy"]).reset_index("policy").reset_index(drop=True)
        if by == "service":
            rows = [
                {"policy": policy, "service": service, **asdict(outcome)}
                for policy, metrics in self._metrics.items()
                for service, outcome in metrics.services.items()
            ]
            return pd.DataFrame(
                rows, columns=["policy", "service", *(f.name for f in fields(ServiceOutcome))]
            )
        rows = [
            {"policy": policy, **{name: getattr(metrics, name) for name in FIGURES}}
            for policy, metrics in self._metrics.items()
        ]
        return pd.DataFrame(rows).astype({"promises_kept": "float64"})

    def __repr__(self) -> str:
        return f"<ReplayResult: {printable(self.conclusion)}>"


def replay(
    case: Case, policies: Sequence[Policy] | Mapping[str, Policy] = ("fast", *BASELINES)
) -> ReplayResult:
    """Run each policy over a case on a simulated clock, in this process. It writes no file.

    Each entry of `policies` is a `Policy`. In a list, a function goes by its own name in the result. In a
    dict, each key names its policy.
    """
    if not isinstance(case, Case):
        raise wrong("case", "a Case", case, "Make one with load_case(folder) or Case.from_frames(...).")
    chosen, recorded = _chosen(policies), case._case
    recorded.require_jobs()
    metrics, jobs, site_traces = {}, {}, dict[str, Trace]()
    for name, entry in chosen.items():
        trace = entry.replay(recorded)
        metrics[name], jobs[name] = replay_metrics(trace), job_outcomes(trace)
        site_traces |= {baseline: trace for baseline in SITE_BASELINES if POLICIES[baseline] is entry}
    entrants = [Entrant(name, entry, metrics[name]) for name, entry in chosen.items()]
    conclusion = conclude(recorded, entrants, fidelity(recorded, site_traces))
    return ReplayResult(str(conclusion), case.notes, metrics, jobs)


def _chosen(policies: object) -> dict[str, NamedPolicy]:
    """Every policy is checked before any is run, as a replay may take minutes."""
    if isinstance(policies, Mapping):
        pairs = list(policies.items())
    elif isinstance(policies, Sequence) and not isinstance(policies, str):
        pairs = [(_name_of(policy), policy) for policy in policies]
    else:
        raise wrong("policies", "a list or a dict", policies, 'Write it like ["fast", "first-fit"].')
    if not pairs:
        raise InputError('policies: is empty. Name one or more, like ["fast", "first-fit"].')
    chosen: dict[str, NamedPolicy] = {}
    for name, policy in pairs:
        if not isinstance(name, str):
            raise wrong("policies: a key", "text", name)
        entry = _resolved(name, policy)
        if chosen.setdefault(name, entry) is not entry:
            raise InputError(f'policies: two are named {name!r}. Name them in a dict, like {{"mine": f}}.')
    return chosen


def _name_of(policy: object) -> str:
    return policy if isinstance(policy, str) else getattr(policy, "__name__", type(policy).__name__)


def _resolved(name: str, policy: object) -> NamedPolicy:
    if callable(policy):
        return own_policy(name, policy)
    if not (isinstance(policy, str) and policy in POLICIES):
        raise wrong("policies: each", f"a function or one of {', '.join(POLICIES)}", policy)
    return POLICIES[policy]
