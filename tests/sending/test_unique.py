"""The sender's side of unique jobs, in each store."""

import asyncio
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial

import pytest
from celery import group, signals
from django.db import connection, transaction

from celery_retrykit import PolicyError, RetryPolicy, waiting_jobs
from celery_retrykit.jobs import unique_keys
from celery_retrykit.messages.header import Header
from celery_retrykit.policy.describe import describe
from celery_retrykit.sending.merged_results import share_results
from celery_retrykit.waiting.dispatcher import dispatch_due
from django_retrykit.models import MergedSend, ParkedJob
from tests.project import sent_tasks as sent
from tests.sending.test_outbox import Rollback, dies, keys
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
def test_a_rollback_frees_the_key(make_site, queued, orders, alias):
    with make_site() as site:
        with suppress(Rollback), transaction.atomic(alias):
            sent.single.delay("a")
            raise Rollback
        with transaction.atomic(alias):
            kept, _ = sent.single.delay("a"), sent.single.delay("a")
        assert [message.headers["id"] for message in queued(site)] == [kept.id]


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def with_tables(make_site, request):
    with make_site("redis", request.param) as site:
        yield site


def header_of(message):
    return Header.read(message.headers["retrykit"], message.headers["id"])


def dispatch_all(site):
    """Without the wait in which a job is left to its sender."""
    ParkedJob.objects.update(due=0)
    while not dispatch_due(site.runtime, site.runtime.database.parking):
        pass


def in_threads(count, function):
    def call(number):
        try:
            return function(number)
        finally:
            connection.close()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(call, range(count)))


def test_a_commit_is_merged_only_with_a_job_that_is_not_running(site, queued, orders):
    alias = "default" if site.runtime.database else orders

    def send_and_commit():
        with transaction.atomic(alias):
            result = sent.single.delay("a")
        return result.id

    first = sent.single.delay("a")
    (first_header,) = map(header_of, queued(site))
    assert send_and_commit() == first.id
    assert unique_keys.begin_attempt(site.runtime, first_header)
    unique_keys.end_attempt(site.runtime, first_header)
    assert (send_and_commit(), queued(site)) == (first.id, [])

    assert unique_keys.begin_attempt(site.runtime, first_header)
    assert sent.single.delay("a").id == first.id
    second = send_and_commit()
    (second_header,) = map(header_of, queued(site))
    assert (second != first.id, send_and_commit()) == (True, second)
    assert not unique_keys.begin_attempt(site.runtime, second_header)
    unique_keys.free(site.runtime, first_header)
    assert sent.single.delay("a").id == second
    assert unique_keys.begin_attempt(site.runtime, second_header)


def test_the_id_from_before_the_commit_gets_the_result_too(make_site):
    with make_site() as site:
        jobs = [sent.single.delay(key) for key in "ab"]
        with transaction.atomic():
            early = [site.app.AsyncResult(sent.single.delay(key).id) for key in "aab"]
        share_results(site.runtime)
        assert [result.state for result in early] == ["PENDING"] * 3
        site.app.backend.mark_as_done(jobs[0].id, 7)
        site.app.backend.mark_as_failure(jobs[1].id, OSError("boom"))
        until(lambda: share_results(site.runtime) and not MergedSend.objects.exists())
        assert [repr(result.result) for result in early] == ["7", "7", "OSError('boom')"]


@pytest.mark.parametrize("database", ["postgresql", "mariadb"])
def test_transactions_do_not_wait_for_each_others_keys(make_site, queued, database):
    have_sent = threading.Barrier(2)

    def request(number):
        with transaction.atomic():
            results = {}
            for key in ("ab", "ba")[number]:
                for task in (sent.single, sent.debounced):
                    results[task.name, key] = task.apply_async((key,), countdown=3600)
                have_sent.wait(60)
        return {key: result.id for key, result in results.items()}

    with make_site("redis", database) as site:
        first, second = in_threads(2, request)
        assert (first, len(queued(site)), len(list(waiting_jobs()))) == (second, 2, 2)


def test_eight_threads_debounce_one_key(site, queued):
    def send(key, countdown, _):
        return [sent.debounced.apply_async((key,), countdown=countdown).id for _ in range(8)]

    jobs, store = set().union(*in_threads(8, partial(send, "at once", 0))), site.runtime.parking[-1]
    until(lambda: dispatch_due(site.runtime, store) and not store.count())
    assert (len(jobs), {message.headers["id"] for message in queued(site)}) == (64, jobs)
    assert len(set().union(*in_threads(8, partial(send, "later", 3600)))) == store.count() == 1


def test_a_dispatcher_judges_what_a_sender_that_died_has_left(with_tables, queued):
    first = sent.single.delay("taken")
    with suppress(Rollback), transaction.atomic():
        transaction.on_commit(dies)
        for key in ("taken", "free", "free"):
            sent.single.delay(key)
        for value in (1, 2):
            sent.debounced.apply_async(("a",), {"value": value}, countdown=3600)
        sent.debounced.apply_async(("b",), {"value": "earlier"}, countdown=3600)
    sent.debounced.apply_async(("b",), {"value": "later"}, countdown=3600)
    store = with_tables.runtime.database.parking
    until(lambda: dispatch_due(with_tables.runtime, store) and store.count() == 2)
    assert keys(queued(with_tables)) == ["taken", "free"]
    assert first.id in MergedSend.objects.values_list("into", flat=True)
    dispatch_all(with_tables)
    assert {each.payload[0][0]: each.payload[1]["value"] for each in queued(with_tables)} == {
        "a": 2,
        "b": "later",
    }


def test_a_transaction_that_is_managed_by_hand(with_tables, queued):
    transaction.set_autocommit(False)
    for end in (transaction.rollback, transaction.commit):
        for _ in range(2):
            sent.single.delay(end.__name__)
        assert queued(with_tables) == []
        end()
    transaction.set_autocommit(True)
    dispatch_all(with_tables)
    assert keys(queued(with_tables)) == ["commit"]


def test_if_sqlite_stays_locked_past_the_commit_the_job_waits_in_redis(make_site, queued):
    with make_site() as site, closing(sqlite3.connect(connection.settings_dict["NAME"])) as other:
        connection.cursor().execute("PRAGMA busy_timeout = 10")
        other.execute("BEGIN IMMEDIATE")
        for _ in range(2):
            with transaction.atomic():
                sent.single.delay("a")
        other.rollback()
        dispatch_due(site.runtime, site.runtime.redis_parking)
        dispatch_all(site)
        assert (keys(queued(site)), list(waiting_jobs())) == (["a"], [])


def test_a_send_after_a_revoke_in_a_transaction_on_another_database(make_site, queued, orders):
    with make_site() as site:
        (first := sent.single.delay("a")).revoke()
        with transaction.atomic(orders):
            second = sent.single.delay("a")
        assert [message.headers["id"] for message in queued(site)] == [first.id, second.id]


@pytest.mark.parametrize("has_default", [True, False])
def test_delay_on_commit_follows_the_default_database_alone(make_site, queued, orders, has_default):
    with make_site() as site:
        with suppress(Rollback), transaction.atomic(orders):
            with transaction.atomic() if has_default else nullcontext():
                sent.single.delay_on_commit("a")
            raise Rollback
        assert keys(queued(site)) == ["a"]


def test_each_tenant_has_its_own_keys(local):
    schemas = ("acme", "acme", "globex", "public", None)
    ids = [sent.single.apply_async((7,), headers={"_schema_name": schema}).id for schema in schemas]
    assert [ids.index(each) for each in ids] == [0, 0, 2, 3, 3]


def test_a_dropped_send_announces_no_message(local):
    def hear(headers, **_):
        heard.append(headers["id"])

    heard = []
    signals.before_task_publish.connect(hear)
    try:
        first, _ = sent.single.delay("a"), sent.single.delay("a")
    finally:
        signals.before_task_publish.disconnect(hear)
    assert heard == [first.id]


def test_a_sender_needs_neither_the_task_nor_the_rest_of_its_policy(make_site):
    policy = {"unique": {"key": "order"}, "retry_on": ["only_on_workers.Error"]}
    with make_site(retrykit={"TASKS": {"remote": policy}}) as site:
        assert len({site.app.send_task("remote", kwargs={"order": 1}).id for _ in range(2)}) == 1
        with pytest.raises(PolicyError, match="pass 'order' by name"):
            site.app.send_task("remote", (1,))


@pytest.mark.slow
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
