"""Keeping Redis's copy of the pauses and overrides up to date."""

import time

from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.control_cache import KINDS
from celery_retrykit.stores.control_snapshots import ControlSnapshot, RedisControlSnapshot


def snapshot_in_redis(runtime: Runtime) -> RedisControlSnapshot | None:
    """None if there is no Redis, or if Redis is where the pauses and overrides are stored."""
    if runtime.database and runtime.redis:
        return RedisControlSnapshot(runtime.redis, runtime.prefix, runtime.scope.suffix)
    return None


def update_snapshot(runtime: Runtime) -> None:
    """Copy the pauses and overrides to Redis after a change. Workers do that too, but none may be running."""

    def update() -> None:
        with unless_down("Cannot copy the pauses and overrides to Redis; a worker will"):
            if copy := snapshot_in_redis(runtime):
                copy.write(ControlSnapshot(time.time(), runtime.need_controls().store.read(KINDS)))

    runtime.need_failures().after_commit(update)
