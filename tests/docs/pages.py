"""The manual, as Markdown tokens."""

import re
import shlex
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
TUTORIAL = "docs/tutorial.md"
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "docs/**/*.md", "data/*.md")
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


def commands(page):
    """What follows `gpuplan` on each line of the page's shell blocks."""
    lines = re.findall(r"(?m)^gpuplan (.*)", "".join(blocks(page, "", "sh")).replace("\\\n", ""))
    return [shlex.join(shlex.split(line, comments=True)) for line in lines]


def set_up_tutorial(folder):
    """Make a folder what a reader has after the tutorial's second step."""
    for examples in ("configs", "data"):
        (folder / examples).symlink_to(ROOT / examples)
    (folder / "gpuplan.yaml").write_text(blocks(TUTORIAL, "yaml")[0])
