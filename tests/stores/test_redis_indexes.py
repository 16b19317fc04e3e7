"""The indexes that keep a read from growing with the store, beside the first release, which does not keep them."""

from dataclasses import replace

import pytest

from celery_retrykit import force_breaker
from celery_retrykit.operations import breakers
from tests import tasks
from tests.admin.conftest import JOBS, staff  # noqa: F401
from tests.stores.test_parking import job, keys


@pytest.fixture
def site(make_site):
    with make_site("redis", None) as site:
        yield site


def commands(site, action):
    """How many commands Redis runs for it, inside scripts too."""
    before = site.runtime.redis.info("stats")["total_commands_processed"]
    action()
    return site.runtime.redis.info("stats")["total_commands_processed"] - before


def test_a_parked_job_that_the_first_release_moves_or_removes(site):
    store, client = site.runtime.redis_parking, site.runtime.redis
    due, lanes = store.redis_keys[0], store.redis_keys[6]
    for key, wait in (("sooner", 3600), ("later", 0), ("gone", 0)):
        store.park(replace(job(key), lane="a" * 8), wait)
    client.zadd(due, {"sooner": 1, "later": 2**40})
    client.zrem(due, "gone")
    assert keys(store.lease(9, 60)) == ["sooner"]
    assert client.zcard(lanes) == 1  # the entry of "sooner", which goes when its old time comes


def test_finding_one_id(site, key):
    store, client = site.runtime.failures, site.runtime.redis
    tasks.play.apply((key, ["giveup"]), task_id="first")
    (row,) = site.rows()
    for number in range(500):
        store.save(replace(row, job_id=f"j{number}", task_id=f"first{number}", revision=0), b"")
    assert commands(site, lambda: site.rows("first")) < 50
    client.delete(f"{site.runtime.prefix}:failed:by-task-id")
    assert [[found.job_id for found in site.rows(id_)] for id_ in ("first", "first7", "j8")] == [
        [row.job_id],
        ["j7"],
        ["j8"],
    ]
    assert (commands(site, lambda: site.rows("first")) < 50, len(site.rows())) == (True, 501)


def test_counting_and_listing_breakers(make_site, staff):  # noqa: F811
    with make_site() as site:
        runtime, client = site.runtime, staff("view")
        for number in range(1500):
            force_breaker("bank", "closed" if number else "open", number)
        assert commands(site, lambda: client.get(f"{JOBS}overview/")) < 50
        assert commands(site, lambda: client.get(f"{JOBS}breakers/")) < 500
        script = runtime.redis_guards.breaker
        runtime.redis.delete(script.by_state, script.entries)
        assert +breakers.counts(runtime, ["ban"]) == {(None, "open"): 1, (None, "closed"): 1499}
        (first,) = breakers.most_urgent(runtime, 1)
        runtime.redis.hset(script.keys_of(first.id)[0], "state", "closed")
        assert (first.key, breakers.most_urgent(runtime, 1)[0].state) == ("0", "closed")
        assert breakers.counts(runtime, ["bank"])["bank", "closed"] == 1500
