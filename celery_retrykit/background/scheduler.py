"""Runs duties on a few threads, in a process that forks while they run.

They are threads because Celery's timer stands still while a task runs in the solo pool.
"""

import math
import mmap
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from celery_retrykit.outages import under_way
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime

#: The seconds after which a duty is looked at again, if it has raised or if this process was not to do it.
TRY_AGAIN_AFTER = 1.0
#: A fork waits for a call until it has taken this long. After that, it waits only while the call uses the CPU.
_HUNG_AFTER = 1.0
#: That second wait is this long at most, since the CPU may be used by a thread of the project's.
_FORK_WITHIN = 5.0
#: How long a shutdown waits for all the calls that are under way.
_STOP_WITHIN = 3.0
#: A follower's duty keeps its full pace for this long after it was woken.
_PROMPT_FOR = 1.0
#: How soon a duty that is left to the leader goes back to its full pace, once the leader is silent.
_RESUME_WITHIN = 0.5


@dataclass(frozen=True, eq=False)
class Duty:
    name: str
    #: The duties of one thread take turns, so a slow one delays only those that share its thread.
    thread: str
    #: Does a bounded piece of work. It may return the seconds until its next call, which replace `every`.
    run: Callable[[], float | None]
    #: The seconds between two calls. A duty that always returns them needs none here.
    every: float = 1.0
    #: Whether this process is to do it now. Without it, every process does.
    only_if: Callable[[], bool] = lambda: True
    #: `runtime.wake(woken_for)` makes the duty due at once. A child of this process can call that too.
    woken_for: object = None
    #: While this process hears the leader, the duty is called only this often, unless it is woken or has a backlog.
    as_a_follower: float = 0.0


class Scheduler:
    def __init__(
        self, runtime: Runtime, duties: Iterable[Duty], is_following: Callable[[], bool] = lambda: False
    ) -> None:
        self.runtime = runtime
        self._threads: dict[str, _DutyThread] = {}
        for duty in duties:
            if duty.thread not in self._threads:
                self._threads[duty.thread] = _DutyThread(runtime, duty.thread, is_following)
            self._threads[duty.thread].duties.append(duty)
            if duty.woken_for is not None:
                runtime.wakers[duty.woken_for] = partial(self._threads[duty.thread].wake, duty.woken_for)

    def start(self) -> None:
        """Start each thread that has work and is not running. A thread ends when it has none."""
        _schedulers.add(self)
        for thread in self._threads.values():
            thread.start_if_needed()

    def stop(self) -> None:
        deadline = time.monotonic() + _STOP_WITHIN
        for thread in self._threads.values():
            thread.is_stopped = True
            thread.wake()
        for thread in self._threads.values():
            thread.join(deadline)
        _schedulers.discard(self)


@dataclass
class _Plan:
    """When a duty is called next. The times are by `time.monotonic`."""

    duty: Duty
    due: float = 0.0
    woken_at: float = -math.inf
    #: Until then, a follower leaves it to the leader.
    rests_until: float = 0.0

    def wake(self) -> None:
        self.woken_at, self.rests_until = time.monotonic(), 0.0
        self.due = min(self.due, self.woken_at)

    def note_call(self, is_done: bool) -> None:
        now = time.monotonic()
        may_rest = is_done and now - self.woken_at > _PROMPT_FOR
        self.rests_until = now + self.duty.as_a_follower if may_rest else 0.0


class _DutyThread:
    def __init__(self, runtime: Runtime, name: str, is_following: Callable[[], bool]) -> None:
        self.database, self.name, self.is_following = runtime.database, f"retrykit: {name}", is_following
        self.duties: list[Duty] = []
        self.is_stopped = False
        #: Held during each call, and during a fork.
        self.lock = threading.Lock()
        #: Held by a fork from the moment that it begins to wait for `lock`.
        self.no_new_call = threading.Lock()
        self.call_began = 0.0
        self.close_database: Callable[[], None] = lambda: None
        # An Event would not do, since a child may have work for its parent's thread.
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        #: A byte for each duty, which says that it was woken. The children share it too.
        self._woken = mmap.mmap(-1, mmap.PAGESIZE)
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def start_if_needed(self) -> None:
        with self._starting:
            if self._has_work() and not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._loop, name=self.name, daemon=True)
                self._thread.start()

    def wake(self, subject: object = None) -> None:
        for number, duty in enumerate(self.duties):
            if subject is not None and duty.woken_for is subject:
                self._woken[number] = 1
        with suppress(OSError):  # it has been woken many times already, or has stopped
            self._wake_writer.send(b".")

    def join(self, deadline: float) -> None:
        with self._starting:
            thread = self._thread
        if thread:
            thread.join(max(deadline - time.monotonic(), 0))
        if not (thread and thread.is_alive()):
            self._wake_reader.close()
            self._wake_writer.close()

    def _has_work(self) -> bool:
        return not self.is_stopped and any(duty.only_if() for duty in self.duties)

    def _loop(self) -> None:
        with self.lock:
            if self.database:
                self.close_database = self.database.closer()
        plans = [_Plan(duty) for duty in self.duties]
        while self._has_work():
            plan = min(plans, key=lambda each: each.due)
            if plan.due <= time.monotonic():
                pause = self._take_turn(plan)
                plan.due = time.monotonic() + max(pause, 0)
            if self._is_woken_before(min(each.due for each in plans)):
                for number, each in enumerate(plans):
                    if self._woken[number]:
                        self._woken[number] = 0
                        each.wake()
        with self.lock:
            self.close_database()

    def _take_turn(self, plan: _Plan) -> float:
        """Returns the seconds until its next turn."""
        if not plan.duty.only_if():
            return TRY_AGAIN_AFTER
        if time.monotonic() < plan.rests_until and self.is_following():
            return _RESUME_WITHIN
        pause = self._call(plan.duty)
        plan.note_call(is_done=pause is not None and pause > 0)
        time.sleep(0.001)  # so that a duty with a backlog gives way to the other threads
        # After an outage, a fleet's workers are not all to come back at the same moment.
        return TRY_AGAIN_AFTER * random.uniform(0.5, 1) if pause is None else pause

    def _is_woken_before(self, moment: float) -> bool:
        # It looks up now and then, so that it ends soon after this process has ceased to lead.
        self._wake_reader.settimeout(min(max(moment - time.monotonic(), 0), TRY_AGAIN_AFTER))
        try:
            return self.is_stopped or bool(self._wake_reader.recv(65536))
        except (TimeoutError, BlockingIOError):
            return False

    def _call(self, duty: Duty) -> float | None:
        """None if it has failed."""
        with self.no_new_call:  # waits until a fork that has begun is over
            pass
        with self.lock:
            self.call_began = time.monotonic()
            try:
                pause = duty.run()
                return duty.every if pause is None else pause
            except Exception as error:  # no fault of one duty may end the thread
                problem = f"Cannot do the background work on {duty.name}; it is tried each second"
                report_failure(problem, error, is_worth_a_line=False)
                self.close_database()
                return None
            finally:
                if self.database and self.database.is_pooled:
                    self.close_database()


_schedulers: set[Scheduler] = set()
_held_for_the_fork: list[threading.Lock] = []


def _before_fork() -> None:
    """A child must inherit no lock that a call holds, and no open database connection.

    A call that waits for a server holds none. One that is at work may, such as OpenSSL's while it connects, and the
    child's own connections would then hang for good.
    """
    if not (schedulers := list(_schedulers)):
        return
    threads = [thread for scheduler in schedulers for thread in scheduler._threads.values()]
    for thread in threads:
        thread.no_new_call.acquire()
        _held_for_the_fork.append(thread.no_new_call)
    in_a_call, deadline = _hold(threads), time.monotonic() + _FORK_WITHIN
    while (in_a_call or under_way.has_calls()) and time.monotonic() < deadline:
        if not under_way.other_threads_are_working():
            break
        in_a_call = _hold(in_a_call)
    for scheduler in schedulers:
        if scheduler.runtime.database:
            scheduler.runtime.database.before_fork()


def _hold(threads: Iterable[_DutyThread]) -> list[_DutyThread]:
    """Take each one's lock, and close its connection. Returns those whose call has not ended in time."""
    in_a_call = []
    for thread in threads:
        if thread.lock.acquire(timeout=max(thread.call_began + _HUNG_AFTER - time.monotonic(), 0.005)):
            _held_for_the_fork.append(thread.lock)
            thread.close_database()
        else:
            in_a_call.append(thread)
    return in_a_call


def _after_fork_in_parent() -> None:
    while _held_for_the_fork:
        _held_for_the_fork.pop().release()


def _after_fork_in_child() -> None:
    _held_for_the_fork.clear()
    _schedulers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
