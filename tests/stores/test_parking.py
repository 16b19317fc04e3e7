"""What every parking store does."""

import time

from celery_retrykit.stores.parking import Parked
from tests.support.needs import until
from tests.support.threads import at_once


def job(key, message=b"\x00\xff message"):
    return Parked(key=key, task_id=f"id-{key}", task_name="task", why="retry", message=message)


def keys(jobs):
    return [job.key for job in jobs]


def test_due_jobs_are_leased_in_order_and_never_early(stores):
    store, parked_at = stores.parking, time.time()
    for key, wait in (("late", 3600), ("soon", 0.3), ("second", -1), ("first", -2), ("third", 0)):
        store.park(job(key), wait)
    assert keys(store.waiting()) == ["first", "second", "third", "soon", "late"]
    leased = store.lease(2, 60)
    assert [(j.key, j.task_id, j.message) for j in leased] == [
        (k, f"id-{k}", job(k).message) for k in ("first", "second")
    ]
    assert keys(store.lease(1, 60)) == ["third"]
    assert keys(until(lambda: store.lease(9, 60))) == ["soon"]
    assert time.time() - parked_at >= 0.3
    assert (keys(store.waiting()), store.count()) == (["late"], 5)
    store.remove(leased)
    assert store.count() == 3


def test_a_lease_ends_or_is_given_back(stores):
    store = stores.parking
    store.park(job("a"), 0)
    assert store.lease(1, 0.1)
    leased = until(lambda: store.lease(1, 60))
    assert store.claim("a", 60) is None
    store.release(leased, 3600)
    assert store.lease(1, 60) == []
    assert store.claim("a", 60).message == job("a").message
    assert store.claim("nothing", 60) is None


def test_a_slow_dispatcher_cannot_touch_the_next_wait(stores):
    store = stores.parking
    store.park(job("a", b"first wait"), 0)
    leased = store.lease(1, 60)
    store.park(job("a", b"second wait"), 3600)
    store.release(leased, 0)
    store.remove(leased)
    assert (store.count(), store.lease(1, 60)) == (1, [])
    assert store.claim("a", 60).message == b"second wait"


def test_many_dispatchers_lease_each_job_once(stores):
    store = stores.parking
    for number in range(600):
        store.park(job(f"{number % 2}.{number}"), 0)
    assert len(set(keys(store.waiting()))) == 600
    assert len(store.keys("1.")) == 300

    def drain():
        taken = []
        while next(store.waiting(), None):
            taken += keys(store.lease(25, 60))
        return taken

    taken = [key for batch in at_once(4, drain) for key in batch]
    assert len(taken) == len(set(taken)) == 600


def test_counters(stores):
    counters = stores.counters
    assert [counters.bump("a", 60), counters.bump("a", 60), counters.bump("short", 0.1)] == [1, 2, 1]
    until(lambda: counters.present(["a", "short", "none"]) == {"a"})
    counters.clear("a")
    assert [counters.bump("a", 60), counters.bump("short", 60)] == [1, 1]
