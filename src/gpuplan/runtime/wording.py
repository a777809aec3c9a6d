"""Each forecaster's scores in an operator's words."""

import math
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Wording:
    """`miss` words an error. `margin` compares the candidate's loss with a rival's, up to "than"."""

    rows: str
    miss: Callable[[float], str]
    margin: Callable[[float, float], str]


def _likelihood_margin(loss: float, rival: float) -> str:
    change = math.expm1(rival - loss)
    return f"it found each actual run time {abs(change):.1%} {'more' if change > 0 else 'less'} likely"


def _pinball_margin(loss: float, rival: float) -> str:
    if not rival:
        return "its ranges were no closer to the actual demand"
    change = loss / rival - 1
    return (
        f"its ranges were {abs(change):.1%} {'closer to' if change < 0 else 'further from'} the actual demand"
    )


RUN_TIME = Wording("jobs", lambda error: f"a factor of {math.exp(error):.2f}", _likelihood_margin)
DEMAND = Wording("demand samples", lambda error: f"{error:.1%} of demand", _pinball_margin)
