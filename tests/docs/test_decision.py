"""The worked decision's numbers and picture are what the scheduler gives today."""

import pytest

from gpuplan.model.units import HOUR
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS
from tests.docs.pages import ROOT
from tools.decision.example import FORECASTS, SNAPSHOT, clock, decide, runs
from tools.decision.picture import PATH, STEP_HOURS, svg

PAGE = " ".join((ROOT / "docs/explanation/decision.md").read_text(encoding="utf-8").split())


@pytest.fixture(scope="module")
def outcome():
    return decide()


def test_the_picture_is_up_to_date(outcome):
    assert PATH.read_text(encoding="utf-8") == svg(outcome), "Run `python -m tools.decision`."


def test_the_page_has_the_forecasts(outcome):
    median, floor = FORECASTS.demand["chat"].quantile(0.5), outcome.full.drawing.floors["chat"]
    assert f"The median is {median.min():.0f} GPUs at night and {median.max():.0f} by day." in PAGE
    assert f"The floor is {floor[0]} GPUs now, {floor.min()} at night and {floor.max()} by day." in PAGE
    for job in SNAPSHOT.waiting:
        gpus = f"{job.gpus}, or up to {job.max_gpus}" if job.max_gpus else job.gpus
        usual, long = (FORECASTS.run_times[job.id].quantile(level) / HOUR for level in (0.5, 0.9))
        assert f"| `{job.id}` | {gpus} | {usual:.0f} | {long:.0f} |" in PAGE


def test_the_page_has_both_plans(outcome):
    proposal, fast, full = outcome.proposal, runs(outcome.fast), runs(outcome.full)
    first, second, third = (action.job_id for action in outcome.fast.actions)
    slow, quick = fast["finetune"], full["finetune"]
    sentences = [
        f"It starts `{first}`, `{second}` and `{third}`.",
        f"`finetune` gets {len(slow.gpus)} GPU and should take {slow.hours:.0f} hours. "
        f"This plan costs {proposal.heuristic_cost:.0f}.",
        f"give `finetune` {len(quick.gpus)} GPUs and finish it in {quick.hours:.0f} hours.",
        f"This plan costs {proposal.cost:.0f}. It saves {proposal.gain:.0f}, "
        f"which is more than the {DEFAULT_PARAMETERS.clear_gain:.0f} that",
        f"gets one at {clock(full['train'].start * STEP_HOURS)}.",
        f"it waits until {clock(fast['train'].start * STEP_HOURS)},",
    ]
    assert [sentence for sentence in sentences if sentence not in PAGE] == []


def test_the_page_has_the_committed_step(outcome):
    scale, *starts = outcome.full.actions
    reasons = {start.job_id: start.reason for start in starts}
    assert {job: reason.by for job, reason in reasons.items()} == dict.fromkeys(
        ("eval", "embed", "finetune"), "milp"
    )
    assert f"`{scale.service}` shrinks to {sum(scale.nodes.values())} GPUs" in PAGE
    assert f'"{reasons["finetune"].text}"' in PAGE
    assert f'"{outcome.full.drawing.plan.explanation.reasons["train"]}"' in PAGE
