"""The sender's side of the outbox, with real servers and no worker."""

import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import pytest
from celery import Celery, Task, chord, group, signals
from django.core.handlers.base import BaseHandler
from django.db import Error, connection, transaction
from django.test import TestCase
from django.test.utils import CaptureQueriesContext
from kombu.exceptions import OperationalError

from celery_retrykit import waiting_jobs
from celery_retrykit.diagnosis.checks import problems, warnings_for
from celery_retrykit.diagnosis.doctor import examine
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.routes import route_to
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.waits import Wait, WaitKind
from celery_retrykit.waiting.dispatcher import dispatch_due
from celery_retrykit.waiting.parking import to_parked
from celery_retrykit.worker.patches import speed_up_publishing
from tests.project import sent_tasks as sent
from tests.support import ledger, servers
from tests.support.needs import until

ON = {"retrykit": {"OUTBOX": True}}


class Rollback(Exception):
    pass


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def site(make_site, request):
    with make_site("redis", request.param, **ON) as site:
        yield site


def unsent(site):
    return site.runtime.database.outbox.unsent()[0]


def keys(messages):
    return [message.payload[0][0] for message in messages]


WAYS = {
    "delay": lambda site, key: sent.note.delay(key),
    "send_task": lambda site, key: site.app.send_task("sent.note", (key,)),
    "on commit": lambda site, key: sent.ours.delay_on_commit(key),
    "signature": lambda site, key: sent.note.s(key).apply_async(),
    "chain": lambda site, key: (sent.note.s(key) | sent.note.si("next")).delay(),
    "group": lambda site, key: group([sent.note.s(key)]).delay(),
    "chord": lambda site, key: chord([sent.note.s(key)])(sent.total.s("body")),
    "durable": lambda site, key: sent.handed_off(key) or True,
}


def test_what_commits_is_published_then_and_what_rolls_back_never(site, queued):
    for name, send in WAYS.items():
        with transaction.atomic():
            assert send(site, name)
            with suppress(Rollback), transaction.atomic():
                send(site, "savepoint")
                raise Rollback
            assert (queued(site), unsent(site)) == ([], 1)
        assert (keys(queued(site)), unsent(site)) == ([name], 0)
        with suppress(Rollback), transaction.atomic():
            send(site, "rolled back")
            raise Rollback
        assert (queued(site), unsent(site)) == ([], 0)


def test_a_savepoint_that_is_made_by_hand_undoes_a_send(site, queued):
    with transaction.atomic():
        sent.note.delay("kept")
        savepoint = transaction.savepoint()
        sent.note.delay("undone")
        transaction.savepoint_rollback(savepoint)
    # The sender cannot tell which of its jobs is left, so a dispatcher sends it.
    until(lambda: dispatch_due(site.runtime, site.runtime.database.parking) and not unsent(site))
    assert keys(queued(site)) == ["kept"]


def test_atomic_requests(make_site, queued):
    def view(request, fails):
        sent.note.delay(fails)
        if fails:
            raise Rollback

    with make_site(**ON) as site:
        for fails in (True, False):
            with suppress(Rollback):
                BaseHandler().make_view_atomic(view)(None, fails)
        assert keys(queued(site)) == [False]


def test_what_a_send_costs(site, queued):
    def statements(count, block):
        with CaptureQueriesContext(connection) as queries, block():
            for number in range(count):
                sent.note.delay(number)
        assert keys(queued(site)) == list(range(count))
        words = [query["sql"].split()[0] for query in queries]
        return [words.count(word) for word in ("INSERT", "DELETE", "SELECT", "UPDATE")]

    assert statements(3, suppress) == [0, 0, 0, 0]
    assert statements(1, transaction.atomic) == [1, 1, 0, 0]
    assert statements(600, transaction.atomic) == [600, 2, 0, 0]


def test_a_dispatcher_that_comes_first_is_the_only_one_to_send(site, queued):
    store = site.runtime.database.parking
    with transaction.atomic():
        transaction.on_commit(lambda: leased.append(store.claim(store.keys("")[0], 60)))
        leased, _ = [], sent.note.delay("first")
    assert (queued(site), unsent(site)) == ([], 1)
    store.release(leased, 0)
    dispatch_due(site.runtime, store)
    assert (keys(queued(site)), unsent(site)) == (["first"], 0)


def test_the_message_and_the_signals_are_those_of_a_direct_send(make_site, queued):
    def trace(headers, **_):
        headers["traceparent"] = "00-1"
        heard.append("before")

    def after(**_):
        heard.append("after")

    seen, expires = [], datetime.now(UTC) + timedelta(hours=1)
    options = {"priority": 6, "serializer": "pickle", "compression": "zlib", "headers": {"tenant": "a"}}
    options |= {"eta": expires - timedelta(minutes=1), "expires": expires, "task_id": "1", "reply_to": "me"}
    signals.before_task_publish.connect(trace)
    signals.after_task_publish.connect(after)
    try:
        for settings in ({}, ON):
            with make_site(**settings, conf={"task_routes": {"sent.note": "elsewhere"}}) as site:
                heard = []
                with transaction.atomic():
                    sent.note.apply_async(("key", Decimal("1.10")), **options)
                (message,) = queued(site, "elsewhere")
                message.headers.pop("retrykit", None)
                properties = {
                    k: v for k, v in message.properties.items() if k not in ("delivery_tag", "expiration")
                }
                seen.append((message.body, message.content_type, message.headers, properties, heard))
    finally:
        signals.before_task_publish.disconnect(trace)
        signals.after_task_publish.disconnect(after)
    assert seen[0] == seen[1]


def test_names_globs_and_the_option(make_site, queued):
    with make_site(retrykit={"OUTBOX": ["sent.n*"]}) as site, transaction.atomic():
        by_option = site.app.task(name="by.option", outbox=True, shared=False)(ledger.write)
        for task in (sent.note, by_option, sent.never, sent.ours):
            task.delay(task.name)
        group(sent.note.s("member"), sent.ours.s("its fellow")).delay()
        assert (keys(queued(site)), unsent(site)) == (["sent.never", "sent.ours"], 4)


@pytest.mark.slow
def test_another_broker_is_left_to_celery(make_site):
    with make_site(**ON) as site, servers.Redis() as other, transaction.atomic():
        with site.app.connection_for_write(other.url) as elsewhere:
            sent.note.apply_async(("key",), connection=elsewhere)
        Celery(broker=other.url, set_as_current=False).send_task("theirs", queue=site.queue)
        assert (other.client.llen(site.queue), unsent(site)) == (2, 0)


@pytest.mark.parametrize("fault", ["down", "frozen"])
@pytest.mark.slow
@pytest.mark.hangs
def test_the_broker_and_the_result_backend_are_out(make_site, queued, fault):
    async def view():
        return sent.note.delay("async")

    with servers.Redis() as redis, make_site(redis.url, backend=redis.url, subscribes=True, **ON) as site:
        earlier = [sent.note.delay("healthy")]
        assert keys(queued(site)) == ["healthy"]
        with redis.frozen() if fault == "frozen" else suppress(redis.kill() or Rollback):
            del earlier
            gc.collect()
            for name, send in WAYS.items():
                send(site, name)
                with transaction.atomic():
                    send(site, name)
            asyncio.run(view())
            assert unsent(site) == 2 * len(WAYS) + 1
            assert all(job.unsent_since for job in site.runtime.database.parking.waiting())
        if fault == "down":
            redis.start()
        assert {job.why for job in until(lambda: suppressed(waiting_jobs))} == {"unsent"}
        until(lambda: any("The outbox has 17 unsent jobs" in f.problem for f in examine(site.app)))
        until(lambda: dispatch_due(site.runtime, site.runtime.database.parking) and not unsent(site))
        assert sorted(keys(queued(site))) == sorted([*WAYS, *WAYS, "async"])
        assert len(redis.client.keys("celery-taskset-meta-*.s")) == 2


def suppressed(listing):
    with suppress(Exception):
        return list(listing())


@pytest.mark.slow
def test_with_the_database_down_too_the_caller_is_told(make_site):
    with servers.Redis() as redis, servers.PostgreSQL() as database:
        with make_site(redis.url, database.database(), **ON):
            redis.kill()
            database.kill()
            with pytest.raises(OperationalError, match="neither the broker nor the outbox"):
                sent.note.delay("key")


@pytest.mark.slow
def test_an_unsent_job_does_not_run_before_its_countdown(make_site):
    with servers.Redis() as redis, make_site(redis.url, **ON) as site:
        redis.kill()
        sent.note.apply_async(("key",), countdown=3600)
        (job,) = site.runtime.database.parking.waiting()
        assert (job.due > time.time() + 3500, unsent(site)) == (True, 0)


def test_a_transaction_on_another_database(make_site, queued, orders):
    with make_site(**ON) as site:
        with suppress(Rollback), transaction.atomic(orders):
            sent.note.delay("rolled back")
            raise Rollback
        with transaction.atomic(orders):
            sent.note.delay("committed")
            assert queued(site) == []
        assert keys(queued(site)) == ["committed"]
        with suppress(Rollback), transaction.atomic(orders):
            with transaction.atomic():
                sent.ours.delay_on_commit("follows the default one")
            raise Rollback
        assert keys(queued(site)) == ["follows the default one"]
        assert not any("outbox" in problem for problem, _ in warnings_for(site.app))
    with make_site(retrykit={"OUTBOX": True, "DATABASE": orders}) as site:
        assert any(
            "cannot join a transaction on 'default'" in problem for problem, _ in warnings_for(site.app)
        )


def test_a_transaction_that_is_managed_by_hand(site, queued):
    transaction.set_autocommit(False)
    for end in (transaction.rollback, transaction.commit):
        sent.note.delay(end.__name__)
        assert queued(site) == []
        end()
    transaction.set_autocommit(True)
    until(lambda: dispatch_due(site.runtime, site.runtime.database.parking) and not unsent(site))
    assert keys(queued(site)) == ["commit"]


def test_nothing_stays_in_memory(local):
    def in_memory():
        gc.collect()
        return sum(type(each) is OutgoingMessage for each in gc.get_objects())

    before = in_memory()
    for rolls_back in (False, True):
        for _ in range(20):
            with transaction.atomic():
                sent.handed_off("key")
                transaction.set_rollback(rolls_back)
        assert (in_memory(), dict(connection.retrykit_batches)) == (before, {})


@pytest.mark.parametrize("task", [sent.note, sent.single], ids=["outboxed", "unique"])
def test_on_default_sqlite_transactions_that_read_and_then_send_do_not_fail(make_site, queued, task):
    have_read = threading.Barrier(4)

    def request(number):
        try:
            for turn in range(5):
                have_read.wait(60)
                with transaction.atomic(), connection.cursor() as cursor:
                    cursor.execute("SELECT count(*) FROM django_migrations")
                    have_read.wait(60)
                    task.delay(f"{number}.{turn}")
        except BaseException:
            have_read.abort()
            raise
        finally:
            connection.close()

    with make_site(**ON) as site, ThreadPoolExecutor(4) as pool:
        assert not {"transaction_mode", "journal_mode"} & set(connection.settings_dict["OPTIONS"])
        list(pool.map(request, range(4)))
        until(lambda: dispatch_due(site.runtime, site.runtime.database.parking) and not unsent(site))
        assert sorted(keys(queued(site))) == [f"{number}.{turn}" for number in range(4) for turn in range(5)]


@pytest.mark.parametrize("database", ["postgresql"])
def test_a_read_only_transaction_can_send(make_site, queued, database):
    with make_site("redis", database, **ON) as site:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION READ ONLY")
            sent.note.delay("outboxed")
            sent.single.delay("unique")
            cursor.execute("SELECT 1")
            assert queued(site) == []
        assert keys(queued(site)) == ["outboxed", "unique"]


@pytest.mark.parametrize("database", ["postgresql"])
def test_a_send_that_finds_its_transaction_lost_says_so(make_site, queued, database):
    with make_site("redis", database, **ON) as site:
        with pytest.raises(Error), transaction.atomic():  # noqa: PT012
            connection.connection.close()
            sent.note.delay("lost")
        assert queued(site) == []


class AfterTheCommit(Task):
    """As pretix's TransactionAwareTask."""

    def apply_async(self, *args, **kwargs):
        transaction.on_commit(lambda: super(AfterTheCommit, self).apply_async(*args, **kwargs))


class AfterTheCommitWithMore(Task):
    def apply_async(self, *args, **kwargs):
        transaction.on_commit(partial(ledger.write, args[0][0]))
        transaction.on_commit(partial(super().apply_async, *args, **kwargs))


def test_a_task_class_that_waits_for_the_commit_by_itself(make_site, queued, key):
    with make_site(**ON) as site:
        simple, involved, not_outboxed = (
            site.app.task(name=name, base=base, outbox=outbox, shared=False)(ledger.write)
            for name, base, outbox in (
                ("simple", AfterTheCommit, None),
                ("involved", AfterTheCommitWithMore, None),
                ("not outboxed", AfterTheCommit, False),
            )
        )
        for task in (simple, involved, not_outboxed):
            with suppress(Rollback), transaction.atomic():
                task.delay(key)
                raise Rollback
        assert (queued(site), unsent(site), ledger.read(key)) == ([], 0, [])
        with suppress(Rollback), transaction.atomic():
            transaction.on_commit(dies)
            for task in (simple, involved, not_outboxed):
                task.delay(task.name)
        until(lambda: dispatch_due(site.runtime, site.runtime.database.parking) and not unsent(site))
        assert keys(queued(site)) == ["simple"]
        (warning,) = [problem for problem, _ in warnings_for(site.app) if "apply_async" in problem]
        assert "'involved'" in warning


def dies():
    """As a commit's first callback, it keeps Django from calling the others."""
    raise Rollback


def test_a_send_on_commit_to_another_broker_waits_for_the_commit(make_site):
    with make_site(**ON) as site, site.app.connection_for_write("memory://") as elsewhere:
        for rolls_back in (True, False):
            with transaction.atomic():
                sent.ours.apply_async_on_commit((rolls_back,), connection=elsewhere)
                transaction.set_rollback(rolls_back)
        channel = elsewhere.default_channel
        assert keys(iter(lambda: channel.basic_get(site.queue, no_ack=True), None)) == [False]


def test_transactions_count_without_the_django_app(make_site, queued, orders):
    with make_site(database=None) as site:
        for rolls_back in (True, False):
            with transaction.atomic(orders):
                sent.handed_off(f"durable {rolls_back}")
                sent.single.delay(f"unique {rolls_back}")
                assert queued(site) == []
                transaction.set_rollback(rolls_back, orders)
        assert keys(queued(site)) == ["durable False", "unique False"]


def test_it_needs_the_django_app(make_site):
    with make_site(database=None, **ON) as site:
        assert any("OUTBOX: this needs 'django_retrykit'" in str(problem) for problem in problems(site.app))


def test_in_a_test_case(make_site, queued, key):
    with make_site(**ON) as site:
        atomics = TestCase._enter_atomics()
        sent.note.delay("in setUp")
        with TestCase.captureOnCommitCallbacks(execute=True):
            sent.note.delay("captured")
        assert keys(queued(site)) == ["captured"]
        site.app.conf.task_always_eager = True
        assert sent.note.delay(key, 1).get() == 1
        TestCase._rollback_atomics(atomics)


def test_in_eager_mode(make_site, key):
    with make_site(**ON, conf={"task_always_eager": True}) as site:
        with suppress(Rollback), transaction.atomic():
            sent.note.delay(key, "rolled back")
            group([sent.note.s(key, "rolled back")]).delay()
            raise Rollback
        with transaction.atomic():
            sent.note.delay(key, 1)
            (sent.note.si(key, 2) | sent.note.si(key, 3)).delay()
            assert ledger.read(key) == []
        assert sent.note.delay(key, 4).get() == 4
        assert ([run["value"] for run in ledger.read(key)], unsent(site)) == ([1, 2, 3, 4], 0)


def test_in_a_backlog_a_queue_that_refuses_repeats_no_other_job(make_site, redis_server, queued, key):
    with make_site(**ON) as site:
        speed_up_publishing(site.runtime)
        redis_server.client.set(key, "not a list")
        store = site.runtime.database.parking
        for number, queue in enumerate([site.queue, key, site.queue]):
            envelope = compose(sent.note, str(number), (number,), {}, queue=queue)
            store.park(to_parked(site.runtime, envelope, Wait(0, WaitKind.UNSENT)), 0)
        dispatch_due(site.runtime, store)
        assert (keys(queued(site)), [job.task_id for job in store.waiting()]) == ([0, 2], ["1"])


@pytest.mark.slow
def test_a_backlog_goes_to_rabbitmq_in_order_and_no_queue_takes_a_job_twice(make_site, key):
    """One queue does not exist yet, and one refuses all but two messages."""
    full = {
        "name": f"full{key}",
        "exchange": f"full{key}",
        "arguments": {"x-max-length": 2, "x-overflow": "reject-publish"},
    }
    with make_site("rabbitmq", queues=[full], **ON) as site, site.app.connection_for_write() as broker:
        store, names = site.runtime.database.parking, [site.queue, key, full["name"]]
        for name in names[::2]:
            site.app.amqp.queues[name](broker).declare()
        for number in range(12):
            envelope = compose(sent.note, str(number), (number,), {})
            envelope = replace(envelope, route=route_to(names[number % 3]))
            store.park(to_parked(site.runtime, envelope, Wait(0, WaitKind.UNSENT)), 0)
        dispatch_due(site.runtime, store)
        taken = [
            [
                int(each.headers["id"])
                for each in iter(partial(broker.default_channel.basic_get, name, True), None)
            ]
            for name in names
        ]
        assert taken == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5]]
        assert sorted(job.task_id for job in store.waiting()) == ["11", "8"]
