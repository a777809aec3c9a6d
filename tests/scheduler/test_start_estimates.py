from gpuplan.model.units import HOUR
from tests.scheduler.builders import NOW, Scene, cluster


def test_a_job_that_starts_past_the_horizon_is_promised_a_range_and_one_that_cannot_fit_is_not():
    scene = Scene(cluster(nodes=1)).waits("first", 8, hours=100, waited=500).waits("next", 8, hours=100)
    decision = scene.waits("huge", 16, hours=1).publish()
    assert decision.drawing.plan.start_of("next") is None
    assert list(decision.state.start_estimates) == ["next"]
    promise = decision.state.start_estimates["next"]
    assert NOW + 10 * HOUR < promise.earliest < NOW + 100 * HOUR < promise.latest
