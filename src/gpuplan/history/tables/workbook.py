"""A sheet from an Excel workbook."""

import io
import warnings
import zipfile
from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from gpuplan.domain.errors import InputError
from gpuplan.history.sheet import Sheet
from gpuplan.history.tables.cells import cell_text
from gpuplan.history.tables.grid import MOST_TITLE_ROWS, Row, breadth, names_known, sheet_of
from gpuplan.history.tables.limits import check_bytes

EXCEL_ROWS = 2**20
DAY_ZERO = datetime(1899, 12, 31)  # noqa: DTZ001


def read_workbook(path: Path, content: bytes, known: Collection[str]) -> Sheet:
    """The table is on the sheet whose header has the most of the `known` headings."""
    import openpyxl

    try:
        _check_archive(path, content)
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions, which are not read.
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            return _table(path, book.worksheets, known)
    except (InputError, MemoryError):
        raise
    except Exception:  # openpyxl has no error of its own: damage raises whatever it happens to cause.
        raise InputError(f"{path}: is a damaged xlsx file. Save it again, or as CSV.") from None


def _check_archive(path: Path, content: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_bytes(path, sum(member.file_size for member in archive.infolist()), len(content))
        if "[Content_Types].xml" not in archive.namelist():
            raise InputError(f"{path}: is a zip file, but not xlsx. Unpack it, or save it as xlsx or CSV.")


def _table(path: Path, pages: list[Any], known: Collection[str]) -> Sheet:
    def fitness(row: Row) -> tuple[int, int]:
        matched = names_known(row[1], known)
        return (matched, 0) if matched > 1 else (0, breadth(row[1]))

    early = {page: list(islice(_rows(page), MOST_TITLE_ROWS)) for page in pages}
    headers = {page: max(rows, key=fitness) for page, rows in early.items() if rows}
    if not headers:
        raise InputError(f"{path}: is empty. Export the table again, with its header.")
    page = max(headers, key=lambda page: (page.sheet_state == "visible", fitness(headers[page])))
    first, headings = headers[page]
    margin = next(position for position, heading in enumerate(headings) if heading)
    if margin and all(cells[margin - 1 : margin] != [""] for n, cells in early[page] if n > first):
        margin -= 1  # An index, which has no heading.
    rows = ((n, cells[margin:]) for n, cells in dropwhile(lambda row: row[0] < first, _rows(page)))
    sheet = sheet_of(path, rows, place="row", ragged=True)
    sheet.format = "xlsx"
    if others := [repr(other.title) for other in headers if other is not page]:
        sheet.note(f"The table is the sheet {page.title!r}. Not read: {', '.join(others)}.")
    return sheet


def _rows(page: Any) -> Iterator[Row]:
    page.reset_dimensions()  # Some programs state them wrongly.
    for number, cells in enumerate(islice(page.iter_rows(), EXCEL_ROWS), 1):
        if any(texts := [_text(cell).strip() for cell in cells]):
            yield number, texts


def _text(cell: Any) -> str:
    """The number 7 in the format 000 is shown, and meant, as 007."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    # In the format h:mm, 30 hours are a time on the first day of 1900. Excel's calendar slips in March.
    if isinstance(cell.value, datetime) and (cell.value.year, cell.value.month) in ((1900, 1), (1900, 2)):
        return cell_text(cell.value - DAY_ZERO)
    return cell_text(cell.value)
