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
