"""How much a file may hold. Each limit is far above real use, and is checked early."""

from pathlib import Path

from gpuplan.domain.errors import InputError

MOST_BYTES = 4 * 2**30
MOST_ROWS = 20_000_000
MOST_COLUMNS = 1_000
MOST_CELLS = 200_000_000
LONGEST_CELL = 131_072  # The csv module's own limit.
DEEPEST_JSON = 100
# Real tables pack 5 to 50 times. Small ones may pack as well as they like.
MOST_PACKING, ALWAYS_UNPACKED = 400, 64 * 2**20


def check_bytes(path: Path, size: int, packed: int | None = None) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{path}: holds over {MOST_BYTES >> 30} GB. Split it into several files.")
    if packed is not None and size > max(ALWAYS_UNPACKED, MOST_PACKING * packed):
        raise InputError(
            f"{path}: unpacks to over {MOST_PACKING} times its size. If it is a table, give it unpacked."
        )


def check_shape(path: Path, rows: int, columns: int) -> None:
    if rows > MOST_ROWS:
        raise InputError(f"{path}: has over {MOST_ROWS:,} rows. Split it into several files.")
    if columns > MOST_COLUMNS:
        raise InputError(f"{path}: has over {MOST_COLUMNS:,} columns. Export fewer.")
    if rows * columns > MOST_CELLS:
        raise InputError(f"{path}: has over {MOST_CELLS:,} cells. Export fewer columns, or split it.")
