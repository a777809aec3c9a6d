"""The stored bills of closed months."""

from typing import Any

import pandas as pd

from gpuplan.domain.errors import GpuplanError, InputError
from gpuplan.domain.units import Instant, iso
from gpuplan.reporting.usage.bill import BILL_VERSION
from gpuplan.reporting.usage.chargeback import rules
from gpuplan.reporting.usage.parts import Evidence
from gpuplan.reporting.usage.period import month_of
from gpuplan.storage.journal import Journal


def closed_bill(journal: Journal, evidence: Evidence, bill: pd.DataFrame, now: Instant, reissue: bool) -> Any:
    """The first report of a whole month that charges anybody closes it. A reissue keeps what it replaces."""
    month, currency = month_of(evidence.start, evidence.end, evidence.zone), evidence.settings.currency
    if month is None:
        if reissue:
            raise InputError("--reissue: needs a whole month that is over. Name one with --month.")
        return None
    name = f"bill {'synthetic' if evidence.synthetic else 'real'} {month} {evidence.zone}"
    closed, charges = journal.get(name), bill["minor_units"].iloc[:-1].any()
    if closed and closed["version"] > BILL_VERSION:
        raise GpuplanError("This month was closed by a newer gpuplan. Upgrade gpuplan.")
    if reissue and not charges:
        raise InputError(f"--reissue: {month} would charge nobody. Import its history and set the prices.")
    content = {"currency": currency, "rules": rules(evidence), "lines": bill.to_dict("records")}
    if charges and (not closed or (reissue and closed | content != closed)):
        journal.put(name, {"version": BILL_VERSION, "closed": iso(now)[:10], "replaces": closed} | content)
        closed = journal.get(name)
    if closed and closed["currency"] != currency:
        raise InputError(f"currency: {month} was billed in {closed['currency']}. Set that, or use --reissue.")
    return closed
