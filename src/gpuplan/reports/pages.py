"""What the HTML reports share: their folder, writing a page with its Plotly charts, and CSV."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from gpuplan.model.errors import InputError

# The colours of the charts' layers.
JOBS, SERVING, HEADROOM, UNMET, DOWN = "#3b6fb6", "#e8912d", "#f8dcb8", "#c62828", "#9aa1ad"

_PAGES = Environment(loader=PackageLoader("gpuplan.reports"), autoescape=True, undefined=StrictUndefined)

_FORMULA = re.compile(r"[=+\-@\t\r](?![\d.]*$)")


def make_folder(out: Path, files: Sequence[str] = ()) -> None:
    """Create `out` and check that `files` can be written, so that a bad path does not waste the work."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: {out} cannot be a folder ({error.strerror}). Name another.") from None
    with writing_to(out):
        TemporaryFile(dir=out).close()
        for name in files:
            if (out / name).exists():
                (out / name).open("a").close()


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    """Turn a failure to write in `out` into advice on `--out`."""
    try:
        yield
    except OSError as error:
        path = error.filename if error.filename and Path(error.filename).exists() else out
        raise InputError(
            f"--out: {path} cannot be written ({error.strerror or error}). Fix that, or name another folder."
        ) from None


def write_page(template: str, path: Path, charts: Mapping[str, Any], **values: Any) -> None:
    """Render a template to one HTML file that holds its own charts and scripts."""
    drawing = {"full_html": False, "include_plotlyjs": False, "config": {"displayModeBar": False}}
    drawn = {
        name: Markup(chart.to_html(div_id=f"chart-{index}", **drawing))
        for index, (name, chart) in enumerate(charts.items())
    }
    page = _PAGES.get_template(template).render(plotly=Markup(get_plotlyjs()), charts=drawn, **values)
    path.write_text(page, encoding="utf-8")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([_as_text(cell) for cell in row] for row in rows)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as `=cmd()`; after an apostrophe it shows it."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def styled(figure: Any, unit: str) -> Any:
    """Give a Plotly chart over time the look that the reports share."""
    return figure.update_layout(
        template="simple_white",
        height=320,
        margin={"l": 60, "r": 20, "t": 10, "b": 40},
        xaxis_title="UTC",
        yaxis_title=unit,
        hovermode="x unified",
        showlegend=True,
        legend={"orientation": "h", "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
    )
