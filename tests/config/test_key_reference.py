"""The tables of keys in the reference, which are made from the models and their docstrings."""

import pytest

from gpuplan.config.documents import Schema
from gpuplan.config.problem_file import JobEntry, ProblemFile
from gpuplan.config.settings import Settings
from gpuplan.model.problem import Job
from tools.reference.keys import key_tables, sections


@pytest.mark.parametrize("model", [Settings, ProblemFile])
def test_every_key_has_a_description(model):
    rows = [line for line in key_tables(model, {JobEntry: Job}).splitlines() if line.endswith(". |")]
    assert len(rows) == sum(len(section.model_fields) for _, section in sections(model))


def test_a_key_with_no_description_is_refused():
    class Undescribed(Schema):
        colour: str

    with pytest.raises(ValueError, match="Undescribed needs a docstring under each of: colour"):
        key_tables(Undescribed)


def test_a_row_has_the_type_bounds_and_default():
    tables = key_tables(Settings)
    assert "| `step_minutes` | whole number, 5 to 240 | `30` |" in tables
    assert "| `gpu_share` | number, above 0, at most 1 |  |" in tables
    assert "| `served` | percentage, or number from 0 to 1 | `99.5%` |" in tables
