"""When the worker's main loop last turned, and up to when it has read all that the broker has sent it."""

import time
from typing import Any

import amqp
from celery.concurrency.solo import TaskPool as SoloPool
from celery.worker import state

from celery_retrykit.worker.round_trips import read_until

_EVERY = 1.0


class MainLoop:
    """The times are by `time.monotonic`."""

    def __init__(self, consumer: Any, tracks_jobs: bool) -> None:
        self.consumer, self.tracks_jobs = consumer, tracks_jobs
        self.turned_at = self.caught_up_at = time.monotonic()
        #: When the loop itself last ran. Without an event loop, as under gevent, the timer turns without it.
        self.ran_at = self.turned_at
        #: The patch "redis-fetch" sets this. Redis then lists a message as unacknowledged even before it is read.
        self.fetches_atomically = False
        self._jobs_begun, self._timer, self._has_asked = 0, None, False

    def watch(self) -> None:
        """Called at each connection, since Celery clears its timers when it loses one."""
        if self._timer:
            self._timer.cancel()
        self._note_run()
        self._timer = self.consumer.timer.call_repeatedly(_EVERY, self._turn)

    def _turn(self) -> None:
        channel = getattr(self.consumer.task_consumer, "channel", None)
        if self.tracks_jobs and isinstance(channel, amqp.Channel):
            # RabbitMQ also delivers into a dead connection. Its answer comes behind all that it has sent before.
            self.caught_up_at = max(self.caught_up_at, read_until(channel))
        elif channel and (self.fetches_atomically or not self._may_have_unread_messages()):
            self.caught_up_at = self.turned_at
        self.turned_at, self._jobs_begun = time.monotonic(), state.all_total_count[0]
        if self.consumer.hub:
            self._note_run()
        elif not self._has_asked:
            self._has_asked = True
            self.consumer.call_soon(self._note_run)

    def _note_run(self) -> None:
        self.ran_at, self._has_asked = time.monotonic(), False

    def waits_for_a_job(self) -> bool:
        """The solo pool runs its job in the loop, and a green pool that is full makes the loop wait for a slot."""
        pool, running = self.consumer.pool, len(state.active_requests)
        return running > 0 if isinstance(pool, SoloPool) else bool(pool.is_green and running >= pool.limit)

    def _may_have_unread_messages(self) -> bool:
        has_begun_one = state.all_total_count[0] != self._jobs_begun
        return self.waits_for_a_job() or (isinstance(self.consumer.pool, SoloPool) and has_begun_one)
