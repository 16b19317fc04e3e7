"""What every parking store does."""

import time
from dataclasses import replace

import pytest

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


def test_claiming_a_counter(stores):
    counters, large = stores.counters, 2**52
    claims = [
        counters.claim("a", count, 60, force) for count, force in ((large, False), (2, False), (0, True))
    ]
    assert (claims, counters.claim("a", 3, 60, False)) == ([None, large, None], 0)
    counters.put(["a", "b"], 7, 60)
    assert [counters.read(key) for key in "abc"] == [7, 7, None]
    counters.clear("a", "b")
    assert counters.present(["a", "b"]) == set()


def test_a_claimed_job_says_when_it_was_due(stores):
    stores.parking.park(job("a"), 3600)
    assert stores.parking.claim("a", 10).due == pytest.approx(time.time() + 3600, abs=60)


def test_counters(stores):
    counters = stores.counters
    assert [counters.bump("a", 60), counters.bump("a", 60), counters.bump("short", 0.1)] == [1, 2, 1]
    until(lambda: counters.present(["a", "short", "none"]) == {"a"})
    counters.clear("a")
    assert [counters.bump("a", 60), counters.bump("short", 60)] == [1, 1]


def test_a_backlog_in_one_lane_does_not_hold_up_the_others(stores):
    store = stores.parking
    for number in range(60):
        store.park(replace(job(f"busy{number:02}"), lane="aaaaaaaa"), number - 100)
    for lane, wait in (("0" * 8, 0), ("f" * 8, 0), ("e" * 8, 3600)):
        store.park(replace(job(lane[0]), lane=lane), wait)
    assert sorted(keys(store.lease(6, 60))) == ["0", "busy00", "busy01", "busy02", "busy03", "f"]
    store.release([store.claim("e", 60)], 0)
    assert "e" in keys(store.lease(6, 60))
    assert len(store.lease(100, 60)) == 51


def test_a_lease_is_limited_in_bytes_but_takes_at_least_one(stores):
    store = stores.parking
    for number, size in enumerate((400, 400, 400, 2000, 10)):
        store.park(job(str(number), b"x" * size), number - 100)
    assert [keys(store.lease(9, 60, 1000)) for _ in range(4)] == [["0", "1"], ["2"], ["3"], ["4"]]
