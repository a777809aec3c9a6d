"""The bill, in whole minor units: its lines, idle among them, add up to the cluster's cost exactly."""

import numpy as np
import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.domain.units import Floats, Ints
from gpuplan.reporting.usage.ledger import KEYS, Ledger

IDLE = "(idle)"
LINE = ["payer", *KEYS]
BILL_VERSION = 1

# ISO 4217. Every other currency is billed in hundredths.
_WHOLE = "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF"
_THOUSANDTHS = "BHD IQD JOD KWD LYD OMR TND"
_DECIMALS = dict.fromkeys(_WHOLE.split(), 0) | dict.fromkeys(_THOUSANDTHS.split(), 3)


def decimals_of(currency: str) -> int:
    return _DECIMALS.get(currency.upper(), 2)


def bill_of(settings: Settings, ledger: Ledger) -> pd.DataFrame:
    """The ledger's lines and one for idle, with `minor_units` in place of `cost`."""
    idle = {
        **dict.fromkeys(LINE, IDLE),
        "gpu_hours": sum(pool.idle.sum() for pool in ledger.pools),
        "cost": sum(pool.idle @ np.nan_to_num(pool.prices) for pool in ledger.pools),
    }
    lines = pd.concat([ledger.lines, pd.DataFrame([idle])], ignore_index=True).fillna(0.0)
    exact = lines.pop("cost").to_numpy(float) * 10 ** decimals_of(settings.currency)
    return lines.assign(minor_units=_apportioned(exact))


def differences(closed: pd.DataFrame, today: pd.DataFrame) -> pd.DataFrame:
    """In minor units, for each payer and project whose charge would now be another."""
    billed, now = (bill.groupby(["payer", "project"])["minor_units"].sum() for bill in (closed, today))
    both = pd.DataFrame({"billed": billed, "today": now}).fillna(0).astype("int64")
    return both.assign(difference=both["today"] - both["billed"]).query("difference != 0")


def _apportioned(exact: Floats) -> Ints:
    """Each is rounded down, and the units that the total still lacks go to the largest remainders."""
    exact = exact.round(4)  # So that the order in which hours were summed cannot move a unit.
    whole = np.floor(exact).astype(np.int64)
    remainders = (exact - whole).round(4)
    whole[np.argsort(-remainders, kind="stable")[: round(remainders.sum())]] += 1
    return whole
