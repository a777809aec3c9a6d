import pytest


@pytest.fixture
def no_search(monkeypatch):
    """Fast mode only builds, so that no lucky move hides what the builder does."""
    monkeypatch.setattr("gpuplan.optimizer.heuristic.solve.MOST_MOVES", 0)
