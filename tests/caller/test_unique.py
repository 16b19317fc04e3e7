"""The sender's side of unique jobs, in each store."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from celery import group
from django.db import connection, transaction

from celery_retrykit import PolicyError, RetryPolicy, waiting_jobs
from celery_retrykit.jobs.dispatcher import dispatch_due
from celery_retrykit.policy.describe import describe
from tests import sent_tasks as sent
from tests.caller.test_outbox import Rollback, orders  # noqa: F401
from tests.support import servers
from tests.support.needs import until


@pytest.fixture(params=["sqlite", "postgresql", "mariadb", None])
def site(make_site, request):
    with make_site("redis", request.param) as site:
        yield site


def test_a_second_send_gets_the_first_ones_result(site, queued):
    async def view():
        return sent.single.delay("a")

    first = sent.single.delay("a", value=1)
    later = [
        sent.single.delay(key="a", value=2),
        site.app.send_task("sent.single", ["a"]),
        asyncio.run(view()),
    ]
    assert {result.id for result in later} == {first.id}
    others = [sent.single.delay("b"), sent.single.delay(None), sent.single.delay(None)]
    assert [message.headers["id"] for message in queued(site)] == [each.id for each in (first, *others)]
    assert list(waiting_jobs()) == []


def test_all_the_arguments_are_the_key_however_they_are_passed(site):
    ids = [
        sent.by_arguments.delay("a", "ok", {"x": 1, "y": 2}).id,
        sent.by_arguments.delay(value={"y": 2, "x": 1}, key="a").id,
        sent.by_arguments.delay("a", value={"x": 1, "y": "2"}).id,
    ]
    assert ids[0] == ids[1] != ids[2]


def test_senders_at_once_make_one_job(site, queued):
    def send(task, number):
        try:
            return task.apply_async(("a",), {"value": number}, countdown=60).id
        finally:
            connection.close()

    with ThreadPoolExecutor(6) as pool:
        for task in (sent.single, sent.debounced):
            assert len(set(pool.map(send, [task] * 24, range(24)))) == 1
    assert (len(queued(site)), len(list(waiting_jobs()))) == (1, 1)


def test_for_bounds_the_key(site):
    first = sent.brief.delay("a").id
    assert until(lambda: sent.brief.delay("a").id != first)


def test_replace_keeps_the_last_arguments_until_the_job_leaves(site, queued):
    first, second = (sent.debounced.apply_async(("a",), {"value": n}, countdown=60 * n) for n in (1, 2))
    (job,) = waiting_jobs()
    assert (second.id, job.why, queued(site)) == (first.id, "scheduled", [])
    job.run_now()
    dispatch_due(site.runtime, site.runtime.parking[-1])
    assert [message.payload[1] for message in queued(site)] == [{"value": 2}]
    assert sent.debounced.apply_async(("a",), {"value": 3}, countdown=60).id != first.id


def test_members_of_a_canvas_are_never_dropped(site, queued):
    sent.single.delay("a")
    group(sent.single.s("a"), sent.single.s("a")).delay()
    assert len(queued(site)) == 3


@pytest.mark.parametrize("alias", ["default", "orders"])
def test_a_rollback_frees_the_key(make_site, queued, orders, alias):  # noqa: F811
    with make_site() as site:
        with suppress(Rollback), transaction.atomic(alias):
            sent.single.delay("a")
            raise Rollback
        with transaction.atomic(alias):
            kept, _ = sent.single.delay("a"), sent.single.delay("a")
        assert [message.headers["id"] for message in queued(site)] == [kept.id]


def test_a_sender_needs_neither_the_task_nor_the_rest_of_its_policy(make_site):
    policy = {"unique": {"key": "order"}, "retry_on": ["only_on_workers.Error"]}
    with make_site(retrykit={"TASKS": {"remote": policy}}) as site:
        assert len({site.app.send_task("remote", kwargs={"order": 1}).id for _ in range(2)}) == 1
        with pytest.raises(PolicyError, match="pass 'order' by name"):
            site.app.send_task("remote", (1,))


def test_in_redis_an_unsent_job_keeps_its_countdown(make_site, redis_server):
    with servers.Redis() as broker, make_site(broker.url, None, retrykit={"REDIS_URL": redis_server.url}):
        broker.kill()
        sent.single.apply_async(("a",), countdown=3600)
        assert [job.due_at.timestamp() > time.time() + 3500 for job in waiting_jobs()] == [True]


def test_the_policy():
    policy = RetryPolicy(unique={"key": "order", "for": "2h"})
    assert policy.unique == RetryPolicy(unique={"key": "order", "ttl": 7200}).unique
    assert "is unique by order for up to 2 h, and a second send is dropped" in describe(policy)
    with pytest.raises(PolicyError, match=r"unique\.on_conflict.*'replace'"):
        RetryPolicy(unique={"on_conflict": "replaced"})
