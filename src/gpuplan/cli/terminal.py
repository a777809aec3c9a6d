"""Tables, progress bars and times, as the commands show and take them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from rich import box
from rich.console import Console
from rich.progress import Progress, TaskID
from rich.table import Table as RichTable
from rich.text import Text

from gpuplan.domain.errors import InputError
from gpuplan.domain.units import Instant
from gpuplan.reporting.comparison import Table


def print_table(table: Table) -> None:
    shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(table.header):
        # Headings wrap, so that figures need not.
        width = max(len(text) for text in (*heading.split(), *(row[index] for row in table.rows)))
        shown.add_column(
            Text(heading), justify="right" if index else "left", max_width=width, overflow="fold"
        )
    for row in table.rows:
        shown.add_row(*map(Text, row))
    console = Console(highlight=False)
    console.print(Text(f"\n{table.title}", style="bold"), shown, sep="")
    if table.note:
        console.print(Text(table.note, style="dim"))


@contextmanager
def progress_bars() -> Iterator[Callable[[str, float], None]]:
    """Yields a function that takes a title and the share done. Each title gets a bar, on standard error."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bars: dict[str, TaskID] = {}

        def on_progress(title: str, share: float) -> None:
            if title not in bars:
                bars[title] = progress.add_task(title, total=1)
            progress.update(bars[title], completed=share)

        yield on_progress


def parse_time(option: str, text: str) -> Instant:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{option}: '{text}' is not a time. Write it like 2026-03-01T00:00Z.") from None
    if time.tzinfo is None:
        raise InputError(
            f"{option}: '{text}' has no time zone. Write it like {time:%Y-%m-%dT%H:%M}Z for UTC."
        )
    return time.timestamp()
