"""The start marks of this worker, after their jobs have ended.

The process that ran the body drops the mark's message. The key stays for as long as a copy of that message may come.
"""

import time
from collections import defaultdict
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

from celery_retrykit.jobs import rows
from celery_retrykit.jobs.copies import SentBy, outboxed_with_copies
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import HEADER, Header
from celery_retrykit.messages.work import CrashToJudge, MarkReference
from celery_retrykit.sending.submit import submit
from celery_retrykit.stores.starts import KEEP_IF_UNSURE
from celery_retrykit.tracking.stand_ins import stand_in
from celery_retrykit.worker import round_trips
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.pending_writes import PendingWrite
from celery_retrykit.worker.requests import settling

_TICK = 1.0
#: A broker has stored an acknowledgement if it still answers this much later. By then, too, a sender that could not
#: tell whether its job was published has put it in the outbox.
_SURE_AFTER = 5.0
#: For a message that may have been sent twice.
_KEEP_FOR_COPIES = 3600.0
_AT_ONCE = 500


class Ended(NamedTuple):
    task_id: str
    header: Header
    #: None once the store has no need to hear of this end.
    envelope: Envelope | None
    sent_by: SentBy
    #: When the message was acknowledged, on the monotonic clock.
    acknowledged_at: float
    #: The one that took the acknowledgement. None if that was one step with the mark.
    channel: Any
    #: Its acknowledgement has failed, or a message stands in for its mark.
    has_copy: bool
    is_redelivered: bool
    has_crashed: bool


class OwnMarks:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.runtime = worker, worker.runtime
        self._keep_for_copies = _KEEP_FOR_COPIES
        if self.runtime.broker.repeats:  # an acknowledgement that fails unseen shows only after this timeout
            self._keep_for_copies += self.runtime.broker.visibility_timeout or 0
        self.ended: dict[str, Ended] = {}

    def has_seen_the_end(self, task: Any, message: Any) -> bool:
        """Whether this message stands in for a job that has ended here. While the store is down, nobody else knows."""
        if '"doubt"' not in (raw := str(message.headers.get(HEADER))):
            return False
        work = Header.read(raw, str(message.headers.get("id"))).work
        reference = work.reference if isinstance(work, CrashToJudge) else None
        if reference is None or (end := self.ended.get(reference.mark)) is None:
            return False
        self.ended[reference.mark] = end._replace(envelope=None)
        return True

    def close(self) -> None:
        try:
            while self._close_some(is_last=True):
                pass
        except Exception:
            self._send_the_ends()

    def _send_the_ends(self) -> None:
        """Or else those jobs would be taken for crashed when the store is back."""
        try:
            for key, end in self.ended.copy().items():
                if end.envelope and not end.has_crashed:
                    reference = MarkReference(mark=key, owner=self.worker.number, has_ended=True)
                    submit(self.runtime, stand_in(end.envelope, reference))
        except Exception as error:
            warn_rarely(
                "Cannot note the end of this worker's last jobs, so they may get rows as crashed", error
            )

    def close_due(self) -> float:
        """A duty."""
        return 0 if self._close_some() == _AT_ONCE else _TICK

    def _close_some(self, is_last: bool = False) -> int:
        if (starts := self.runtime.starts) is None:
            return 0
        is_open, read_until, now = cache(settling.is_open), cache(round_trips.read_until), time.monotonic()

        def is_sure(end: Ended) -> bool:
            if end.channel is None:
                return end.sent_by is not SentBy.THE_OUTBOX or now - end.acknowledged_at >= _SURE_AFTER
            return is_open(end.channel) and read_until(end.channel) - end.acknowledged_at >= _SURE_AFTER

        def is_due(end: Ended) -> bool:
            is_cut_off = end.channel is not None and not is_open(end.channel)
            return is_last or end.has_copy or end.has_crashed or is_cut_off or is_sure(end)

        some = dict(islice(((key, end) for key, end in self.ended.copy().items() if is_due(end)), _AT_ONCE))
        sent_twice = self._sent_twice(
            [end.task_id for end in some.values() if end.sent_by is SentBy.THE_OUTBOX]
        )
        groups: defaultdict[float, list[str]] = defaultdict(list)
        for key, end in some.items():
            if end.has_copy or not is_sure(end):
                groups[KEEP_IF_UNSURE].append(key)
            else:
                groups[self._keep_for_copies if self._may_come_again(end, sent_twice) else 0].append(key)
        for keep_for, keys in groups.items():
            for key in starts.close(keys, self.worker.name, keep_for):
                if not some[key].has_crashed:
                    self.worker.writes.keep(
                        PendingWrite(partial(rows.withdraw_crash, self.runtime, some[key].header))
                    )
            for key in keys:
                self.ended.pop(key, None)
        return len(some)

    def _may_come_again(self, end: Ended, sent_twice: set[str]) -> bool:
        was_sent_twice = end.sent_by is SentBy.RETRYKIT or end.task_id in sent_twice
        # An earlier delivery can be in the memory of a worker that was frozen, and has not seen its connection go.
        return was_sent_twice or self.runtime.broker.repeats or bool(end.channel and end.is_redelivered)

    def _sent_twice(self, task_ids: list[str]) -> set[str]:
        try:
            return outboxed_with_copies(self.runtime, task_ids)
        except Exception:  # with the database down, any may be
            return set(task_ids)
