"""The calls to servers that go on in this process even when no caller waits for them. A fork has to know of them."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

#: Threads that use less than this share of a core, for this many seconds, are waiting for something.
_IDLE_SHARE, _WATCH_FOR = 0.01, 0.1

_threads: set[int] = set()


@contextmanager
def call() -> Iterator[None]:
    _threads.add(thread := threading.get_ident())
    try:
        yield
    finally:
        _threads.discard(thread)


def has_calls() -> bool:
    return bool(_threads)


def other_threads_are_working() -> bool:
    """Watches them for a moment. On a busy machine a call can be slow though no server keeps it waiting."""
    before = _cpu_of_other_threads()
    time.sleep(_WATCH_FOR)
    return _cpu_of_other_threads() - before > _IDLE_SHARE * _WATCH_FOR


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.clear)
