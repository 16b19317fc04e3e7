"""Doing without what a server refuses to this user, as an ACL or a proxy may."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from celery_retrykit.log import error_line, logger
from celery_retrykit.outages import is_outage

#: A server that has refused something is not asked for it again for this long, since it may log each refusal.
_ASK_AGAIN_AFTER = 600.0
T = TypeVar("T")


class Permission:
    def __init__(self, what: str, refusal: type[Exception] = Exception) -> None:
        """By default any error but an outage is a refusal, since each server and client has its own for that."""
        self.what, self.refusal, self._refused_at = what, refusal, -math.inf

    def seconds_to_wait(self) -> float:
        return max(self._refused_at + _ASK_AGAIN_AFTER - time.monotonic(), 0)

    def use(self, call: Callable[[], T]) -> T | None:
        """None if it is refused. An outage is raised."""
        if self.seconds_to_wait():
            return None
        try:
            return call()
        except self.refusal as error:
            if is_outage(error):
                raise
            if self._refused_at == -math.inf:
                logger.info("Cannot %s, so retrykit does without (%s)", self.what, error_line(error))
            self._refused_at = time.monotonic()
            return None
