"""Adding search terms to the jobs that were stored without them: by version 0.1, or by a process that is no worker."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from celery_retrykit.jobs import rows
from celery_retrykit.jobs.describing import describe, may_open
from celery_retrykit.messages.envelope import Envelope, NewerFormat, UnopenedMessage, UnreadableMessage
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import ROW_FORMAT, Row
from celery_retrykit.stores.index import About
from celery_retrykit.stores.parking import ParkingStore
from celery_retrykit.waiting.parking import describe_parked

_TURN = 0.1
_LEAST_REST = 5.0
#: A pass is followed by a rest this many times as long as it spent on finding nothing to do.
_REST_FACTOR = 100


class Indexer:
    """A duty, for the rows or for one parking store. It works in short turns, so that other duties get theirs."""

    def __init__(self, runtime: Runtime, parking: ParkingStore | None = None) -> None:
        self.runtime, self.parking = runtime, parking
        self._steps: Iterator[bool] | None = None
        self._idle = 0.0

    def __call__(self) -> float:
        steps, self._steps = self._steps or self._one_pass(), None  # after an error, it starts again
        end = (last := time.monotonic()) + _TURN
        for has_indexed in steps:
            self._idle += 0 if has_indexed else time.monotonic() - last
            if (last := time.monotonic()) > end:
                self._steps = steps
                return _TURN
        idle, self._idle = self._idle, 0.0
        return max(_LEAST_REST, _REST_FACTOR * idle)

    def _one_pass(self) -> Iterator[bool]:
        store = self.parking or self.runtime.need_failures()
        index = partial(self._index_parked, self.parking) if self.parking else self._index_row
        for page in store.unindexed():
            yield False
            yield from map(index, page)

    def _index_row(self, job_id: str) -> bool:
        store = self.runtime.need_failures()

        def step(row: Row) -> Row | None:
            if row.part is not None or row.format_version > ROW_FORMAT:
                return None
            try:
                envelope = self.runtime.codec.load(store.message(job_id))
            except NewerFormat:
                return None
            except UnreadableMessage:
                return row.described(About())
            if self._is_for_another(envelope):
                return None
            return row.described(describe(self.runtime, envelope, row.error_text, row=row))

        return rows.change(store, job_id, step) is not None

    def _index_parked(self, store: ParkingStore, key: str) -> bool:
        with suppress(UnreadableMessage):
            if job := store.peek(key):
                envelope = self.runtime.codec.load(job.message)
                if self.runtime.task_named(job.task_name) and not self._is_for_another(envelope):
                    store.rewrite(
                        replace(job, about=describe_parked(self.runtime, envelope, job.kind), message=b"")
                    )
                    return True
        return False

    def _is_for_another(self, envelope: Envelope) -> bool:
        """Whether this process may not open the message, which a worker that runs its task may."""
        try:
            envelope.payload(may_open(self.runtime, envelope))
        except UnreadableMessage as error:
            return isinstance(error, UnopenedMessage)
        return False
