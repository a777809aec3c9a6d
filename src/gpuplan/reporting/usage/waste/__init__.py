"""Waste, ranked. Each kind has a module of its own, whose `find` measures it or says why it cannot."""

from gpuplan.reporting.usage.waste.ranking import section

__all__ = ["section"]
