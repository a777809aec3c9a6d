"""The rules: the one checker that every plan passes before anyone sees it.

A plan is not blamed for what it inherits. `inherited_faults` reports that, and the plan may not worsen it.
"""

from gpuplan.domain.rules.checker import violations
from gpuplan.domain.rules.faults import inherited_faults, missed_deadlines
from gpuplan.domain.rules.services import usable_holdings

__all__ = ["inherited_faults", "missed_deadlines", "usable_holdings", "violations"]
