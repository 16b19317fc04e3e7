"""The indexes that keep a read from growing with the store. Version 0.1 did not keep them, so they are built once."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from celery_retrykit import force_breaker
from celery_retrykit.operations.controls import breakers
from tests.admin.conftest import JOBS, staff  # noqa: F401
from tests.project import tasks


@pytest.fixture
def site(make_site):
    with make_site("redis", None) as site:
        yield site


def commands(site, action):
    """How many commands Redis runs for it, inside scripts too."""
    before = site.runtime.redis.info("stats")["total_commands_processed"]
    action()
    return site.runtime.redis.info("stats")["total_commands_processed"] - before


def test_finding_one_id(site, key):
    store, client = site.runtime.failures, site.runtime.redis
    tasks.play.apply((key, ["giveup"]), task_id="first")
    (row,) = site.rows()
    for number in range(500):
        store.save(replace(row, job_id=f"j{number}", task_id=f"first{number}", revision=0), b"")
    assert commands(site, lambda: site.rows("first")) < 50
    client.delete(f"{site.runtime.prefix}:failed:by-task-id")
    for name in client.keys(f"{site.runtime.prefix}:failed:job:*"):
        client.hdel(name, "entry")
    assert [[found.job_id for found in site.rows(id_)] for id_ in ("first", "first7", "j8")] == [
        [row.job_id],
        ["j7"],
        ["j8"],
    ]
    assert (commands(site, lambda: site.rows("first")) < 50, len(site.rows())) == (True, 501)
    assert store.prune("failed", datetime.now(UTC), 1000) == 501
    assert not client.keys(f"{site.runtime.prefix}:failed:*")


@pytest.mark.long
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
        assert [status.key for status in breakers.most_urgent(runtime, 1)] == ["0"]
