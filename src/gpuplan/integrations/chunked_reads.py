"""Reading a long span of time from a source that refuses, or is too slow for, a query that is too wide."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from gpuplan.model.errors import OutageError
from gpuplan.model.units import DAY, MINUTE, Instant

T = TypeVar("T")

LONGEST, SHORTEST = DAY, 5 * MINUTE
# After this many answers in a row, a chunk twice as long is tried.
WIDENED_AFTER = 8


def read_in_chunks(
    read: Callable[[Instant, Instant], T], since: Instant, until: Instant, overlap: float
) -> Iterator[tuple[Instant, T]]:
    """The end of each chunk and what was read for it, oldest first. Each begins `overlap` seconds early.

    A chunk that fails is tried again at a quarter of its length. The failure of the shortest is raised.
    """
    length, answers = float(LONGEST), 0
    while True:
        end = min(since + length, until)
        try:
            found = read(since - overlap, end)
        except OutageError:
            if min(length, until - since) <= SHORTEST:
                raise
            length, answers = max((end - since) / 4, SHORTEST), 0
            continue
        yield end, found
        if end == until:
            return
        since, answers = end, answers + 1
        if answers % WIDENED_AFTER == 0:
            length = min(2 * length, LONGEST)
