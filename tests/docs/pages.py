"""The manual, as Markdown tokens."""

from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "docs/**/*.md", "models/*.md", "data/*.md")
    for path in sorted(ROOT.glob(pattern))
]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page, *languages):
    """An indented block's language is the empty one."""
    return [t.content for t in tokens(page) if t.type in ("fence", "code_block") and t.info in languages]


def spans(parts, kind):
    return [child for token in parts for child in token.children or () if child.type == kind]


def table(page, *header):
    """The rows of the page's table whose header begins so. A cell is the list of what it has in backticks."""
    parts, rows, found = tokens(page), [], False
    for index, token in enumerate(parts):
        if token.type == "tr_open":
            end = next(n for n in range(index, len(parts)) if parts[n].type == "tr_close")
            cells = [part for part in parts[index:end] if part.type == "inline"]
            if parts[index - 1].type == "thead_open":
                found = tuple(cell.content for cell in cells[: len(header)]) == header
            elif found:
                rows.append([[code.content for code in spans([cell], "code_inline")] for cell in cells])
    assert rows, f"{page} has no table headed {header}"
    return rows
