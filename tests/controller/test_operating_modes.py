from types import SimpleNamespace

import pytest

from gpuplan.controller.planning import cycle_inputs, inputs_for_mode
from gpuplan.scheduler.cycle import cycle
from gpuplan.scheduler.state import SchedulerState
from gpuplan.storage.state_folder import operating_modes
from tests.scheduler.builders import Scene, chat, cluster, scaled, started, stopped


def on_kubernetes(tmp_path, queue=False, service=False):
    queues = [{"name": "batch", "apply": queue}]
    return cluster(
        chat(deployment="ai/chat", apply=service), kubernetes={}, queues=queues, state_dir=tmp_path
    )


@pytest.mark.parametrize(
    ("queue", "service", "modes"),
    [(False, False, ("shadow",)), (True, False, ("apply", "shadow")), (True, True, ("apply",))],
)
def test_shadow_is_the_default_and_goes_on_for_whatever_is_not_applied(tmp_path, queue, service, modes):
    assert operating_modes(on_kubernetes(tmp_path, queue, service)) == modes


@pytest.mark.parametrize(("queue", "service"), [(True, False), (False, True), (True, True)])
def test_a_loan_needs_both_the_queue_and_the_service_to_be_applied(tmp_path, queue, service):
    scene = Scene(on_kubernetes(tmp_path, queue, service)).serves("chat", {"node-0": 8}, [2])
    scene.waits("job", 4, hours=1, queue="batch", checkpointable=True)
    decision = cycle(*inputs_for_mode("apply", *scene.inputs()), SchedulerState())
    assert bool(started(decision)) == bool(scaled(decision)) == (queue and service)
    assert started(cycle(*inputs_for_mode("shadow", *scene.inputs()), SchedulerState()))


def test_a_stop_that_shadow_mode_only_imagines_uses_none_of_the_budget_for_lost_work():
    scene = Scene(cluster()).runs("long", {"node-0": 8}, 100, age=5, checkpointable=True).waits("short", 8, 1)
    last = None
    for _ in range(6):
        decision = cycle(*cycle_inputs("shadow", *scene.inputs(), last))
        last = SimpleNamespace(
            context=SimpleNamespace(scheduler_state=decision.state, snapshot=scene.inputs()[1])
        )
        assert stopped(decision) == ["long"]
