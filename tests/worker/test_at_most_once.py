"""A body that must not be repeated is not, and is not lost either, whatever happens to its worker."""

import signal
from dataclasses import replace
from unittest import mock

import pytest
from django.db import transaction

from celery_retrykit.capture import ErrorText
from celery_retrykit.jobs.copies import key_by_content
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.work import Ending, MarkReference, RowToWrite
from celery_retrykit.stores.waits import Wait
from celery_retrykit.tracking.stand_ins import stand_in
from celery_retrykit.waiting.parking import park
from tests.project import plain_tasks as plain
from tests.project import tasks
from tests.support import ledger, servers

OPTIONS = {
    "retrykit": {"PROTECT": True},
    "include": ["tests.project.plain_tasks"],
    "dead_after": 2,
}


def behind_all_else(site, key):
    """Once this has run, so has whatever was on the queue."""
    site.until(lambda: not sum(store.count() for store in site.runtime.parking))
    plain.mail.delay(f"{key}last", ["ok"])
    site.until(lambda: ledger.read(f"{key}last"))


@pytest.mark.parametrize(("broker", "database"), [("redis", "sqlite"), ("rabbitmq", "postgresql")])
def test_a_killed_worker(make_site, key, broker, database):
    """With the real heartbeat, and Celery's own visibility timeout of an hour."""
    with make_site(
        broker, database, retrykit={"PROTECT": True}, include=["tests.project.plain_tasks"]
    ) as site:
        worker = site.worker("-P", "prefork", concurrency=4)
        begun = {
            "mail": plain.mail.apply_async((f"{key}mail", [f"gate:{key}", "ok"]), countdown=0.1),
            "expiring": plain.mail.apply_async((f"{key}expiring", [f"gate:{key}", "ok"]), expires=15),
            "payment": plain.payment.delay(f"{key}payment", [f"gate:{key}", "ok"]),
            "late": plain.late.delay(f"{key}late", [f"gate:{key}", "ok"]),
        }
        site.until(lambda: all(ledger.read(key + name) for name in begun))
        waiting = plain.mail.delay(key, ["ok"])
        worker.wait_for(f"[{waiting.id}] received").kill()
        site.worker()
        assert (site.ended(waiting, 60), site.ended(begun.pop("late"))) == ("done", "done")
        for name, result in begun.items():
            row = site.row(result.id, timeout=60)
            site.ended(result)
            assert (row.reason, row.attempts, site.state(result), ledger.count(key + name)) == (
                "crashed",
                1,
                "FAILURE",
                1,
            )
        site.job(begun["mail"].id).requeue()
        assert site.ended(begun["mail"]) == "done"


def test_a_run_that_outlives_its_connection_is_neither_repeated_nor_failed(make_site, redis_server, key):
    with servers.RabbitMQ() as broker, make_site(broker.url, backend=redis_server.url, **OPTIONS) as site:
        worker = site.worker("-P", "prefork", concurrency=3)
        results = [
            plain.mail.delay(key, ["gate"]),
            plain.retrying.delay(f"{key}2", [f"gate:{key}+fail", "ok"]),
        ]
        site.until(lambda: ledger.read(key) and ledger.read(f"{key}2"))
        broker.control("close_all_connections", "test", "--global")
        site.until(lambda: worker.log().count("Connected to amqp") == 2, 60)
        ledger.write(f"{key}.open")
        assert [site.ended(result) for result in results] == ["done"] * 2
        behind_all_else(site, key)
        with site.app.connection_for_write() as fresh:
            site.until(
                lambda: not any(site.app.control.inspect(limit=1, connection=fresh).scheduled().values())
            )
        assert (ledger.count(key), ledger.count(f"{key}2"), site.rows()) == (1, 2, [])


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("other", ["without_protection", "without_retrykit"])
def test_a_worker_that_does_not_protect_the_task_does_not_run_it_again(make_site, key, broker, other):
    with make_site(broker, **OPTIONS) as site:
        worker = site.worker()
        result = plain.mail.apply_async((key, ["gate", "ok"]), link_error=tasks.errback.s(key))
        site.until(lambda: ledger.read(key))
        with getattr(site, other)():
            site.worker()
        worker.kill()
        if other == "without_retrykit":
            site.celery("retrykit", "dispatch")
        job = site.job(result.id)
        site.ended(result)
        behind_all_else(site, key)
        assert (job.reason, site.runtime.codec.load(bytes(job.message)).payload()[0], ledger.count(key)) == (
            "crashed",
            [key, ["gate", "ok"]],
            1,
        )
        if other == "without_protection":
            assert [each["error"] for each in site.until(lambda: ledger.read(f"{key}.errback"))] == [
                "WorkerLostError"
            ]


@pytest.mark.parametrize(
    ("broker", "pool"),
    [("redis", "threads"), ("rabbitmq", "solo"), ("rabbitmq", "threads"), ("rabbitmq", "gevent")],
)
def test_on_other_pools_only_the_running_job_is_acknowledged(make_site, key, broker, pool):
    with make_site(broker, **OPTIONS) as site:
        running, prefetched = plain.mail.delay(key, ["gate", "ok"]), plain.mail.delay(f"{key}2", ["ok"])
        worker = site.worker("-P", pool)
        site.until(lambda: ledger.read(key))
        worker.kill()
        with site.without_protection():
            site.worker()
        assert (site.row(running.id).reason, site.ended(prefetched)) == ("crashed", "done")
        assert (ledger.count(key), ledger.count(f"{key}2"), len(site.rows())) == (1, 1, 1)


@pytest.mark.parametrize(
    ("broker", "parking"), [("redis", "redis"), ("redis", "database"), ("rabbitmq", "database")]
)
def test_a_frozen_worker_does_not_begin_what_another_has_run_meanwhile(make_site, key, broker, parking):
    conf = {"broker_transport_options": {"visibility_timeout": 2}, "broker_heartbeat": 2}
    with make_site(
        broker, **OPTIONS | {"conf": conf, "retrykit": {"PROTECT": True, "PARKING": parking}}
    ) as site:
        frozen, first = site.worker("-P", "threads"), plain.mail.delay(f"{key}first", ["gate"])
        site.until(lambda: ledger.read(f"{key}first"))
        prefetched = plain.mail.delay(key, ["ok"])
        frozen.wait_for(f"[{prefetched.id}] received").process.send_signal(signal.SIGSTOP)
        with site.without_retrykit():  # so it leaves no mark
            other = site.worker()
        if broker == "redis":  # Celery alone looks for overdue messages too rarely for a test
            site.worker("-X", site.queue, queues=["elsewhere"])
        assert site.ended(prefetched, 60) == "stock"
        other.kill()
        ledger.write(f"{key}first.open")
        frozen.process.send_signal(signal.SIGCONT)
        assert site.ended(first) == "done"
        behind_all_else(site, key)
        assert (ledger.count(key), site.rows()) == (1, [])


def test_a_job_that_is_terminated_on_purpose_gets_no_row_and_leaves_no_mark(make_site, key):
    with make_site(**OPTIONS) as site:
        site.worker("-P", "prefork")
        result = plain.mail.delay(key, ["gate"])
        site.until(lambda: ledger.read(key))
        result.revoke(terminate=True)
        site.ended(result)
        behind_all_else(site, key)
        site.until(lambda: not site.start_marks())
        assert (site.state(result), site.rows(), ledger.count(key)) == ("REVOKED", [], 1)


def test_a_recover_handler_runs_after_a_workers_death(make_site, key):
    settings = {"TASKS": {"handled": {"on_crash": "give_up"}}}
    with make_site(**OPTIONS | {"retrykit": settings}) as site:
        worker, result = site.worker(), tasks.handled.delay(key, ["gate"])
        site.until(lambda: ledger.read(key))
        worker.kill()
        site.worker()
        assert (site.ended(result), site.row(result.id, "recovered").reason) == ("fallback", "crashed")


def test_jobs_that_are_sent_twice_on_purpose_run_twice(make_site, key):
    with make_site("rabbitmq", **OPTIONS) as site:
        site.worker(concurrency=2)
        for _ in range(2):
            plain.mail.apply_async((key, ["gate"]), task_id=key)
        site.until(lambda: ledger.count(key) == 2)
        assert len(site.start_marks()) == 2


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_no_mark_stays_that_no_copy_can_need(make_site, key, broker):
    with make_site(broker, **OPTIONS | {"retrykit": {"PROTECT": True, "OUTBOX": ["shop.retrying"]}}) as site:
        with transaction.atomic():
            results = [task.delay(key, ["ok"]) for task in (plain.mail, plain.retrying) * 10]
        for_a_dispatcher = site.runtime.database.parking.count()  # none, unless the broker was slow
        site.worker(concurrency=2)
        assert {site.ended(result) for result in results} == {"done"}
        site.until(lambda: len(site.start_marks()) == for_a_dispatcher)


def test_a_job_that_both_its_sender_and_the_outbox_send_runs_once(make_site, key):
    with make_site(**OPTIONS | {"retrykit": {"PROTECT": True, "OUTBOX": True}}) as site:
        site.worker()

        def die_after_publishing(jobs, publish):
            publish()

        with mock.patch.object(site.runtime.database.outbox, "take_out", die_after_publishing):
            with transaction.atomic():
                plain.mail.delay(key, ["ok"])
        behind_all_else(site, key)
        site.until(lambda: len(site.start_marks()) == 1)
        assert ledger.count(key) == 1


@pytest.mark.parametrize(("owner", "has_row"), [(0, False), (4711, True)], ids=["ended", "begun"])
@pytest.mark.parametrize("kind", ["redelivered", "stand-in"])
def test_what_version_0_2_left_on_the_broker(make_site, key, kind, owner, has_row):
    with make_site(**OPTIONS) as site:
        envelope = compose(plain.mail, key, (key, ["ok"]), {})
        envelope = replace(
            envelope, headers={name: value for name, value in envelope.headers.items() if name != "retrykit"}
        )
        mark = key_by_content(envelope, envelope.header())
        site.runtime.facts.store.put([mark], owner, 600)
        if kind == "stand-in":
            site.runtime.publisher.publish(
                stand_in(envelope, MarkReference(mark=mark, owner=4711, misses=1)).envelope
            )
        else:
            site.runtime.publisher.publish(envelope)
            with site.app.connection_for_read() as connection:
                connection.default_channel.basic_get(site.queue).requeue()
        site.worker()
        behind_all_else(site, key)
        if has_row:
            assert site.row(key).reason == "crashed"
        assert (ledger.count(key), len(site.rows())) == (0, has_row)


def test_with_the_store_down_jobs_still_run_and_a_kill_still_leaves_a_row(make_site, key):
    with servers.PostgreSQL() as database, make_site("rabbitmq", database.database(), **OPTIONS) as site:
        worker = site.worker("-P", "prefork", concurrency=2)
        database.kill()
        for result in [plain.mail.delay(f"{key}ok", ["ok"]) for _ in range(5)]:
            assert site.ended(result) == "done"
        site.until(lambda: not any(site.app.control.inspect(limit=1).scheduled().values()))
        cut_off = plain.mail.delay(key, ["gate", "ok"])
        site.until(lambda: ledger.read(key))
        worker.kill()
        database.start()
        site.runtime.database.closer()()
        site.worker()
        assert site.row(cut_off.id, timeout=60).reason == "crashed"
        assert (ledger.count(key), ledger.count(f"{key}ok"), len(site.rows())) == (1, 5, 1)


def test_jobs_that_end_while_the_store_is_down_get_no_row_after_a_deploy(make_site, key):
    with servers.PostgreSQL() as database, make_site("rabbitmq", database.database(), **OPTIONS) as site:
        worker, marked = site.worker(concurrency=2), plain.mail.delay(key, ["gate"])
        site.until(lambda: ledger.read(key))
        database.kill()
        unmarked = plain.mail.delay(f"{key}2", [f"gate:{key}"])
        site.until(lambda: ledger.read(f"{key}2"))
        worker.process.terminate()
        ledger.write(f"{key}.open")
        worker.process.wait(60)
        database.start()
        site.runtime.database.closer()()
        site.worker()
        site.until(
            lambda: len(site.start_marks()) == 2 and len(site.runtime.workers.beat("the test")) == 2, 60
        )
        site.until(lambda: not any(row.status == "failed" for row in site.rows()))
        assert [site.ended(marked), site.ended(unmarked)] == ["done"] * 2


def test_a_parked_job_that_is_sent_twice_runs_once(make_site, key):
    with make_site(**OPTIONS) as site:
        result = plain.mail.apply_async((key, ["ok"]), countdown=3600)
        site.worker()
        store = site.runtime.parking[0]
        job = store.claim(site.until(lambda: store.keys(""))[0], 60)
        for _ in range(2):
            site.runtime.publisher.publish(site.runtime.codec.load(job.message))
        store.remove([job])
        site.ended(result)
        behind_all_else(site, key)
        assert (ledger.count(key), bool(ledger.read(key)[0]["eta"])) == (1, True)


def test_a_worker_that_does_not_protect_the_task_does_not_take_a_row_for_a_run(make_site, key):
    with make_site(include=["tests.project.plain_tasks"]) as site:
        envelope = compose(plain.mail, key, (key, ["ok"]), {})
        work = RowToWrite(
            ending=Ending(status="failed", reason="exhausted", error=ErrorText("OSError", "boom"))
        )
        park(
            site.runtime,
            site.runtime.parking[0],
            envelope.with_headers(envelope.header().but(is_plain=True, work=work)),
            Wait(0),
        )
        site.worker()
        row = site.row(key)
        assert (row.task_name, row.exception_message, ledger.count(key)) == ("shop.mail", "boom", 0)


def test_a_job_that_delayed_delivery_doubles_runs_once(make_site, key):
    with make_site("delayed", **OPTIONS) as site:
        site.worker()
        with mock.patch.object(site.app, "now", return_value=site.app.now()):  # both get the same ETA
            for _ in range(2):
                plain.mail.apply_async((key, ["ok"]), task_id=key, countdown=3)
        site.ended(plain.mail.apply_async((f"{key}last", ["ok"]), countdown=5))
        assert ledger.count(key) == 1


def test_two_children_that_exit_at_once(make_site, key):
    with make_site(**OPTIONS | {"include": ["tests.project.plain_tasks", "tests.tweaks.two_exits"]}) as site:
        worker = site.worker("-P", "prefork", concurrency=2, loglevel="DEBUG")
        site.ended(plain.mail.delay(key, ["ok"]))
        # A child stores its result before it reports to its main process. Frozen in between, it would keep its slot.
        site.until(
            lambda: list((site.app.control.inspect(limit=1, timeout=10).active() or {}).values()) == [[]]
        )
        children = sorted(worker.family()[1:], key=lambda child: child.pid)
        for child in children:
            child.suspend()
        jobs = {key + name: plain.late.delay(key + name, ["kill"]) for name in "ab"}
        site.until(lambda: worker.log().count("TaskPool: Apply") == 3)
        site.app.control.ping(limit=1, timeout=10)  # by now each child has been sent one
        children[0].kill()
        assert [(site.row(job.id).reason, ledger.count(name)) for name, job in jobs.items()] == [
            ("crashed", 1)
        ] * 2
