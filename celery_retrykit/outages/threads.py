"""Calls that can be given up. No client leaves a frozen server at once, but a caller can stop waiting."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from celery_retrykit.outages import under_way
from celery_retrykit.outages.health import NotAnswering

#: Gives a function that closes the calling thread's connection.
Closer = Callable[[], Callable[[], None]]
#: Longer than the time between a worker's heartbeats, so that an idle worker keeps its one connection.
_IDLE_FOR = 3.0
#: A short call is worth waiting for this long, rather than open a second connection.
_WAIT_FOR_THE_ONLY_ONE = 0.05


class Threads:
    """As many as there are calls under way. One that has had no call for a while closes its connection, and ends."""

    def __init__(self, name: str, closer: Closer = lambda: lambda: None, is_pooled: bool = False) -> None:
        """A connection that `is_pooled` goes back after each call, since other threads may be waiting for it."""
        self.name, self.closer, self.is_pooled = f"retrykit: {name}", closer, is_pooled
        self._pid = os.getpid()
        #: For each idle thread, its inbox and the function that closes its connection.
        self._idle: dict[SimpleQueue[Any], Callable[[], None]] = {}
        self._all: set[SimpleQueue[Any]] = set()

    def run(self, deadline: float, function: Callable[[], Any]) -> Any:
        inbox = self._take()
        answer: Future[Any] = Future()
        inbox.put((function, answer))
        if wait([answer], deadline).not_done:
            raise NotAnswering(f"no answer within {deadline:g} s")
        return answer.result()

    def _take(self) -> "SimpleQueue[Any]":
        if self._pid != os.getpid():
            self._pid, self._idle, self._all = os.getpid(), {}, set()
        patient_until = time.monotonic() + _WAIT_FOR_THE_ONLY_ONE
        while True:
            with suppress(KeyError):
                return self._idle.popitem()[0]
            if len(self._all) != 1 or time.monotonic() > patient_until:
                break
            time.sleep(0.001)
        self._all.add(inbox := SimpleQueue[Any]())
        threading.Thread(target=self._serve, args=(inbox,), name=self.name, daemon=True).start()
        return inbox

    def close_idle(self) -> None:
        with suppress(KeyError):
            while True:
                inbox, close = self._idle.popitem()
                close()
                inbox.put(None)

    def _serve(self, inbox: "SimpleQueue[Any]") -> None:
        close, call = self.closer(), inbox.get()
        while call:
            function, answer = call
            try:
                with under_way.call():
                    settle = partial(answer.set_result, function())
            except Exception as error:
                settle = partial(answer.set_exception, error)
                close()
            if self.is_pooled:
                close()
            self._idle[inbox] = close
            settle()
            del call, function, answer, settle  # they may hold a large message
            try:
                call = inbox.get(timeout=_IDLE_FOR)
            except Empty:
                call = None if self._idle.pop(inbox, None) else inbox.get()  # a caller may just have taken it
        self._all.discard(inbox)
        close()
