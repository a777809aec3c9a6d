import subprocess
from pathlib import Path

import yaml

ALERTS = Path(__file__).parents[2] / "deploy/prometheus/alerts.yaml"


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


def check_rules(case, folder):
    (folder / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [case]}))
    promtool("test", "rules", folder / "test.yaml")


def check_firing(series, label, firing_at, folder):
    """`firing_at` has, for each time, all the alerts that fire then, each with its value of the label."""
    checks = [
        {
            "expr": f'count by (alertname, {label}) (ALERTS{{alertstate="firing"}})',
            "eval_time": time,
            "exp_samples": [
                {"labels": f'{{alertname="{alert}", {label}="{value}"}}', "value": 1}
                for alert, value in firing
            ],
        }
        for time, firing in firing_at.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    check_rules({"interval": "1m", "input_series": inputs, "promql_expr_test": checks}, folder)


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
    check_rules(case, tmp_path)


def test_a_service_below_its_floor_or_beyond_its_most_gpus_is_an_alert(tmp_path):
    gauges = "placed_gpus", "floor_gpus", "highest_forecast_gpus", "max_gpus", "applied"
    services = {"short": (12, 22, 21, 24, 1), "outgrown": (24, 24, 30, 24, 1), "well": (22, 22, 24, 24, 1)}
    services["in shadow"] = (12, 22, 21, 24, 0)
    series = {
        f'gpuplan_service_{gauge}{{service="{name}"}}': f"{value}x20"
        for name, values in services.items()
        for gauge, value in zip(gauges, values, strict=True)
    }
    firing = [("GpuplanServiceBelowFloor", "short"), ("GpuplanForecastAboveMaxGpus", "outgrown")]
    check_firing(series, "service", {"4m": [], "6m": firing}, tmp_path)


def test_a_spent_budget_is_an_alert_at_once_and_one_projected_over_after_an_hour(tmp_path):
    gauges = "budget", "budget_spent", "budget_projected"
    teams = {"spent": (100, 100, 300), "hasty": (100, 50, 150), "well": (100, 50, 100)}
    series = {
        f'gpuplan_{gauge}{{team="{team}", unit="GPU-hours"}}': f"{value}x70"
        for team, values in teams.items()
        for gauge, value in zip(gauges, values, strict=True)
    }
    spent, projected = ("GpuplanBudgetSpent", "spent"), ("GpuplanBudgetProjectedOver", "hasty")
    check_firing(series, "team", {"1m": [spent], "59m": [spent], "61m": [spent, projected]}, tmp_path)


def test_a_webhook_is_an_alert_only_if_it_keeps_failing(tmp_path):
    failures = {"failing": "1+1x20", "recovered": "1x10 0x10", "well": "0x20"}
    series = {f'gpuplan_webhook_failures{{instance="{name}"}}': values for name, values in failures.items()}
    check_firing(series, "instance", {"14m": [], "16m": [("GpuplanWebhookFailing", "failing")]}, tmp_path)
