"""A worker that imports this lists, in Redis, the time at which it learns of each pause."""

import time

from benchmarks import bodies
from celery_retrykit.stores.control_cache import ControlCache
from celery_retrykit.stores.controls import Stored

_post = ControlCache.post
_seen: set[str] = set()


def post(cache: ControlCache, stored: list[Stored]) -> None:
    _post(cache, stored)
    if new := {id_ for _, id_, _, _ in stored} - _seen:
        _seen.update(new)
        bodies.counters.rpush("paused", time.time())


ControlCache.post = post
