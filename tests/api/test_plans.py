import pickle
import re
from base64 import b64decode
from dataclasses import replace

import pandas as pd
import pytest
from defusedxml import ElementTree

import gpuplan
from tests.api.builders import content
from tests.optimizer.builders import SCENARIOS


def planned(mode="fast", **changes):
    return gpuplan.plan(gpuplan.Problem.from_dict(content(**changes)), mode)


def texts_of(chart):
    return [element.text for element in ElementTree.fromstring(chart.svg).iterfind(".//{*}text")]


def test_the_table_has_a_row_for_each_job():
    night, big = planned().to_frame().to_dict("records")
    assert night == {
        **{"id": "night", "state": "planned", "team": "", "priority": 1, "gpus": 4},
        **{"start_step": 0, "end_step": 2, "wait_hours": 0, "nodes": "n", "reason": ""},
    }
    assert (big["state"], big["gpus"], big["start_step"], big["end_step"]) == ("waiting", 16, None, None)
    assert pd.isna(big["wait_hours"])
    assert big["reason"].startswith("It can never fit")


def test_the_table_tells_running_and_stopped_jobs_apart():
    plan = gpuplan.plan(gpuplan.load_problem(SCENARIOS.parent / "rules.yaml"))
    jobs = plan.to_frame().set_index("id")
    assert jobs["state"][["sweep", "export", "train"]].tolist() == ["stopped", "running", "planned"]
    assert jobs.loc["sweep", "end_step"] == next(job.stop for job in plan.jobs if job.id == "sweep")


def test_a_job_that_waits_past_the_horizon_has_its_expected_start():
    jobs = [{"id": name, "gpus": 8, "hours": 3} for name in "ab"]
    table = planned("fifo", step_minutes=30, services=[], jobs=jobs).to_frame()
    assert table[["state", "start_step", "wait_hours"]].to_numpy().tolist() == [
        ["planned", 0, 0],
        ["waiting", 6, 3],
    ]


def test_the_services_table_has_what_is_unmet():
    chat = content()["services"][0] | {"demand": [2, 2, 6, 7.5]}
    table = planned(services=[chat]).to_frame(by="service")
    assert table["step"].tolist() == [0, 1, 2, 3]
    assert table["gpus"].tolist()[2:] == [6, 6]
    assert table["unmet"].tolist() == [0, 0, 0, 1.5]


@pytest.mark.parametrize("by", ["job", "service"])
def test_an_empty_table_keeps_its_columns(by):
    empty = planned(jobs=[], services=[]).to_frame(by)
    assert empty.empty
    assert empty.dtypes.equals(planned().to_frame(by).dtypes)


def test_the_chart_counts_hours_from_the_start_and_claims_no_commit():
    texts = texts_of(planned().plot())
    assert {"0 h", "1 h", "2 h", "3 h", "night", "chat"} <= set(texts)
    assert not re.search("committed|shadow|UTC|1970", " ".join(filter(None, texts)))


def test_the_chart_needs_no_network_and_is_saved_as_it_is_shown(tmp_path):
    chart = planned().plot()
    chart.save(str(tmp_path / "plan.svg"))
    inline = b64decode(re.search('base64,([^"]*)', chart._repr_html_())[1]).decode()
    assert inline == chart._repr_svg_() == (tmp_path / "plan.svg").read_text(encoding="utf-8")
    assert re.findall(r"\w+://[^\"]*|<script|href|@import", chart.svg) == ["http://www.w3.org/2000/svg"]


def test_a_name_stays_text_in_the_chart():
    assert "<b>&?" in texts_of(planned(jobs=[{"id": "<b>&\x1b", "gpus": 4, "hours": 2}]).plot())


@pytest.mark.parametrize(("step_minutes", "steps"), [(1e-6, 1), (1e9, 2016)])
def test_any_horizon_of_a_file_can_be_drawn(step_minutes, steps):
    chart = planned("fifo", step_minutes=step_minutes, horizon_steps=steps, services=[], jobs=[]).plot()
    assert 1 <= sum(text.endswith(" h") for text in filter(None, texts_of(chart))) <= 12


def test_a_plan_is_short_to_print_and_can_be_pickled():
    plan = planned()
    assert re.fullmatch(
        r"<Plan \(fast\): 1 job placed, 1 waiting, 75% utilization, objective 7\.8>", repr(plan)
    )
    assert len(repr(plan.plot())) < 80
    assert pickle.loads(pickle.dumps(plan)).to_frame().equals(plan.to_frame())


def test_an_unknown_job_is_still_a_key_error():
    with pytest.raises(KeyError, match=r"^job_id: the plan has no job 'day'"):
        planned().start_of("day")


def test_a_plan_or_a_problem_can_still_be_built_from_its_parts():
    by_hand = gpuplan.Plan("fast", 0.0, (), (), ())
    assert (by_hand.to_dict()["jobs"], "fast" in repr(by_hand)) == ([], True)
    with pytest.raises(gpuplan.InputError, match="knows no problem"):
        by_hand.to_frame()
    problem = gpuplan.Problem.from_dict(content())
    assert gpuplan.plan(replace(problem, nodes=list(problem.nodes))).jobs == planned().jobs
