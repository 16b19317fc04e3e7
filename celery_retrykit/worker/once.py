"""The main process's side of runs that must not be repeated: it says that it lives, and when each has ended."""

import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from celery.worker import state

from celery_retrykit.jobs.sending import send
from celery_retrykit.messages.header import HEADER, Header
from celery_retrykit.messages.work import CrashToJudge, Doubt
from celery_retrykit.runtime import Runtime
from celery_retrykit.ticker import Ticker
from celery_retrykit.worker.arrival import mark_of
from celery_retrykit.worker.pending_writes import PendingWrite
from celery_retrykit.worker.request import RetryRequest
from celery_retrykit.worker.start_marks import CUT_OFF, ENDED, MARK_TTL, NotToRun, Unmarked, alive, watcher

_TICK, _ALIVE_FOR = 1.0, 8.0
#: An acknowledgement has arrived if its channel is still open this much later.
_SURE_AFTER = 5.0
#: How long the mark of an ended run is kept, if its message may have been sent twice.
_KEEP_RESENT = 3600.0
#: Longer than any watcher waits.
_ALIVE_WHILE_IDLE = 150.0
_AT_ONCE = 500


class _End(NamedTuple):
    at: float
    #: What the mark is to say. None to remove it, for a message that is to run again.
    value: int | None
    channel: Any
    is_resent: bool
    is_watched: bool


class Marks:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.owner = secrets.randbits(52) + CUT_OFF + 1
        self.ticker = Ticker(runtime, {"start marks": self._tick})
        self.running: set[OnceRequest] = set()
        self.ended: dict[str, _End] = {}
        self._busy_at = -math.inf

    def has_seen_the_end(self, task: Any, message: Any) -> bool:
        """Whether this is the watcher of a run that has ended here. While the store is down, nobody else can tell."""
        if '"doubt"' not in (raw := str(message.headers.get(HEADER))):
            return False
        work = Header.read(raw, str(message.headers.get("id"))).work
        end = self.ended.get(work.doubt.mark) if isinstance(work, CrashToJudge) and work.doubt else None
        return end is not None and end.value == ENDED

    def close(self) -> None:
        with suppress(Exception):
            self._settle(sure_after=0)

    def _tick(self) -> float:
        running, counters, patience = list(self.running), self.runtime.counters, self.runtime.broker.patience
        for request in running:
            is_long = patience and time.time() - (request.time_start or time.time()) > patience
            if is_long or request.can_vanish:
                request.hand_over()
        if running or self.ended:
            self._busy_at = time.monotonic()
        if counters and time.monotonic() < self._busy_at + _ALIVE_WHILE_IDLE:
            counters.put([alive(self.owner)], 1, _ALIVE_FOR)
            self._settle(_SURE_AFTER)
            for request in running:
                if request.arrival.mark is None and request.mark:  # it began while the store was down
                    counters.claim(request.mark, self.owner, MARK_TTL, False)
        return _TICK

    def _settle(self, sure_after: float) -> None:
        counters, now = self.runtime.counters, time.monotonic()
        groups: defaultdict[tuple[int | None, float], list[str]] = defaultdict(list)
        is_open = cache(
            lambda channel: getattr(channel, "is_open", True) and not getattr(channel, "closed", False)
        )
        for mark, end in (ended := self.ended.copy()).items():
            if end.value != ENDED or end.is_watched or not is_open(end.channel):
                groups[end.value, MARK_TTL].append(mark)
            elif now - end.at >= sure_after:
                groups[ENDED if end.is_resent or self.runtime.broker.repeats else None, _KEEP_RESENT].append(
                    mark
                )
        for (value, ttl), marks in groups.items():
            while counters and (some := marks[:_AT_ONCE]):
                counters.clear(*some) if value is None else counters.put(some, value, ttl)
                for mark in some:
                    if self.ended.get(mark) is ended[mark]:
                        del self.ended[mark]
                del marks[:_AT_ONCE]


class OnceRequest(RetryRequest):
    marks: Marks
    #: None for a message that does not run the body, or that has turned out to be a duplicate.
    mark: str | None = None
    _is_watched = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        arrival = self.arrival
        header = arrival.envelope.header() if HEADER in arrival.envelope.headers else None
        if not (header and header.work):
            self.mark, arrival.is_resent = mark_of(arrival.envelope, header)
            arrival.mark, arrival.owner = self.mark, self.marks.owner

    def on_accepted(self, *args: Any, **kwargs: Any) -> None:
        if self.mark:
            self.marks.running.add(self)
            if not (self.arrival.redelivered or self.arrival.is_resent):
                self.marks.ended.pop(self.mark, None)  # of an earlier job that was sent just like this one
        super().on_accepted(*args, **kwargs)
        if self.can_vanish and not self.arrival.redelivered:  # which may yet turn out to be a duplicate
            self.hand_over()

    @property
    def can_vanish(self) -> bool:
        """Were the worker to die, the broker might drop the message as expired, and leave no trace of the run."""
        return self.writes.runtime.broker.drops_expired and bool(self.message.properties.get("expiration"))

    def hand_over(self, then: Callable[[], object] = lambda: None) -> None:
        """Acknowledge the message before its run has ended, and leave a watcher in its place."""
        if self._is_watched or not self.mark:
            then()
            return
        self._is_watched = True
        outgoing = watcher(
            self.arrival.envelope, self.header(), Doubt(mark=self.mark, owner=self.marks.owner)
        )

        def let_go() -> None:
            super(RetryRequest, self).acknowledge()
            then()

        self.writes.run(PendingWrite(partial(send, self.writes.runtime, outgoing), let_go, self.message))

    def _on_error(self, error: BaseException, report: Callable[[], object], return_ok: bool) -> None:
        if not isinstance(error, NotToRun | Unmarked):
            super()._on_error(error, report, return_ok)
            return
        self.marks.running.discard(self)
        if isinstance(error, Unmarked):
            state.task_ready(self)
            self.arrival.mark = self.time_start = None
            self.hand_over(partial(self.consumer.call_soon, self._run_again))
            return
        self.mark, outgoing = None, error.args[0]
        self._owe(
            partial(send, self.writes.runtime, outgoing) if outgoing else lambda: None, self.acknowledge
        )

    def _run_again(self) -> None:
        state.task_reserved(self)
        self.consumer.on_task_request(self)

    def _may_have_begun(self) -> bool:
        counters = self.writes.runtime.counters
        if not (counters and self.mark and (self.arrival.redelivered or self.header().is_doubtful)):
            return False
        try:
            return counters.read(self.mark) is not None
        except Exception:
            return True

    def _comes_back(self) -> bool:
        return self.mark is None

    def _settled(self, requeued: bool) -> None:
        self._end(None if requeued else ENDED)

    def _cut_off(self) -> None:
        self._end(CUT_OFF)

    def _end(self, value: int | None) -> None:
        if self.mark and (self in self.marks.running or self._is_watched):
            facts = self.message.channel, self.arrival.is_resent, self._is_watched
            self.marks.ended[self.mark] = _End(time.monotonic(), value, *facts)
            self.marks.running.discard(self)
            self.mark = None
