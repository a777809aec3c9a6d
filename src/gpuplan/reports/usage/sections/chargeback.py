"""The report's section on who pays, and the bill behind it.

A job's project is the `project` in its row or its description, or else its account. A service's `team` pays
for it, or else the team of its deployment's namespace. `billing.headroom` says who pays for what it holds
above demand, and `billing.lost_work` who pays for the work that a stopped job loses. A lent hour is charged
only to the job that ran in it. Lines are rounded by largest remainder, to whole minor units of the currency,
so that the charges, `(idle)` and `(unknown)` add up to the total exactly.
"""

from itertools import pairwise

import numpy as np
import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.model.units import Floats, Ints
from gpuplan.model.wording import counted
from gpuplan.reports.usage.attempts import UNATTRIBUTED
from gpuplan.reports.usage.inputs import ReportData, is_priced, pool_prices, pool_sizes
from gpuplan.reports.usage.sections import IDLE, TOTAL, UNKNOWN, Finding, ReportTable, Section, Unit
from gpuplan.reports.usage.usage_table import CLUSTER, KEYS, UsageTable

TITLE = "Who pays"
_UNITS: dict[str, Unit] = {"gpu_hours": "hours", "cost": "money", "cost_per_busy_gpu_hour": "money"}

LINE = ["payer", *KEYS]
# Version 2 added the prices, the line for unknown hours, and Slurm's accounts as projects.
BILL_VERSION = 2

_PRICES: dict[str, Unit] = {"gpus": "number", "from": "time", "until": "time", "price": "price"}
PRICE_NOTE = "A price is for one whole GPU for an hour."

# ISO 4217. Every other currency is billed in hundredths.
_WHOLE = "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF"
_THOUSANDTHS = "BHD IQD JOD KWD LYD OMR TND"
_DECIMALS = dict.fromkeys(_WHOLE.split(), 0) | dict.fromkeys(_THOUSANDTHS.split(), 3)


def section(data: ReportData, usage: UsageTable) -> Section:
    """A month that was closed shows the bill that it had then, whatever today's would be."""
    settings, closed = data.settings, data.closed_bill
    if not closed and not is_priced(settings):
        return Section(TITLE, notes=["There is no bill, as no pool has a `price` in the configuration."])
    today = bill_of(settings, usage)
    bill = pd.DataFrame(closed["lines"]) if closed else today
    unit = 10 ** decimals_of(settings.currency)
    by_team = pd.concat(
        [_charges(bill, ["payer"], unit), _charges(bill.assign(payer=TOTAL), ["payer"], unit)]
    )
    per_busy = "Cost per busy GPU-hour is the cost of the hours that have samples, over their busy part."
    tables = [
        ReportTable("cost_by_team", "Cost by team", by_team.reset_index(drop=True), _UNITS, per_busy),
        ReportTable("cost_by_project", "Cost by project", _charges(bill, ["payer", "project"], unit), _UNITS),
        ReportTable("bill", "The bill, line by line", _charges(bill, LINE, unit).iloc[:, :-1], _UNITS),
    ]
    if not closed or "prices" in closed:
        rows = pd.DataFrame(closed["prices"]) if closed else prices(data)
        tables.insert(
            1, ReportTable("prices", "Prices used", rows.astype({"price": float}), _PRICES, PRICE_NOTE)
        )
    if not closed:
        return Section(TITLE, tables, _findings(by_team), [*rules(data), *_lacking_accounts(usage)])
    notes = [f"This month was closed on {closed['closed']}, and its bill changes only if it is reissued."]
    if closed["version"] == 1:
        notes.append(
            "It was closed by release 0.1, which stored no prices, and counted time with no data as idle."
        )
        today = _as_version_1(today, bill)
    if earlier := closed.get("replaces"):
        notes.append(f"It was issued again, and replaces the bill of {earlier['closed']}.")
        if earlier["currency"] == closed["currency"]:
            changed = _differences(pd.DataFrame(earlier["lines"]), bill).rename(columns={"today": "reissued"})
            tables[1:1] = _changes("bill_corrections", "Corrections to the earlier bill", changed / unit)
    note = "The history or the configuration has changed. Settle these on a later bill, or use `--reissue`."
    title = "Differences since the month was closed"
    tables[1:1] = _changes("bill_differences", title, _differences(bill, today) / unit, note)
    return Section(TITLE, tables, _findings(by_team), [*notes, *closed["rules"]])


def bill_of(settings: Settings, usage: UsageTable) -> pd.DataFrame:
    """The usage table's lines, one for idle and one for any unknown hours, with `minor_units` for `cost`.

    Those are whole, such as cents, and add up to the cluster's cost exactly.
    """
    unit, pools = 10 ** decimals_of(settings.currency), usage.pools
    hours = sum(pool.unallocated.sum() for pool in pools)
    rest = sum(pool.unallocated @ np.nan_to_num(pool.prices) for pool in pools)
    # The rest is rounded as one, so that no charge depends on how much of it is known.
    *charges, rest = _apportioned(np.append(usage.lines["cost"].to_numpy(float), rest) * unit)
    unknown = min(round(sum(pool.unknown @ np.nan_to_num(pool.prices) for pool in pools) * unit), rest)
    if (idle := hours - usage.unknown) < 1e-6:
        idle, unknown = 0, rest
    others = [(IDLE, idle, rest - unknown), (UNKNOWN, usage.unknown, unknown)]
    if usage.unknown < 1e-6:
        others = [(IDLE, hours, rest)]
    rows = [dict.fromkeys(LINE, name) | {"gpu_hours": float(h), "minor_units": n} for name, h, n in others]
    lines = usage.lines.drop(columns="cost").assign(minor_units=np.array(charges, np.int64))
    return pd.concat([lines, pd.DataFrame(rows)], ignore_index=True).fillna(0.0)


def prices(data: ReportData) -> pd.DataFrame:
    """Each pool's price, in a row for each part of the period that had another."""
    rows = []
    for name, gpus in pool_sizes(data.settings).items():
        pool = data.settings.pool(name)
        changes = [old.until.timestamp() for old in pool.earlier_prices]
        edges = np.unique(np.clip([data.start, *changes, data.end], data.start, data.end)).astype(float)
        for (since, until), price in zip(
            pairwise(edges), pool_prices(data.settings, name, edges[:-1]), strict=True
        ):
            rows.append((name, pool.gpu_type or "", gpus, since, until, price))
    return pd.DataFrame(rows, columns=["pool", "gpu_type", *_PRICES])


def rules(data: ReportData) -> list[str]:
    """The billing rules in words. A closed month keeps those that it was billed by."""
    billing = data.settings.billing
    payers = {"team": "its team", "cluster": f"the cluster's own budget, {CLUSTER}"}
    notes = [
        f"Teams pay for the GPUs that they hold, busy or not. GPUs that nobody holds are {IDLE}, and those "
        f"with no data are {UNKNOWN}. The charges and these add up to the total exactly.",
        "All that a service holds above demand, headroom and waste alike, is charged to "
        f"{payers[billing.headroom]}. "
        f"Work that a preempted job loses is charged to {payers[billing.lost_work]}. "
        "An hour that a service lends is charged once, to the job that ran in it.",
    ]
    if unpriced := [name for name in pool_sizes(data.settings) if data.settings.pool(name).price is None]:
        notes.append(f"These pools have no price, so their hours cost nothing here: {', '.join(unpriced)}.")
    return notes


def decimals_of(currency: str) -> int:
    return _DECIMALS.get(currency.upper(), 2)


def _charges(bill: pd.DataFrame, keys: list[str], unit: int) -> pd.DataFrame:
    sums = bill.groupby(keys)[["gpu_hours", "minor_units", "sampled_cost", "busy"]].sum()
    rows = sums[["gpu_hours"]].assign(
        cost=sums["minor_units"] / unit,
        cost_per_busy_gpu_hour=sums["sampled_cost"] / sums["busy"].where(sums["busy"] > 0),
    )
    rows = rows.sort_values("cost", ascending=False, kind="stable").reset_index()
    return rows.sort_values(
        "payer",
        key=lambda payers: payers.map({IDLE: 1, UNKNOWN: 2}).fillna(0),
        kind="stable",
        ignore_index=True,
    )


def _lacking_accounts(usage: UsageTable) -> list[str]:
    jobs = usage.attempts[
        (usage.attempts["manager"] == "slurm") & (usage.attempts["project"] == UNATTRIBUTED)
    ]
    if jobs.empty:
        return []
    return [
        f"The history has no account for {counted(len(jobs), 'Slurm job run')}, so their project is "
        "not known. Import that time's `sacct` output with its Account column to add it."
    ]


def _as_version_1(today: pd.DataFrame, closed: pd.DataFrame) -> pd.DataFrame:
    """Today's bill without the distinctions that the closed one could not make, which are no differences."""
    today = today.copy()
    today.loc[today["payer"] == UNKNOWN, LINE] = IDLE
    billed = set(zip(closed["payer"], closed["project"], strict=True))
    is_new = [
        (payer, project) not in billed and (payer, UNATTRIBUTED) in billed
        for payer, project in zip(today["payer"], today["project"], strict=True)
    ]
    today.loc[is_new, "project"] = UNATTRIBUTED
    return today


def _changes(name: str, title: str, changed: pd.DataFrame, note: str = "") -> list[ReportTable]:
    units = dict.fromkeys(changed.columns, _UNITS["cost"])
    return [ReportTable(name, title, changed.reset_index(), units, note)] if len(changed) else []


def _findings(by_team: pd.DataFrame) -> list[Finding]:
    what = "Some GPU-hours belong to no team, so nobody is charged for them."
    remedy = "List each team's `accounts` and `namespaces` under `teams`, and give each service a `team`."
    unowned = by_team[by_team["payer"] == UNATTRIBUTED].to_dict("records")
    return [Finding(what, remedy, row["gpu_hours"], row["cost"], "cost_by_team") for row in unowned]


def _differences(closed: pd.DataFrame, today: pd.DataFrame) -> pd.DataFrame:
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
