"""Deleting old rows, a few at a time."""

import time
from datetime import UTC, datetime

from celery_retrykit.runtime import Runtime

_ROWS = 200
_BETWEEN_BATCHES = 0.2
_LONGEST_PAUSE = 60.0
_BATCHES_KEPT_FOR = 30 * 86400.0


def prune(runtime: Runtime) -> float:
    """The dispatcher's duty."""
    now, more = time.time(), False
    ages = {status: age for status, age in runtime.settings.RETENTION if age is not None}
    for status, age in ages.items():
        more |= runtime.need_failures().prune(status, datetime.fromtimestamp(now - age, UTC), _ROWS) == _ROWS
    runtime.batches.prune(now - _BATCHES_KEPT_FOR)
    return _BETWEEN_BATCHES if more else max(min([_LONGEST_PAUSE, *ages.values()]), 1.0)
