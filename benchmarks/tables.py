"""Markdown tables, printed a row at a time, and the targets that a benchmark holds."""

from collections.abc import Mapping


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print(f"{'|---' * len(cells)}|")


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def verdict(targets: Mapping[str, bool]) -> int:
    """Print each target, and give the exit status."""
    print()
    for target, is_met in targets.items():
        print(f"{'met   ' if is_met else 'MISSED'}  {target}")
    return 0 if all(targets.values()) else 1
