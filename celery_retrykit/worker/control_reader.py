"""How a worker learns the pauses and overrides: from their store or, if that is down, from Redis or its peers."""

import math
import time
from contextlib import suppress
from typing import Any

from celery.worker.control import inspect_command

from celery_retrykit.jobs.control_snapshots import snapshot_in_redis
from celery_retrykit.log import warn_rarely
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.control_cache import KINDS
from celery_retrykit.stores.control_snapshots import ControlSnapshot

#: An unchanged copy is written again after this long, in case Redis has lost it or was down.
_COPY_EVERY = 30.0
_ANSWERS_WITHIN = 2.0
#: The brokers on which Celery's workers can be asked.
_HAVE_REMOTE_CONTROL = ("amqp", "redis")


class ControlReader:
    def __init__(self, runtime: Runtime, consumer: Any) -> None:
        self.runtime, self.in_redis = runtime, snapshot_in_redis(runtime)
        #: Workers of another deployment may share the broker.
        self.deployment = runtime.prefix + runtime.scope.suffix
        self.known: ControlSnapshot | None = None
        self._copied_at = -math.inf
        consumer.retrykit_controls = self
        runtime.control_cache.share()

    def start(self) -> None:
        """Before the first job."""
        try:
            self.refresh()
        except Exception as error:
            if self.known is None:
                with suppress(Exception):  # nothing here may keep the worker from starting
                    self._ask_other_workers()
            outcome = "a copy of them is used" if self.known else "jobs run without them"
            warn_rarely(f"Cannot read the pauses and overrides, so {outcome} for now", error)

    def refresh(self) -> None:
        """A duty of the worker's main process."""
        controls = self.runtime.controls
        try:
            read = ControlSnapshot(time.time(), controls.store.read(KINDS) if controls else [])
        except Exception:
            with unless_down("Cannot read the copy of the pauses and overrides in Redis"):
                self._take_if_newer(self.in_redis.read() if self.in_redis else None)
            raise
        has_changed = self.known is None or read.records != self.known.records
        self._take(read)
        if self.in_redis and (has_changed or time.monotonic() - self._copied_at > _COPY_EVERY):
            self._copied_at = time.monotonic()
            with unless_down("Cannot copy the pauses and overrides to Redis"):
                self.in_redis.write(read)

    def _take(self, copy: ControlSnapshot) -> None:
        self.known = copy
        self.runtime.control_cache.post(copy.records)

    def _take_if_newer(self, copy: ControlSnapshot | None) -> None:
        if copy and (self.known is None or copy.at > self.known.at):
            self._take(copy)

    def _ask_other_workers(self) -> None:
        app = self.runtime.app
        with app.connection_for_write() as connection:
            if (
                app.conf.worker_enable_remote_control
                and connection.transport.driver_type in _HAVE_REMOTE_CONTROL
            ):
                question = {"deployment": self.deployment}
                replies = app.control.broadcast(
                    "retrykit_controls", question, connection=connection, reply=True, timeout=_ANSWERS_WITHIN
                )
                for answer in (answer for reply in replies for answer in reply.values()):
                    if "snapshot" in answer:  # a worker without retrykit answers with an error
                        self._take_if_newer(ControlSnapshot.load(answer["snapshot"]))


@inspect_command(visible=False)  # type: ignore[untyped-decorator]
def retrykit_controls(state: Any, deployment: str = "", **_: Any) -> dict[str, str]:
    """The pauses and overrides that this worker knows."""
    reader = getattr(state.consumer, "retrykit_controls", None)
    return (
        {"snapshot": reader.known.dump()}
        if reader and reader.known and reader.deployment == deployment
        else {}
    )
