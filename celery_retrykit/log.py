"""retrykit's logger, and a way to report an outage without a flood."""

import logging
import time

from celery_retrykit.capture import message_of, type_of
from celery_retrykit.text import one_line

logger = logging.getLogger("celery_retrykit")

_QUIET_FOR = 60.0
_last_warned: dict[str, float] = {}


def warn_rarely(problem: str, error: BaseException) -> None:
    """Log `problem` at most once a minute in this process."""
    now = time.monotonic()
    if problem not in _last_warned or now - _last_warned[problem] >= _QUIET_FOR:
        _last_warned[problem] = now
        logger.warning("%s (%s)", problem, error_line(error))


def error_line(error: BaseException) -> str:
    return f"{type_of(error).removeprefix('builtins.')}: {one_line(message_of(error, 300), 300)}"
