import subprocess
from pathlib import Path

import yaml

ALERTS = Path(__file__).parents[2] / "deploy/prometheus/alerts.yaml"


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


def test_prometheus_accepts_the_example_alerts():
    promtool("check", "rules", ALERTS)


def test_a_missing_watchdog_is_an_alert_only_where_gpuplan_applies(tmp_path):
    series = {
        'gpuplan_watchdog_up{instance="applying"}': 0,
        'gpuplan_mode{instance="applying", mode="apply"}': 1,
        'gpuplan_watchdog_up{instance="shadowing"}': 0,
        'gpuplan_mode{instance="shadowing", mode="apply"}': 0,
    }
    firing = (
        'ALERTS{alertname="GpuplanWatchdogMissing", alertstate="firing", instance="applying", '
        'severity="warning"}'
    )
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": f"{value}x20"} for name, value in series.items()],
        "promql_expr_test": [
            {"expr": "ALERTS", "eval_time": "15m", "exp_samples": [{"labels": firing, "value": 1}]}
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "test.yaml")


def test_a_service_below_its_floor_or_beyond_its_most_gpus_is_an_alert(tmp_path):
    gauges = "placed_gpus", "floor_gpus", "highest_forecast_gpus", "max_gpus", "applied"
    services = {"short": (12, 22, 21, 24, 1), "outgrown": (24, 24, 30, 24, 1), "well": (22, 22, 24, 24, 1)}
    services["in shadow"] = (12, 22, 21, 24, 0)
    series = [
        {"series": f'gpuplan_service_{gauge}{{service="{name}"}}', "values": f"{value}x20"}
        for name, values in services.items()
        for gauge, value in zip(gauges, values, strict=True)
    ]
    firing = [
        {"labels": f'{{alertname="{alert}", service="{name}"}}', "value": 1}
        for alert, name in (
            ("GpuplanServiceBelowFloor", "short"),
            ("GpuplanForecastAboveMaxGpus", "outgrown"),
        )
    ]
    expr = 'count by (alertname, service) (ALERTS{alertstate="firing"})'
    checks = [{"expr": expr, "eval_time": "4m"}, {"expr": expr, "eval_time": "6m", "exp_samples": firing}]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "test.yaml")
