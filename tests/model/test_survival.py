from gpuplan.model.forecasts import SurvivalCurve


def test_a_job_far_beyond_a_narrow_forecast_still_has_a_finite_end():
    # Its chance of reaching this age is about 1e-310.
    assert SurvivalCurve.log_normal(1049.97, 0.05).quantile(0.5, age=7100) == 7100
