import json
from dataclasses import replace

import pytest

from gpuplan.ingest.demand import demand_table
from gpuplan.model.services import DemandSample
from gpuplan.reports.replay import run_replay
from gpuplan.reports.replay_conclusion import Entrant, conclude
from gpuplan.simulation.case import load_case
from gpuplan.simulation.fidelity import Fidelity
from gpuplan.simulation.metrics import ServiceOutcome, Waits, replay_metrics
from gpuplan.simulation.policies import POLICIES
from tests.scheduler.builders import cluster
from tests.simulation.builders import replayed, save_case, written_case
from tests.simulation.test_own_history import command, own, ran

CASE = written_case(cluster(), 12, [("a", 0, 1, 1), ("b", 0, 8, 1)])
SAMPLED = demand_table([DemandSample(CASE.start, "chat", 1)])
CHAT = {"chat": ServiceOutcome(0, 0, 0, 0)}


def entrant(name, mean, **figures):
    idle = replay_metrics(replayed(CASE, "fifo"))
    return Entrant(name, POLICIES[name], replace(idle, mean_wait_hours=mean, **figures))


def means(**hours):
    return {group.strip("_"): Waits(1, mean, mean) for group, mean in hours.items()}


@pytest.mark.parametrize(
    ("mean", "outcome", "winner", "words"),
    [
        (0.5, "won", "fast", "gpuplan beat the best baseline, first fit, with a mean wait 75% shorter"),
        (1.95, "tied", None, "gpuplan tied with the best baseline, first fit, in mean wait"),
        (2.5, "lost", "first-fit", "gpuplan lost to first fit, whose mean wait was 20% shorter"),
    ],
)
def test_gpuplan_is_judged_against_the_best_baseline(mean, outcome, winner, words):
    found = conclude(CASE, [entrant("fifo", 9), entrant("fast", mean), entrant("first-fit", 2)], None)
    assert (found.outcome, found.winner, found.baseline) == (outcome, winner, "first-fit")
    assert found.sentence.startswith(f"In this replay, {words}")
    assert (found.worse, found.caveats) == ([], [])


def test_a_policy_that_knows_the_future_does_not_stand_for_gpuplan():
    found = conclude(CASE, [entrant("perfect", 0.1), entrant("fast", 3), entrant("fifo", 2)], None)
    assert (found.policy, found.outcome) == ("fast", "lost")


def test_a_win_names_where_gpuplan_was_worse_and_what_inference_lost():
    ours = entrant(
        "fast",
        1,
        waits_by_team=means(vision=3, speech=0.6, text=0.1),
        waits_by_gpus=means(_1=0.1, _8=6),
        max_wait_hours=30,
        lost_gpu_hours=40,
        services=CHAT,
        unmet_demand=0.003,
    )
    theirs = {"waits_by_team": means(vision=2, speech=0.5, text=5), "services": CHAT}
    fit = entrant("first-fit", 2, waits_by_gpus=means(_1=1, _8=7), max_wait_hours=50, **theirs)
    fifo = entrant("fifo", 4, waits_by_gpus=means(_1=4, _8=4), max_wait_hours=10, **theirs)
    found = conclude(replace(CASE, synthetic=True, demand=SAMPLED), [ours, fit, fifo], None)
    assert found.sentence == (
        "On synthetic data, gpuplan beat the best baseline, first fit, with a mean wait 50% shorter (1.0 h "
        "against 2.0 h); gpuplan was worse for team vision (3.0 h against 2.0 h under first fit), for jobs "
        "of 8 GPUs (6.0 h against 4.0 h under FIFO), in the longest wait (30.0 h against 10.0 h under FIFO) "
        "and in work lost to stops (40 GPU-h against 0 under first fit); inference lost 0.30% of its demand "
        "under gpuplan, against none under first fit."
    )
    assert found.worse[1].startswith("for team speech")


@pytest.mark.parametrize(
    ("simulated", "words"), [(9, None), (6, "The gain, 1.0 h, is smaller"), (2, "far from the real waits")]
)
def test_a_win_that_the_simulators_error_could_explain_is_doubted(simulated, words):
    fidelity = Fidelity(9, "fifo", 9 - simulated, simulated)
    found = conclude(CASE, [entrant("fast", simulated - 1), entrant("fifo", simulated)], fidelity)
    assert [words in caveat for caveat in found.caveats] == [True] * bool(words)


def test_gpuplan_alone_claims_no_win():
    found = conclude(CASE, [entrant("fast", 1)], None)
    assert (found.outcome, found.winner) == ("not compared", None)
    assert "no baseline was replayed" in found.sentence


def test_waits_that_end_with_the_period_are_called_cut_short(tmp_path):
    # Under FIFO, `wide` holds up `small` until after the period. First fit leaves only `wide` unstarted.
    case = written_case(cluster(), 4, [("long", 0, 4, 9), ("wide", 0, 8, 1), ("small", 0, 1, 1)])
    found = run_replay(case, tmp_path, ["fifo"]).conclusion
    assert "gpuplan was not replayed, and first fit beat FIFO with a mean wait 50% shorter" in found.sentence
    assert found.caveats[-1].endswith("never started: of 3 jobs, 1 under first fit and 2 under FIFO.")


def test_of_many_policies_only_the_compared_ones_and_the_worst_are_called_cut_short():
    unstarted = {"fast": 0, "first-fit": 1, "backfill": 1, "fifo": 2, "reactive": 1}
    entrants = [entrant(name, 1 + n, never_started=unstarted[name]) for n, name in enumerate(unstarted)]
    (caveat,) = conclude(CASE, entrants, None).caveats
    assert caveat.endswith("of 2 jobs, 0 under gpuplan, 1 under first fit and 2 under FIFO.")


def test_a_service_with_no_demand_is_not_said_to_have_lost_none():
    found = conclude(CASE, [entrant("fast", 1, services=CHAT), entrant("fifo", 1, services=CHAT)], None)
    assert found.sentence.endswith("no inference demand is recorded.")


def test_a_gain_at_the_cost_of_jobs_that_were_already_waiting_is_shown_with_them():
    running, waiting = ran("running", -1, 8, 2), ran("waiting", -1, 8, 1, started=1)
    case = own(running, waiting, ran("new", 0, 8, 3, started=2, priority=1000), hours=8)
    fifo, backfill = (replay_metrics(replayed(case, name)) for name in ("fifo", "backfill"))
    assert (fifo.already_waiting, backfill.already_waiting) == (Waits(1, 2, 2), Waits(1, 5, 5))

    rival = Entrant("fifo", POLICIES["fifo"], fifo)
    found = conclude(case, [Entrant("fast", POLICIES["fast"], backfill), rival], None)
    assert "50% shorter (1.0 h against 2.0 h)" in found.sentence
    assert found.caveats == [
        "These waits leave out 1 job already waiting at the start, which fared worse under gpuplan. "
        "Counting those too, the mean wait is 3.0 h, against 2.0 h under FIFO."
    ]
    assert conclude(case, [Entrant("fast", POLICIES["fast"], fifo), rival], None).caveats == []


def test_the_terminal_the_page_and_the_summary_open_with_the_conclusion(tmp_path):
    folder = save_case(CASE, tmp_path / "case")
    (folder / "case.json").write_text('{"synthetic": true,' + (folder / "case.json").read_text()[1:])
    (folder / "demand.csv").unlink()
    assert load_case(folder).synthetic
    printed = command("replay", folder, "--out", tmp_path, "--policy", "fifo").stdout
    summary, page = (
        json.loads((tmp_path / "summary.json").read_text()),
        (tmp_path / "report.html").read_text(),
    )
    sentence = summary["conclusion"]["sentence"]
    assert sentence.startswith("On synthetic data, gpuplan was not replayed, and FIFO tied with first fit")
    assert " ".join(printed.split()).startswith(sentence)
    assert page.index(sentence) < page.index("Jobs ask for")
