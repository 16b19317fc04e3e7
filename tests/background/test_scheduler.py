import os
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from celery_retrykit.background import scheduler
from celery_retrykit.background.scheduler import Duty, Scheduler
from celery_retrykit.outages import under_way
from celery_retrykit.outages.health import NotAnswering
from celery_retrykit.outages.threads import Threads
from celery_retrykit.runtime import Runtime
from tests.support.needs import until

NEVER = 3600.0


@pytest.fixture
def runtime():
    return SimpleNamespace(database=None, wakers={})


@pytest.fixture
def start(runtime, monkeypatch):
    monkeypatch.setattr(scheduler, "TRY_AGAIN_AFTER", 0.01)
    with ExitStack() as stack:

        def start(*duties):
            running = Scheduler(runtime, duties)
            stack.callback(running.stop)
            running.start()
            return running

        yield start


@pytest.fixture
def calls():
    return Counter()


@pytest.fixture
def counted(calls):
    def duty(name, thread="one", returns=None, **more):
        return Duty(name, thread, lambda: calls.update([name]) or returns, **more)

    return duty


def threads():
    return {thread.name.removeprefix("retrykit: ") for thread in threading.enumerate()}


def test_each_duty_keeps_its_own_pace_and_a_busy_one_starves_none(start, counted, calls):
    start(
        counted("busy", returns=-5, every=NEVER),
        counted("often", every=0.01),
        counted("seldom", every=NEVER),
        counted("resting", returns=NEVER, every=0),
    )
    until(lambda: calls["often"] > 5 and calls["busy"] > 5)
    assert (calls["seldom"], calls["resting"]) == (1, 1)


def test_a_duty_that_hangs_delays_no_other_thread_and_no_stop(start, counted, calls, monkeypatch):
    monkeypatch.setattr(scheduler, "_STOP_WITHIN", 0.05)
    answer = threading.Event()
    running = start(Duty("hangs", "stuck", lambda: answer.wait() and 0), counted("free", every=0))
    until(lambda: calls["free"] > 5)
    running.stop()
    assert "stuck" in threads()
    answer.set()
    until(lambda: not {"stuck", "one"} & threads())


def test_a_fault_is_logged_once_and_its_duty_is_tried_again(start, calls, caplog, key):
    start(Duty(key, "one", lambda: calls.update([key]) or 1 / 0, every=NEVER))
    until(lambda: calls[key] > 3)
    assert caplog.text.count(f"Cannot do the background work on {key}") == 1


def test_a_thread_exists_only_while_one_of_its_duties_is_for_this_process(start, counted, calls):
    leads = threading.Event()
    running = start(
        counted("alone", "leader's", every=0, only_if=leads.is_set),
        counted("shared", every=0, only_if=leads.is_set),
        counted("always", every=0),
    )
    until(lambda: calls["always"] > 5)
    assert (set(calls), "leader's" in threads()) == ({"always"}, False)
    for _ in range(2):
        calls.clear()
        leads.set()
        running.start()
        until(lambda: calls["alone"] and calls["shared"])
        leads.clear()
        until(lambda: "leader's" not in threads())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_inherits_no_connection_and_can_wake_a_duty(start, runtime, counted, calls):
    runtime.database = SimpleNamespace(
        is_pooled=False,
        closer=lambda: lambda: calls.update(["closed"]),
        before_fork=lambda: calls.update(["closed the helpers'"]),
    )
    start(counted("woken", every=NEVER, woken_for="jobs"), counted("other", every=NEVER))
    until(lambda: calls["other"])
    if not (child := os.fork()):
        Runtime.wake(runtime, "jobs")
        os._exit(0 if calls["closed"] and calls["closed the helpers'"] else 1)
    assert os.waitpid(child, 0)[1] == 0
    until(lambda: calls["woken"] == 2)
    assert calls["other"] == 1


def is_free_in_a_child(lock):
    if not (child := os.fork()):
        os._exit(lock.locked())
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_given_up", [False, True], ids=["a duty", "a call that was given up"])
def test_a_fork_waits_for_a_slow_call_that_is_at_work(start, monkeypatch, is_given_up):
    monkeypatch.setattr(scheduler, "_HUNG_AFTER", 0)
    monkeypatch.setattr(scheduler, "_FORK_WITHIN", 60)
    monkeypatch.setattr(under_way, "_WATCH_FOR", 0.5)
    lock, is_forking = threading.Lock(), threading.Event()

    def connect():
        with lock:
            is_forking.wait()
            began = time.thread_time()
            while time.thread_time() < began + 0.5:
                pass

    def give_up():
        with suppress(NotAnswering):
            Threads("test").run(0, connect)

    start(Duty("connects", "one", give_up if is_given_up else connect, every=NEVER))
    until(lock.locked)
    is_forking.set()
    assert is_free_in_a_child(lock)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_does_not_wait_for_a_call_that_hangs(start, monkeypatch):
    monkeypatch.setattr(scheduler, "_HUNG_AFTER", 0)
    monkeypatch.setattr(scheduler, "_FORK_WITHIN", NEVER)
    monkeypatch.setattr(under_way, "_IDLE_SHARE", 0.5)  # earlier tests may have left threads that poll
    lock, answer = threading.Lock(), threading.Event()
    start(Duty("hangs", "one", lambda: lock.acquire() and answer.wait() and NEVER))
    until(lock.locked)
    assert not is_free_in_a_child(lock)
    answer.set()


def test_a_follower_leaves_a_duty_to_the_leader_until_it_is_woken_or_the_leader_is_silent(
    runtime, counted, calls, monkeypatch
):
    monkeypatch.setattr(scheduler, "_RESUME_WITHIN", 0.01)
    monkeypatch.setattr(scheduler, "_PROMPT_FOR", 0)
    is_silent, subject = threading.Event(), object()
    left = {"every": 0.001, "as_a_follower": NEVER}
    duties = [
        counted("woken", woken_for=subject, **left),
        counted("left", woken_for=object(), **left),
        counted("backlog", returns=0, **left),
    ]
    running = Scheduler(runtime, duties, lambda: not is_silent.is_set())
    running.start()
    try:
        until(lambda: calls["backlog"] > 20)
        assert (calls["woken"], calls["left"]) == (1, 1)
        Runtime.wake(runtime, subject)
        until(lambda: calls["woken"] == 2)
        assert calls["left"] == 1
        is_silent.set()
        until(lambda: calls["left"] > 5)
    finally:
        running.stop()
