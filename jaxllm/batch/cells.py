"""Converts the value of a table's cell to JSON and to text."""

import base64
import datetime
import json
import math
from typing import Any


def as_json(value: Any) -> Any:
    """Returns a value that JSON can hold. What it has no type for, such as a date, becomes text."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def as_text(value: Any) -> str:
    """Returns text as it is, an empty text for a null, and anything else as JSON spells it."""
    if (value := as_json(value)) is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
