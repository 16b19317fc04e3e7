"""Deleting old rows, a few at a time, and the batches and steering records that are long over."""

import time
from datetime import UTC, datetime

from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.control_cache import Override

_ROWS = 200
_BETWEEN_BATCHES = 0.2
_LONGEST_PAUSE = 60.0
_BATCHES_KEPT_FOR = 30 * 86400.0
_ENDED_CONTROLS_KEPT_FOR = 86400.0


def prune(runtime: Runtime) -> float:
    """The leader's duty."""
    now, more = time.time(), False
    ages = {status: age for status, age in runtime.settings.RETENTION if age is not None}
    for status, age in ages.items():
        more |= runtime.need_failures().prune(status, datetime.fromtimestamp(now - age, UTC), _ROWS) == _ROWS
    runtime.batches.prune(now - _BATCHES_KEPT_FOR)
    if not more:
        _prune_controls(runtime, now - _ENDED_CONTROLS_KEPT_FOR)
    return _BETWEEN_BATCHES if more else max(min([_LONGEST_PAUSE, *ages.values()]), 1.0)


def _prune_controls(runtime: Runtime, before: float) -> None:
    """A pause is not among them. It goes when its last job has been released."""
    controls = runtime.need_controls()
    for override in controls.all(Override):
        if override.until is not None and override.until < before:
            controls.delete(override)
    for kind, name, revision, _ in controls.store.read(["turn"]):  # version 0.2 has left these behind
        controls.store.write(kind, name, revision, None)
