"""Calls that can be given up. No client leaves a frozen server at once, but a caller can stop waiting."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from celery_retrykit.health import NotAnswering

#: Gives a function that closes the calling thread's connection.
Closer = Callable[[], Callable[[], None]]
_IDLE_FOR = 2.0


class Threads:
    """As many as there are calls under way. One that has had no call for a while closes its connection, and ends."""

    def __init__(self, name: str, closer: Closer = lambda: lambda: None) -> None:
        self.name, self.closer = f"retrykit: {name}", closer
        self._pid = os.getpid()
        #: For each idle thread, its inbox and the function that closes its connection.
        self._idle: dict[SimpleQueue[Any], Callable[[], None]] = {}

    def run(self, deadline: float, function: Callable[[], Any]) -> Any:
        if self._pid != os.getpid():
            self._pid, self._idle = os.getpid(), {}
        try:
            inbox, _ = self._idle.popitem()
        except KeyError:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name=self.name, daemon=True).start()
        answer: Future[Any] = Future()
        inbox.put((function, answer))
        if wait([answer], deadline).not_done:
            raise NotAnswering(f"no answer within {deadline:g} s")
        return answer.result()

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
                settle = partial(answer.set_result, function())
            except Exception as error:
                settle = partial(answer.set_exception, error)
                close()
            self._idle[inbox] = close
            settle()
            del call, function, answer, settle  # they may hold a large message
            try:
                call = inbox.get(timeout=_IDLE_FOR)
            except Empty:
                call = None if self._idle.pop(inbox, None) else inbox.get()  # a caller may just have taken it
        close()
