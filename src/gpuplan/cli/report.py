"""`gpuplan report`: where the GPU-hours and the money went."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings

if TYPE_CHECKING:
    from gpuplan.reports.usage.report import Report

DEFAULT_OUT = Path("gpuplan-report")


def report(
    config: Config = DEFAULT_CONFIG,
    out: Annotated[
        Path, typer.Option(help="The folder for the page, and each table's CSV and JSON.")
    ] = DEFAULT_OUT,
    start: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="TIME",
            help="Begin at this date or time, such as 2026-03-01, in the report's zone.",
        ),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop just before this date or time.")
    ] = None,
    month: Annotated[
        str | None,
        typer.Option(
            metavar="YYYY-MM", help="Report on a calendar month. A past month's first report closes its bill."
        ),
    ] = None,
    time_zone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Such as Europe/Berlin, in place of billing.time_zone.")
    ] = None,
    reissue: Annotated[
        bool, typer.Option("--reissue", help="Replace a closed month's bill, or close one that lacks data.")
    ] = False,
) -> None:
    """Show where the GPU-hours and the money went, and what was wasted.

    It needs no server. By default it covers the whole history, and no period reaches past the present.
    """
    settings = load_settings(config)

    from gpuplan.reports.usage.generate import write_report

    print_report(write_report(settings, out, start, until, month, time_zone, reissue=reissue), out)


def print_report(written: "Report", out: Path) -> None:
    """Print the totals and main findings of a report that was written into `out`."""
    from gpuplan.cli.terminal import print_points
    from gpuplan.reports.usage.generate import PAGE
    from gpuplan.reports.usage.output import cautions, period_text, totals, worth

    data = written.data
    print(period_text(data) + (". The history is synthetic." if data.synthetic else ""))
    for name, figure, remark in totals(written):
        print(f"{name:<9} {figure:>10}  {remark}")
    print_points(cautions(written))
    print_points([f"{worth(f, data)}: {f.what} {f.remedy}" for f in written.top_findings])
    _print_savings_and_budgets(written)
    if "bill_differences" in written.tables:
        print("The month is closed, so its bill stands. bill_differences.csv has what has changed since.")
        print("To correct the bill itself, add --reissue.")
    elif data.closed_bill:
        print("The month is closed. Its bill now changes only with --reissue.")
    if "bill_corrections" in written.tables:
        print("This bill replaces an earlier one. bill_corrections.csv has what was corrected.")
    print(f"\nReport: {out / PAGE}")


def _print_savings_and_budgets(written: "Report") -> None:
    from gpuplan.cli.terminal import print_points, print_table
    from gpuplan.reports.usage.output import text_table

    if savings := written.tables.get("savings"):
        print("\nWhat gpuplan saved")
        figures = text_table(savings, written.data).rows
        print_points([f"{name}: {value} ({basis}), {remark}." for name, value, basis, remark in figures])
    if budgets := written.tables.get("budgets"):
        print_table(text_table(budgets, written.data))
