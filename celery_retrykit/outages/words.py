"""An outage in words for a page or a command. The log has the error itself."""

from collections.abc import Iterator
from itertools import islice

import redis

from celery_retrykit.capture import message_of
from celery_retrykit.log import error_line
from celery_retrykit.outages import is_outage
from celery_retrykit.outages.health import NotAnswering
from celery_retrykit.outages.reporting import REDIS, server_of
from celery_retrykit.text import one_line

REDIS_IS_DOWN = "Redis does not answer, so the jobs and breakers that it keeps cannot be shown or changed."
_DEEPEST = 10


def cannot_reach(what: str, error: BaseException) -> str:
    if server_of(error) == REDIS and not reason_in(error):
        return REDIS_IS_DOWN
    return f"Cannot reach {what}{reason_in(error)}."


def reason_in(error: BaseException) -> str:
    """In brackets, after a space. It is empty if the server is simply down, since the error then adds nothing."""
    if not is_outage(error):
        return f" ({error_line(error)})"
    is_down = any(map(_is_silence, islice(_causes(error), _DEEPEST)))
    return "" if is_down else f" ({one_line(message_of(error, 300), 300)})"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _is_silence(error: BaseException) -> bool:
    has_timed_out = isinstance(error, TimeoutError | redis.TimeoutError | NotAnswering)
    return has_timed_out or (isinstance(error, OSError) and bool(error.errno))
