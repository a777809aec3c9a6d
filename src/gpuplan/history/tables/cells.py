"""Typed values as the text that a person would have typed, so that every container is read alike."""

import json
import math
import unicodedata
from datetime import timedelta


def cell_text(value: object) -> str:
    match value:
        case str():
            return unicodedata.normalize("NFC", value).replace("\0", "")
        case None:
            return ""
        case float() if math.isnan(value):
            return ""
        case float() if value.is_integer() and abs(value) < 1e20:
            return str(int(value))
        case timedelta():
            return f"{value.total_seconds():f} s"
        case bytes():
            return cell_text(value.decode(errors="replace"))
        case list() if not any(isinstance(item, dict | list) for item in value):
            return " ".join(map(cell_text, value))
        case list() | dict():
            return json.dumps(value, default=str)
    return str(value)
