"""The pace that a person gives for a requeue or a resume."""

import math
from contextlib import suppress
from typing import Any

from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.policy.errors import brief

SLOWEST_RATE, FASTEST_RATE = 0.001, 10_000


def check_rate(rate: Any) -> float:
    number = math.nan
    with suppress(TypeError, ValueError):
        number = math.nan if isinstance(rate, bool) else float(rate)
    if not SLOWEST_RATE <= number <= FASTEST_RATE:
        limits = f"from {SLOWEST_RATE} to {FASTEST_RATE}"
        raise RequeueError(f"{brief(rate)} is not a rate. Give the jobs a second as a number {limits}.")
    return number
