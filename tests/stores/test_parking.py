"""What every parking store does."""

import math
import time
from dataclasses import replace

import pytest

from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.waits import HeldBy, WaitKind
from tests.support.needs import until
from tests.support.threads import at_once


def job(key, message=b"\x00\xff message"):
    return Parked(key=key, task_id=f"id-{key}", task_name="task", message=message)


def keys(jobs):
    return [job.key for job in jobs]


def test_due_jobs_are_leased_in_order_and_never_early(stores):
    store = stores.parking
    for key, wait in (("late", 3600), ("soon", 1800), ("second", -600), ("first", -1200), ("third", 0)):
        store.park(job(key), wait)
    assert keys(store.waiting()) == ["first", "second", "third", "soon", "late"]
    leased = store.lease(2, 60)
    assert [(j.key, j.task_id, j.message) for j in leased] == [
        (k, f"id-{k}", job(k).message) for k in ("first", "second")
    ]
    assert keys(store.lease(1, 60)) == ["third"]
    parked_at = time.time()
    store.park(job("soon"), 0.3)
    assert keys(until(lambda: store.lease(9, 60))) == ["soon"]
    assert time.time() - parked_at >= 0.3
    assert (keys(store.waiting()), store.count()) == (["late"], 5)
    store.remove(leased)
    assert store.count() == 3


def test_many_jobs_are_parked_together_each_with_its_own_wait(stores):
    store, later = stores.parking, time.time() + 3600
    held = replace(job("held"), due=math.inf, kind=WaitKind.PAUSE, held_by=HeldBy("a pause", "holder", 1.0))
    store.park_all(
        [*(replace(job(f"later{n}"), due=later) for n in range(60)), held, replace(job("due"), due=0)]
    )
    assert [(each.key, each.message) for each in store.lease(9, 60)] == [("due", job("due").message)]
    assert (store.count(), store.first_held("holder", 9)) == (62, {"held": 1.0})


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


def test_a_claimed_job_says_when_it_was_due(stores):
    stores.parking.park(job("a"), 3600)
    assert stores.parking.claim("a", 10).due == pytest.approx(time.time() + 3600, abs=60)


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


def paused(key, holder, place):
    return replace(job(key), kind=WaitKind.PAUSE, held_by=HeldBy("pause mail", holder, place))


def test_a_held_job_keeps_its_place_until_it_is_woken_or_leaves(stores):
    store = stores.parking
    for key, holder, place in (
        ("b", "pause1", 2),
        ("a", "pause1", 1),
        ("c", "pause1", 3),
        ("d", "pause1:x", 0),
    ):
        store.park(paused(key, holder, place), math.inf)
    store.park(job("retry"), 3600)
    assert (store.lease(9, 60), store.rest(0.5)) == ([], 0.5)
    assert (store.holders("pause"), store.holders("pause2")) == (["pause1", "pause1:x"], [])
    assert (store.first_held("pause1", 2), store.count_held("pause1")) == ({"a": 1, "b": 2}, 3)
    claimed = store.claim("a", 60)
    assert (claimed.due, claimed.kind, claimed.why) == (math.inf, WaitKind.PAUSE, "pause mail")
    store.wake({"a": 0, "b": 0, "retry": 0})  # only "b" is held and free
    store.release([claimed], claimed.seconds_left)
    assert {each.key for each in store.waiting() if each.is_released} == {"b"}
    assert (keys(store.lease(9, 60)), list(store.first_held("pause1", 9))) == (["b"], ["a", "c"])
    store.remove([store.claim("a", 60)])
    store.park(job("c"), 0)
    assert (store.holders(""), store.count_held()) == (["pause1:x"], 1)
