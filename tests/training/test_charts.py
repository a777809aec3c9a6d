import math
from xml.etree import ElementTree

import pandas as pd
import pytest

from gpuplan.training.charts import save_bar_chart, save_calibration_chart


def test_bars_run_from_the_largest_down_and_names_stay_text(tmp_path):
    save_bar_chart({"small": 0.1, "<b>&\x1b": 0.4, "unknown": math.nan}, "Title", "error", tmp_path / "c.svg")
    bars = ElementTree.parse(tmp_path / "c.svg").findall("{*}g")
    assert [[text.text for text in bar.findall("{*}text")] for bar in bars] == [
        ["<b>&?", "0.40"],
        ["small", "0.10"],
    ]
    large, small = (float(bar.find("{*}rect").get("width")) for bar in bars)
    assert large == pytest.approx(4 * small, abs=0.5)


def test_a_bar_chart_of_nothing_says_why(tmp_path):
    save_bar_chart({}, "Title", "error", tmp_path / "c.svg")
    assert "error: too little history to tell" in ElementTree.parse(tmp_path / "c.svg").getroot().itertext()


def test_the_calibration_chart_leaves_out_what_is_unknown(tmp_path):
    calibration = pd.DataFrame({"level": [0.1, 0.5, 0.9], "observed": [0.25, 0.5, math.nan]})
    save_calibration_chart(calibration, "Title", tmp_path / "c.svg")
    line = ElementTree.parse(tmp_path / "c.svg").find("{*}polyline")
    assert line.get("points").split() == ["40.0,-100.0", "200.0,-200.0"]
