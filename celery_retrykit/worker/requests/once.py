"""The request of a job that must not be repeated: mark its start, acknowledge its message, and only then run it.

No broker can then bring the job back, to any kind of worker. The mark holds the message, so a job whose worker dies
still gets its row (tracking/crashes.py).
"""

import os
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from celery.exceptions import Reject
from celery.worker import state

from celery_retrykit.capture import ErrorText
from celery_retrykit.jobs.copies import SentBy, key_by_content, key_of_copies, sent_by
from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.messages.work import MarkReference
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.sending.submit import submit
from celery_retrykit.stores.redis.starts import RedisStarts
from celery_retrykit.stores.starts import StartMark, TakenBack, Unacked
from celery_retrykit.stores.waits import WaitKind
from celery_retrykit.tracking import stand_ins
from celery_retrykit.tracking.crashes import report_crash
from celery_retrykit.worker.pending_writes import PendingWrite
from celery_retrykit.worker.prefork import go_ahead
from celery_retrykit.worker.requests import settling
from celery_retrykit.worker.requests.own_marks import Ended, OwnMarks
from celery_retrykit.worker.requests.request import RetryRequest
from celery_retrykit.worker.runs.tracer import Unsent, end_mark

_TRY_AGAIN = 3.0


class OnceRequest(RetryRequest):
    marks: OwnMarks
    #: From the acknowledgement until the job is safe elsewhere.
    _mark: StartMark | None = None
    #: Set where the marks are in the broker's own Redis, so that one script marks and acknowledges.
    _unacked: Unacked | None = None
    _acknowledged_at = 0.0
    _has_copy = _is_refused = False
    #: The child has left the job's next step, and so the end of its mark, to this process.
    _is_left_to_send = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        arrival, self._runtime = self.arrival, self.writes.runtime
        #: As they arrived.
        self._envelope, self._header = arrival.envelope, self.header()
        self._sent_by = sent_by(self._header)
        if self._runtime.starts and not self._header.work:
            # The job's id is now fixed, whoever writes its row. And no message that follows from this one is its copy.
            arrival.envelope = arrival.envelope.with_headers(self._header.but(marks=self._header.marks + 1))
            arrival.token, arrival.worker = secrets.token_hex(16), self.marks.worker.name

    def on_accepted(self, pid: int, *args: Any, **kwargs: Any) -> None:
        """A child has the job and waits for its go-ahead, or this is the job's own thread just before the body."""
        if not self.arrival.token:
            super().on_accepted(pid, *args, **kwargs)
            return
        try:
            self._is_refused = not self._begin()
        except Exception as error:
            self._is_refused = True
            self._cannot_be_handed_over(error)
        try:
            super().on_accepted(pid, *args, **kwargs)
        finally:
            self.arrival.mark = self._mark.key if self._mark and not self._is_refused else ""
            # On a green pool, `pid` stands for a greenlet.
            runs_here = pid == os.getpid() or self.consumer.pool.is_green
            is_told = runs_here or go_ahead.answer(pid, self.arrival.token, self.arrival.mark)
        if not is_told:
            self._did_not_begin()

    def _on_error(self, error: BaseException, report: Callable[[], object], return_ok: bool) -> None:
        if self._is_refused or isinstance(error, go_ahead.NotBegun):
            state.task_ready(self)
            self._did_not_begin()
        else:
            self._is_left_to_send = isinstance(error, Unsent | Reject)
            super()._on_error(error, report, return_ok)

    def _did_not_begin(self) -> None:
        if not self._is_refused:
            self._is_refused = True
            self._give_back()

    def _key(self) -> str:
        return key_of_copies(self._envelope, self._header)

    def _begin(self) -> bool:
        """Whether the body may run."""
        runtime, worker, arrival = self._runtime, self.marks.worker, self.arrival
        if worker.unacked and isinstance(runtime.starts, RedisStarts) and not runtime.settings.REDIS_URL:
            self._unacked = worker.unacked.entry_of(self.message)
        elif self._is_taken_back():
            return self._leave_to_another_worker()
        may_be_a_copy = self._sent_by is not SentBy.CELERY or (arrival.redelivered and not self._unacked)
        key = arrival.token if self._unacked and not may_be_a_copy else self._key()
        mark = StartMark(key, worker.name, arrival.token, runtime.codec.dump(arrival.envelope))
        try:
            if may_be_a_copy and not self._unacked:  # a write that hangs may still happen; a ping is harmless
                assert runtime.starts
                runtime.starts.ping()
        except Exception as error:
            warn_rarely(
                "Cannot tell whether a job has begun before, so it waits until the store is back", error
            )
            return self._put_off()
        try:
            return self._mark_and_acknowledge(mark, may_be_a_copy)
        except Exception as error:
            warn_rarely("Cannot mark the start of a job", error)
        if not (may_be_a_copy or self._unacked) and self._leave_a_stand_in(mark):
            return True

        def try_again() -> None:
            if self._mark_and_acknowledge(mark, may_be_a_copy):
                self._give_back()

        # The mark may have been written, and only this worker can then carry on with the job.
        self.writes.keep(PendingWrite(try_again, message=self.message, comes_back=False), 0.2)
        return False

    def _mark_and_acknowledge(self, mark: StartMark, may_be_a_copy: bool) -> bool:
        runtime, arrival = self._runtime, self.arrival
        if arrival.redelivered and stand_ins.take_over_old_mark(
            runtime, arrival.envelope, key_by_content(self._envelope, self._header)
        ):
            return self._drop_as_a_copy()
        starts: Any = runtime.starts
        try:
            is_first = starts.begin(mark, self._unacked) if self._unacked else starts.begin(mark)
        except TakenBack:
            return self._leave_to_another_worker()
        if not is_first and may_be_a_copy:
            return self._drop_as_a_copy()
        if not is_first:  # it was sent again on purpose, with the same id and arguments
            starts.begin(mark := replace(mark, key=mark.token))
        self._mark = mark
        self._acknowledge_now()
        return True

    def _leave_a_stand_in(self, mark: StartMark) -> bool:
        reference = MarkReference(mark=mark.key, owner=self.marks.worker.number)
        try:
            submit(self._runtime, stand_ins.stand_in(self.arrival.envelope, reference))
        except Exception:
            return False
        self._mark, self._has_copy = mark, True
        self._acknowledge_now()
        return True

    def _acknowledge_now(self) -> None:
        unacked, is_done = self.marks.worker.unacked, True
        if unacked:
            is_done = unacked.acknowledge_now(self.message, is_removed=self._unacked is not None)
        super(RetryRequest, self).acknowledge()
        self._acknowledged_at = time.monotonic()
        self._has_copy |= not (is_done and self.message.acknowledged)

    def _is_taken_back(self) -> bool:
        unacked = self.marks.worker.unacked
        return not settling.is_open(self.message.channel) or bool(
            unacked and unacked.is_taken_back(self.message)
        )

    def _leave_to_another_worker(self) -> bool:
        logger.info("%s[%s]: the broker has taken it back, so it is not run here", self.name, self.id)
        if unacked := self.marks.worker.unacked:
            unacked.acknowledge_now(self.message, is_removed=True)
        self.acknowledged = True
        return False

    def _drop_as_a_copy(self) -> bool:
        logger.info("%s[%s]: dropped, since another copy of its message has begun", self.name, self.id)
        self.is_duplicate = True
        super(RetryRequest, self).acknowledge()
        return False

    def _put_off(self) -> bool:
        """Sent again, it does not take up the prefetch of the jobs that can run."""
        later = OutgoingMessage(
            self._again(self._header.but(may_be_duplicate=True)), time.time() + _TRY_AGAIN, WaitKind.OUTAGE
        )
        done = super(RetryRequest, self).acknowledge
        self.writes.run(PendingWrite(partial(submit, self._runtime, later), done, self.message))
        return False

    def _give_back(self) -> None:
        """The job is acknowledged, but is not to run here."""
        if mark := self._mark:
            self._mark, again = None, self._again(self.header())
            self.writes.run(
                PendingWrite(
                    partial(submit, self._runtime, OutgoingMessage(again, 0)), partial(self._end, mark)
                )
            )

    def _again(self, header: Header) -> Envelope:
        """A new message has no ETA, so the header keeps the one that the task is to see."""
        eta = self._envelope.headers.get("eta") if self._sent_by is SentBy.CELERY else header.eta
        return self._envelope.with_headers(header.but(eta=eta))

    def _send_crash(self, crash: ErrorText) -> None:
        if self._mark and self.is_plain:
            report_crash(self._runtime, self.arrival.envelope, crash)
        else:
            super()._send_crash(crash)

    def _may_have_begun(self) -> bool:
        starts = self._runtime.starts
        if not (starts and (self.arrival.redelivered or self._header.may_be_duplicate)) or self._mark:
            return False
        try:
            return starts.has(self._key())
        except Exception:
            return True

    def _comes_back(self) -> bool:
        return self._mark is None

    def _settled(self, requeued: bool) -> None:
        if requeued:
            self._give_back()
        elif mark := self._mark:
            self._mark = None
            self._end(mark)

    def _end(self, mark: StartMark) -> None:
        # A child ends the mark of a run that it finishes, and `OwnMarks` that of a crash, within a second.
        if self._is_refused or self._is_left_to_send or self._terminated:
            end_mark(self._runtime, mark.key, mark.worker)
        self.marks.ended[mark.key] = Ended(
            self.id,
            self._header,
            self.arrival.envelope,
            self._sent_by,
            self._acknowledged_at,
            channel=None if self._unacked else self.message.channel,
            has_copy=self._has_copy,
            is_redelivered=self.arrival.redelivered,
            has_crashed=self._decided,
        )
