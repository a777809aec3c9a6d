"""A file's bytes, its text and its JSON, each within limits."""

import json
from pathlib import Path
from typing import Any

from gpuplan.history.tables.delimited import content_of, decode

__all__ = ["content_of", "decode", "json_in"]


def json_in(path: Path, text: str) -> Any:
    """None if the text is not JSON."""
    return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
