"""A job stays on the queue that delivered it."""

import time
from dataclasses import replace
from uuid import uuid4

import pytest
from kombu import Exchange, Queue

from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.routes import Route
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting import refusals
from celery_retrykit.waiting.dispatcher import dispatch_due
from celery_retrykit.waiting.parking import to_parked
from django_retrykit.models import FailedJob
from tests.cli.test_commands import run
from tests.project import tasks
from tests.support import ledger

QUEUES = [
    {"name": "orders", "exchange": "shop", "key": "order.#"},
    {"name": "payments", "exchange": "shop", "key": "#.paid"},
    {"name": "feeds", "exchange": "news", "keys": ["feed.#", "digest"]},
    {"name": "left", "exchange": "both", "type": "fanout"},
    {"name": "right", "exchange": "both", "type": "fanout"},
    {"name": "everyone", "exchange": "all", "broadcast": True},
]
TYPES = {"shop": "topic", "news": "topic", "both": "fanout", "all": "fanout"}


@pytest.fixture(scope="module", params=["redis", "rabbitmq"])
def site(request, make_site):
    settings = {"TASKS": {"play": {"max_attempts": 4, "backoff": ["10ms", "300ms"]}}, "PARK_AFTER": "200ms"}
    queues = [queue for queue in QUEUES if request.param == "rabbitmq" or queue["name"] != "right"]
    with make_site(request.param, queues=queues, retrykit=settings) as site:
        site.is_redis, site.main = request.param == "redis", site.worker(queues=[q["name"] for q in queues])
        site.ended(tasks.plain.delay(0))
        yield site
        assert site.main.alive()


def publish(site, exchange, routing_key, key, script):
    with site.app.producer_or_acquire() as producer:
        exchange = Exchange(exchange, TYPES[exchange])
        headers = compose(tasks.play, key, (), {}).headers
        headers["retrykit"] = compose(tasks.play, key, (), {}).header().dump()
        producer.publish(
            [[key, script], {}, {}],
            headers=headers,
            exchange=exchange,
            routing_key=routing_key,
            declare=[exchange],
        )


def settled(site, key, count):
    site.until(lambda: [row.status for row in site.rows(key)] == ["failed"] * count)
    return sorted(site.rows(key), key=lambda row: row.queue)


def seen(key):
    return {(entry["route"]["exchange"], entry["route"]["routing_key"]) for entry in ledger.read(key)}


def test_each_queues_copy_is_a_job_of_its_own(site, key):
    publish(site, "shop", "order.paid", key, ["fail"])
    rows = settled(site, key, 2)
    assert ([row.queue for row in rows], ledger.count(key)) == (["orders", "payments"], 8)
    FailedJob.objects.get(job_id=rows[1].job_id).requeue()
    assert site.row(rows[1].job_id, generation=1).queue == "payments"
    assert (ledger.count(key), seen(key), len(site.rows(key))) == (12, {("shop", "order.paid")}, 2)


@pytest.mark.parametrize(
    ("exchange", "routing_key", "queue"), [("shop", "bill.paid", "payments"), ("news", "feed.rss", "feeds")]
)
def test_the_row_names_the_queue_that_delivered_the_job(site, key, exchange, routing_key, queue):
    publish(site, exchange, routing_key, key, ["fail", "kill", "fail"])
    assert (site.row(key).queue, ledger.count(key), seen(key)) == (queue, 4, {(exchange, routing_key)})


@pytest.mark.parametrize("exchange", ["both", "all"])
def test_a_fanouts_copy_runs_again_or_has_a_row(site, key, exchange):
    publish(site, exchange, site.queue, key, ["fail"])  # Celery binds a queue with no key by the default one
    copies = 2 if exchange == "both" and not site.is_redis else 1
    rows = settled(site, key, copies)
    assert {(row.reason, row.attempts) for row in rows} == {
        ("unroutable", 1) if site.is_redis else ("exhausted", 4)
    }
    assert ledger.count(key) == sum(row.attempts for row in rows)
    assert site.ended(site.app.AsyncResult(key))
    if site.is_redis:
        code, output = run("requeue", key)
        assert (code, "takes no message of its own" in output, site.rows(key)[0].status) == (
            1,
            True,
            "failed",
        )


def test_cc_makes_one_copy(site, key):
    if site.is_redis:
        pytest.skip("only RabbitMQ routes by CC")
    with site.app.connection_for_write() as connection:
        audit = Queue(f"audit{key}")(connection)
        audit.declare()
        site.row(tasks.play.apply_async((key, ["fail"]), headers={"CC": [audit.name]}).id)
        assert audit.queue_declare(passive=True).message_count == 1


@pytest.mark.parametrize(
    ("exchange", "routing_key", "guess", "queue"),
    [
        ("shop", "bill.paid", "orders", "payments"),
        ("shop", "order.paid", "orders", "orders"),
        ("news", "feed.x", "feed.x", "feeds"),
    ],
)
def test_what_the_first_release_stored_goes_to_one_right_queue(
    site, key, exchange, routing_key, guess, queue
):
    route = Route(exchange=exchange, routing_key=routing_key, queue=guess)
    envelope = replace(compose(tasks.play, key, (key, ["giveup"]), {}), route=route)
    site.runtime.parking[0].park(
        replace(to_parked(site.runtime, envelope, Wait(), is_indexed=False), lane=""), 0
    )
    assert site.row(key).queue == queue
    site.ended(tasks.plain.delay(0))
    assert ledger.count(key) == 1


def test_self_retry_can_still_name_an_exchange(site, key):
    tasks.retries_with.apply_async((key, {"exchange": "shop", "routing_key": "order.paid"}), task_id=key)
    site.until(lambda: ledger.count(key) == 3)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_route_that_leads_nowhere_delays_no_other_and_ends_in_rows(make_site, monkeypatch, key, broker):
    monkeypatch.setattr(refusals, "WAIT", 0.5)
    monkeypatch.setattr(refusals, "PATIENCE", 3)
    with make_site(broker, conf={"task_create_missing_queues": False}, backend=None) as site:
        runtime, store = site.runtime, site.runtime.parking[0]
        nowhere = Route(routing_key=key, queue=key, exchange="unbound" * (broker == "redis"), kind="exchange")

        def park(route=None):
            envelope = compose(tasks.play, uuid4().hex, (), {})
            store.park(
                to_parked(
                    runtime, replace(envelope, route=route or envelope.route), Wait(), is_indexed=False
                ),
                0,
            )

        for _ in range(300):
            park(nowhere)
        park()
        connects, connect = [], type(runtime.broker.connection)._establish_connection
        monkeypatch.setattr(
            type(runtime.broker.connection),
            "_establish_connection",
            lambda self: connects.append(1) or connect(self),
        )
        began = time.monotonic()
        dispatch_due(runtime, store)
        assert (store.count(), site.rows()) == (300, [])
        site.until(lambda: dispatch_due(runtime, store) and not store.count(), 60)
        assert time.monotonic() - began >= 3
        assert ({row.reason for row in site.rows()}, len(site.rows()), len(connects)) == (
            {"unroutable"},
            300,
            1,
        )


def test_a_worker_with_very_many_queues(make_site, key):
    with make_site(conf={"broker_transport_options": {"priority_steps": list(range(10))}}) as site:
        worker = site.worker(queues=[f"{key[:4]}{number}" for number in range(820)])
        assert site.ended(tasks.play.apply_async((key, ["fail", "ok"]), queue=f"{key[:4]}819")) == "done"
        assert worker.alive()
