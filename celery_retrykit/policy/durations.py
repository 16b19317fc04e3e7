"""Lengths of time, as people write them and as we print them."""

import re
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated

import pytimeparse2
from pydantic import BeforeValidator

from celery_retrykit.policy.errors import PolicyError, brief

DurationLike = float | str | timedelta

#: No wait is longer than ten years, so every due time is a valid date.
LONGEST = 10 * 365 * 86400.0

# pytimeparse2 reads a number with two points, or a lone point, as zero.
_BROKEN_NUMBER = re.compile(r"\.\d*\.|(?<!\d)\.(?!\d)")
# It also takes the digit that follows "mo" or "yr" for a part of that word.
_AFTER_A_UNIT = re.compile(r"(?<=[^\W\d])(?=\d)")


def to_seconds(value: object) -> float:
    seconds: float | Decimal | None = None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        if len(value) <= 100 and not _BROKEN_NUMBER.search(value):
            seconds = pytimeparse2.parse(_AFTER_A_UNIT.sub(" ", value.strip()))
    elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        seconds = value
    if seconds is None or seconds != seconds:
        raise PolicyError(f"{brief(value)} is not a duration. Write seconds (90), '1m 30s' or a timedelta.")
    if seconds < 0:
        raise PolicyError(f"{brief(value)} is negative. Write a duration of zero or more.")
    if seconds > LONGEST:
        raise PolicyError(f"{brief(value)} is too long. Write a duration of at most 10 years.")
    return float(seconds)


Duration = Annotated[float, BeforeValidator(to_seconds)]


def in_words(seconds: float) -> str:
    """A rounded duration, such as '500 ms', '2.5 s' or '4 h'."""
    if 0 < seconds < 1:
        return f"{seconds * 1000:.3g} ms"
    for unit, size, start in (("d", 86400, 2 * 86400), ("h", 3600, 3600), ("min", 60, 120)):
        if seconds >= start:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{round(seconds, 1):g} s"


def from_now(moment: datetime, now: datetime) -> str:
    seconds = round((moment - now).total_seconds())
    return f"in {in_words(seconds)}" if seconds > 0 else f"{in_words(-seconds)} ago"
